"""Show text rows as an algorithm will see them, without any weights."""

import sys
import textwrap
from collections.abc import Callable, Sequence

import numpy as np

from litpolicy.data.splits import SPLITS
from litpolicy.data.text.splits.text_splits import TextSplits
from litpolicy.data.text.tokens import marked
from litpolicy.errors import require
from litpolicy.lm.tokenising import Example, Tokeniser
from litpolicy.runtime.messages import counted

SHOWN_ROWS = 3
MEASURED_ROWS = 5000  # a larger training split is sampled evenly for the spread of its lengths
_QUANTILES = {"least": 0, "median": 0.5, "90%": 0.9, "99%": 0.99, "most": 1}


def preview_rows(
    splits: TextSplits, tokeniser: Tokeniser, rows: Sequence[int] | None, remark_on: Callable[[Example], list[str]]
) -> list[str]:
    """Write the spread of the lengths, and some rows whole. Unset, `rows` are the input's first that are used."""
    split_of = {int(row): split for split in SPLITS for row in splits.file_rows(split)}
    count = splits.size("predict")
    rows = sorted(split_of)[:SHOWN_ROWS] if rows is None else rows
    require(all(0 <= row < count for row in rows), f"rows: the data has the rows 0 to {count - 1:,}.")
    lines = _lengths(splits)
    for row in rows:
        encoded = splits.encode_row(row)
        fate = f"in the {split_of[row]} split" if row in split_of else "not used"
        lines += ["", f"Row {row} ({splits.place(row)}), {fate}"]
        notes = [*filter(None, [encoded.problem]), *dict.fromkeys(encoded.remarks)]
        lines += [f"  Note: {note.reason}. {note.remedy}".rstrip() for note in notes]
        for tokens in encoded.sequences:
            trained = f", of which the {tokens.count:,} between >>> and <<< are trained" if tokens.count else ""
            lines += [
                f"  {counted(len(tokens.ids), 'token')}{trained}:",
                quoted(marked(tokens, tokeniser, colour=sys.stdout.isatty())),
            ]
        (example,) = splits.examples("predict", [row])
        if example is not None and encoded.sequences:
            lines += remark_on(example)
    return lines


def quoted(text: str) -> str:
    """Set a text off from our own lines."""
    return textwrap.indent(text, "  | ", lambda line: True)


def _lengths(splits: TextSplits) -> list[str]:
    split = next(name for name in SPLITS if splits.size(name))
    numbers = range(0, splits.size(split), 1 + splits.size(split) // (MEASURED_ROWS + 1))
    rows = [row.sequences for row in splits.token_rows(split, numbers)]
    columns = {
        "Tokens": [max(len(tokens.ids) for tokens in sequences) for sequences in rows],
        "Trained tokens": [sum(tokens.count for tokens in sequences) for sequences in rows],
    }
    lines = [f"Lengths of {len(rows):,} rows of the {split} split:"]
    for name, lengths in columns.items():
        if any(lengths):
            spread = (f"{label} {np.quantile(lengths, share):,.0f}" for label, share in _QUANTILES.items())
            lines.append(f"  {name}: {', '.join(spread)}")
    return lines

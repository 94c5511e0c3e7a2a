"""Read the label that says whether a single answer is good, such as a thumbs up or down."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice

from litpolicy.data.readers.cells import parse_small_number
from litpolicy.data.text.layouts.marks import are_verdicts, is_good, is_thumb, may_be_a_class, spelling
from litpolicy.data.text.layouts.shapes import RowReader
from litpolicy.data.text.layouts.survey import ROWS_LOOKED_AT, is_blank
from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.messages import Remark

from .winners import FIRST, TIE, WinnerValue, is_beyond, preference_by_values

# Columns that are the label if all their cells are verdicts. In the second kind, true marks a bad answer.
_FOR_GOOD = (
    *("thumb", "thumbs", "thumbs_up", "is_thumbs_up", "feedback", "user_feedback", "rating", "user_rating", "vote"),
    *("reaction", "like", "liked", "is_liked", "upvoted", "helpful", "is_helpful", "is_good", "desirable"),
)
_FOR_BAD = ("thumbs_down", "is_thumbs_down", "dislike", "disliked", "is_disliked", "downvoted", "is_bad", "undesirable")
_NO_VERDICT = ("neutral", "none", "null", "nan", "na", "n/a", "skip", "skipped", "unrated")
_STRAY_SHARE = 0.25
_VALUES = "[the value of a good answer, that of a bad one]"
_NO_LABEL = Remark("they have no label, and no pair of answers", "data.columns.label names its column.")
_NEUTRAL = Remark("their label is neither good nor bad")
_MAY_BE_BAD = Remark(
    "their label seems to name a class, so it does not keep them from being trained",
    "If it marks their answer as bad, set data.columns.label to its column.",
)


def label_column(reader: RowReader) -> str | None:
    """Find the column of a row's label: the one with that role, or else the only one that holds verdicts."""
    if reader.column_of("label") or reader.mapped_column("label"):
        return reader.column_of("label")
    names = [
        name
        for name, cell in reader.other_cells().items()
        if not is_blank(cell)
        and (name in (*_FOR_GOOD, *_FOR_BAD) or is_thumb(cell))
        and reader.survey.ask(hold_verdicts, name, None)
    ]
    require(len(names) < 2, f"each of {listing(names)} may be its label. Name one in data.columns.label.")
    return names[0] if names else None


class Labels:
    """Reads the labels of one source.

    Args:
        readers: Yields a new reader for each of its rows.
        values: The value of a good answer, that of a bad one, and perhaps that of neither.
    """

    def __init__(self, readers: Callable[[], Iterable[RowReader]], values: Sequence[WinnerValue] | None) -> None:
        self._readers = readers
        self._values = values

    def is_bad(self, reader: RowReader) -> bool:
        """Read a label that must be there. A row without a verdict gets a `problem`."""
        name = label_column(reader)
        if name is None or is_blank(_cell(reader, name)):
            reader.problem = reader.problem or _NO_LABEL
            return False
        if not self._values and parse_small_number(_cell(reader, name)) in (-1, 0):
            require(
                not reader.survey.ask(_have_0_and_minus_1, name, None),
                f"'{name}' has both 0 and -1, and either may mean that there was no vote. Set data.label_values to "
                "[1, -1] if -1 marks a bad answer, or to [1, 0, -1] if 0 does.",
            )
        verdict = self._verdict(reader, name)
        if verdict is None:
            reader.problem = reader.problem or _NEUTRAL
        return verdict is False

    def rules_out(self, reader: RowReader) -> bool:
        """Whether a demonstration is labelled as bad. It may have no label, or one that names a class."""
        name = label_column(reader)
        if name is None or is_blank(_cell(reader, name)):
            return False
        label = _cell(reader, name)
        is_named = reader.mapped_column("label") or self._values or "thumb" in name
        is_certain = is_named or reader.survey.ask(_have_a_thumb, name)
        if not is_certain and not self._judge_their_answers:
            if is_good(label) is False and all(is_good(other) is not None for other, _ in self._first):
                reader.remarks.append(_MAY_BE_BAD)
            return False
        is_bad = self._verdict(reader, name) is False
        require(
            is_certain or not (is_bad and name == "label" and may_be_a_class(label)),
            f"its label is {brief(label, 40)}, which may judge its answer or name a class. To leave out the bad "
            "answers, add --data.columns.label label. To train on all, list label in data.ignore.",
        )
        return is_bad

    def _verdict(self, reader: RowReader, name: str) -> bool | None:
        """Read a label, and count its column as read. None means neither good nor bad."""
        label = _cell(reader, name)
        reader.read.add(name)
        if self._values and not is_beyond(label, self._values):  # 0 stars is more likely no vote than a bad one
            with suppress(UsageError):
                preference = preference_by_values(label, self._values)
                return None if preference == TIE else preference == FIRST
        elif not self._values and is_good(label) is not None:
            return is_good(label) != (name in _FOR_BAD and not is_thumb(label))
        advice = (
            "which is not in data.label_values. A third value there means neither good nor bad."
            if self._values
            else f"not true or false. Set data.label_values to {_VALUES}; [5, 1] reads five stars."
        )
        require(
            spelling(label) in _NO_VERDICT,
            f"its label is {brief(label, 40)}, {advice} If that column does not say whether the answer is good, list "
            "it in data.ignore.",
        )
        return None

    @cached_property
    def _judge_their_answers(self) -> bool:
        usual = _usual(label for label, _ in self._first)
        return bool(usual) and are_verdicts([pair for pair in self._first if _start(pair[0]) in usual])

    @cached_property
    def _first(self) -> list[tuple[object, str]]:
        """The labels of the first rows, each with the text of its row's answer."""
        labelled = []
        with suppress(UsageError):  # a bad row is reported with its place, when its turn comes
            for reader in islice(self._readers(), ROWS_LOOKED_AT):
                answer = reader.example(None).completion
                name = label_column(reader)
                if answer and name and not is_blank(_cell(reader, name)):
                    labelled.append((_cell(reader, name), answer if isinstance(answer, str) else answer[-1]["content"]))
        return labelled


def _cell(reader: RowReader, name: str) -> object:
    return reader.peek("label") if name == reader.column_of("label") else reader.other_cells()[name]


def hold_verdicts(cells: Iterable[object]) -> bool:
    """Whether some cells are all verdicts. One number throughout is rather a placeholder."""
    labels = _usual(cells)
    if 2 * sum(map(is_thumb, labels)) >= len(labels) > 0:
        return True
    verdicts = set(map(is_good, labels))
    are_words = not any(label[-1:].isdigit() for label in labels)
    return verdicts == {True, False} or (are_words and verdicts in ({True}, {False}))


def _usual(labels: Iterable[object]) -> set[str]:
    """Collect the labels that show what a column is. A few stray words do not, and are refused in their turn."""
    counts = Counter(_start(label) for label in labels if spelling(label) not in _NO_VERDICT)
    strays = {text for text in counts if is_good(text) is None and not math.isfinite(parse_small_number(text))}
    are_few = sum(counts[text] for text in strays) <= _STRAY_SHARE * counts.total()
    return counts.keys() - strays if are_few else set(counts)


def _start(label: object) -> str:
    return str(label)[:40]


def _have_a_thumb(cells: Iterable[object]) -> bool:
    return any(map(is_thumb, cells))


def _have_0_and_minus_1(cells: Iterable[object]) -> bool:
    return {0, -1} <= set(map(parse_small_number, cells))

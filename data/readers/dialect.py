"""Find a text table's delimiter, and the line at which it starts.

The sniffers of `csv` and DuckDB often fail where a title stands above the header, or a note below the rows.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from litpolicy.errors import UsageError, require

from .cells import NUMBER
from .files import HEAD_BYTES, column_key, opened, require_column_limit

DELIMITERS = "\t;|,"  # the first wins a tie
SPACES = r"\s+"  # the delimiter of a table whose cells stand between runs of spaces or tabs
SAMPLED_LINES = 200
NAMED_HEADER_ROWS = 10  # a header is looked for by its names among this many rows
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


class CsvRow(NamedTuple):
    """The cells of a row. Where a quoted cell spans lines, fewer rows than lines lie above it."""

    lines_above: int
    rows_above: int
    cells: list[str]


@dataclass(frozen=True)
class Dialect:
    """How a text table is written."""

    delimiter: str
    skip: int  # lines above the header
    header: list[str]
    first_rows: list[CsvRow]  # from the header on, without the blank ones


class _Candidate(NamedTuple):
    """The lines as one delimiter splits them. The score is 0 if they make no table."""

    delimiter: str
    rows: list[CsvRow]
    header: CsvRow
    score: float


def find_dialect(file: Path, encoding: str, names: Collection[str] = (), *, spaces: bool = False) -> Dialect:
    """Try each delimiter on a file's first lines, and keep the one that makes the best table of them.

    The header is the first row that holds one of `names`, or else the first that is about as wide as most rows.
    With `spaces`, runs of spaces are tried too, which suits numbers but not prose.
    """
    lines = _first_lines(file, encoding)
    keys = {column_key(name) for name in names}
    csv.field_size_limit(max(csv.field_size_limit(), HEAD_BYTES))
    attempts = [_scored(_rows(lines, delimiter), delimiter, keys) for delimiter in DELIMITERS]
    candidates = [candidate for candidate in attempts if candidate is not None]
    if not candidates:
        raise UsageError(f"{file} is empty.")
    best = max(candidates, key=lambda candidate: candidate.score)
    if best.score == 0 and candidates[-1].delimiter == ",":  # a single column is read as CSV
        best = candidates[-1]
    if spaces:
        best = _or_spaces(best, lines)
    return _dialect(best, file)


def find_cells_header(rows: Iterable[list[str]], file: Path, names: Collection[str] = ()) -> Dialect:
    """Find the header among rows that are split into cells already, as a sheet's are. Each row counts as one line."""
    filled = (CsvRow(above, above, cells) for above, cells in enumerate(rows) if any(cell.strip() for cell in cells))
    best = _scored(list(islice(filled, SAMPLED_LINES)), ",", {column_key(name) for name in names})
    if best is None:
        raise UsageError(f"{file} is empty.")
    return _dialect(best, file)


def _dialect(best: _Candidate, file: Path) -> Dialect:
    require_column_limit(len(best.header.cells), file)
    first_rows = best.rows[best.rows.index(best.header) :]
    return Dialect(best.delimiter, best.header.lines_above, best.header.cells, first_rows)


def _or_spaces(best: _Candidate, lines: list[str]) -> _Candidate:
    """Split at spaces instead, if that makes more rows agree and breaks up no number."""
    spaced = _scored(_rows(lines, SPACES), SPACES, set())
    if spaced is None or spaced.score == 0:
        return best
    gained = _count_numbers(spaced) - _count_numbers(best)
    if spaced.score == best.score:  # the commas of `1,5 2,5` agree as well as its spaces do
        return spaced if gained > 0 and best.delimiter == "," else best
    return spaced if spaced.score > best.score and gained >= 0 and _count_numbers(spaced) else best


def _count_numbers(table: _Candidate) -> int:
    return sum(bool(NUMBER.fullmatch(cell[:100])) for row in table.rows for cell in row.cells)


def _first_lines(file: Path, encoding: str) -> list[str]:
    with opened(file) as stream:
        head = stream.read(HEAD_BYTES)
    require(not head.startswith(b"PK\3\4"), f"{file} is a workbook or an archive, not text. Name it .xlsx or .zip.")
    lines: list[str] = _LINE.findall(head.decode(encoding, errors="replace"))[:SAMPLED_LINES]
    require("".join(lines).strip(), f"{file} is empty.")
    require("\0" not in lines[0], f"{file} is not text. Save it as CSV in UTF-8.")
    require(not lines[0].startswith("```"), f"{file}, line 1 is a code fence. Remove it, and the one at the end.")
    require(len(lines) > 1 or len(head) < HEAD_BYTES, f"{file}: the first line is over the limit of 1 MiB.")
    return lines


def _scored(rows: list[CsvRow], delimiter: str, keys: set[str]) -> _Candidate | None:
    """Score a delimiter by how many rows agree on a width. A header that is found by name beats any such count."""
    if not rows:
        return None
    for row in rows[:NAMED_HEADER_ROWS]:
        if any(column_key(cell) in keys for cell in row.cells):
            tie_break = 0.5 if delimiter == "," else 0
            return _Candidate(delimiter, rows, row, SAMPLED_LINES + len(row.cells) + tie_break)
    width, agreeing = Counter(len(row.cells) for row in rows).most_common(1)[0]
    if width == 1:
        return _Candidate(delimiter, rows, rows[0], 0)
    wide = [row for row in rows if len(row.cells) >= width - 1]
    for row in wide:
        filled = sum(bool(cell.strip()) for cell in row.cells)
        if filled >= max(2, width / 2):  # a spreadsheet pads a title with empty cells
            return _Candidate(delimiter, rows, row, agreeing)
    return _Candidate(delimiter, rows, wide[0], 0)


def _rows(lines: list[str], delimiter: str) -> list[CsvRow]:
    """Split lines into the rows that are not blank. A quoted cell may span several lines."""
    if delimiter == SPACES:
        bare = (line.strip().lstrip("#% \t").replace("\t", " ") for line in lines)  # numpy comments its header out
        reader = csv.reader(bare, delimiter=" ", skipinitialspace=True)
    else:
        reader = csv.reader(lines, delimiter=delimiter)
    rows = []
    lines_above = 0
    for rows_above, cells in enumerate(reader):
        if any(cell.strip() for cell in cells):
            rows.append(CsvRow(lines_above, rows_above, cells))
        lines_above = reader.line_num
    return rows

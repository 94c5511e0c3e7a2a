"""Tell a text table's header from its data. A table may have no header, or one of several rows."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise, takewhile

from litpolicy.data.readers.cells import NUMBER

MAX_HEADER_ROWS = 4
DATE = re.compile(r"(\w+,? )?(\d{1,4}([-/. ])\w{1,9}\3\d{1,4}|[A-Za-z]{3,9} \d{1,2},? \d{4}|\d{8} \d|\d{4}年).*")
_TIME_OF_DAY = re.compile(r"\d{1,2}:\d\d.*")
_EPOCH = re.compile(r"\d{10,19}")
_EMPTY = ("", "-", "na", "n/a", "#n/a", "nan", "null", "none")


@dataclass(frozen=True)
class Header:
    """The names of a table's columns, and the number of rows that hold them."""

    names: list[str]
    rows: int
    is_numbers: bool = False  # such a header could also be the first row of data


def numbered_names(count: int) -> list[str]:
    """Name the columns of a table that has no header."""
    return [f"column_{number}" for number in range(1, count + 1)]


def find_header(rows: list[list[str]]) -> Header:
    """Find the header among a table's first rows: those that have words where the later rows have numbers or times."""
    width = len(rows[0])
    rows = [[*row, *[""] * width][:width] for row in rows]
    kinds = _column_kinds(rows[max(1, len(rows) // 2) :][-20:])
    if _is_data(rows[0], kinds):
        return Header(rows[0], 1, is_numbers=True) if _counts_up(rows[0]) else Header(numbered_names(width), 0)
    further = takewhile(lambda row: _is_words(row, kinds), rows[1:-1][: MAX_HEADER_ROWS - 1])
    levels = [rows[0], *further]
    return Header(_names(levels), len(levels))


def _kind(cell: str) -> str:
    cell = unicodedata.normalize("NFKC", cell.strip()[:100])
    if cell.lower() in _EMPTY:
        return "empty"
    if NUMBER.fullmatch(cell):
        return "number"
    return "time" if DATE.fullmatch(cell) or _TIME_OF_DAY.fullmatch(cell) else "word"


def _column_kinds(rows: list[list[str]]) -> dict[int, str]:
    """Find the columns that mostly hold numbers or times, by position."""
    kinds = {}
    for position, cells in enumerate(zip(*rows, strict=True)):
        counts = Counter(kind for kind in map(_kind, cells) if kind != "empty")
        usual = max(counts, key=lambda kind: counts[kind], default="word")
        if usual != "word":
            kinds[position] = usual
    return kinds


def _is_data(row: list[str], kinds: dict[int, str]) -> bool:
    """Whether a row has values wherever later rows do. One that starts with a time may have a few bad cells."""
    alike = [_kind(row[position]) == kind for position, kind in kinds.items() if _kind(row[position]) != "empty"]
    if DATE.fullmatch(row[0].strip()) or _EPOCH.fullmatch(row[0].strip()):
        return 2 * sum(alike) > len(alike)
    return bool(alike) and all(alike)


def _is_words(row: list[str], kinds: dict[int, str]) -> bool:
    """Whether a row is a further row of the header, such as one of units or of tickers."""
    if row[0].strip().lower() == "ticker":  # some exchanges' tickers are numbers
        return True
    found = {_kind(row[position]) for position in kinds}
    return found - {"empty"} == {"word"} or {cell.strip() for cell in row} <= {"", "-"}


def _counts_up(row: list[str]) -> bool:
    """Whether a row's values are rising whole numbers, as years are, and the names that pandas gives by default."""
    values = [cell.strip() for cell in row if _kind(cell) in ("number", "time")]
    if not all(value.isdecimal() and len(value) < 6 for value in values):
        return False
    return all(int(first) < int(second) for first, second in pairwise(values))


def _names(levels: list[list[str]]) -> list[str]:
    """Name the columns by the row that tells them apart best or, if none does, by all the rows together."""
    if len(levels) == 1:
        return levels[0]
    levels = [[cell.strip() for cell in level] for level in levels]
    best = max(levels, key=lambda level: len(set(level[1:]) - {""}))
    stacks = [[cell for cell in stack if cell] for stack in zip(*levels, strict=True)]
    names = [name or " ".join(stack) for name, stack in zip(best, stacks, strict=True)]
    filled = [name for name in names if name]
    if len(set(filled)) < len(filled):
        names = [" ".join(stack) for stack in stacks]
    if not any(levels[-1][1:]):  # pandas gives the name of the index a row of its own
        names[0] = levels[-1][0]
    return names

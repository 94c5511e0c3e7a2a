"""Look at a whole column, where one cell can be read in two ways."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar, cast

from litpolicy.data.readers.files import column_key
from litpolicy.data.text.sources import PlacedRow
from litpolicy.errors import UsageError

ROWS_LOOKED_AT = 2000
Finding = TypeVar("Finding")


class Survey:
    """Answers questions about the columns of one source. Each is answered once, when it is first asked.

    Attributes:
        is_generated: Whether a user's code makes the rows, and so might make others if it were run once more.
    """

    def __init__(self, rows: Callable[[], Iterable[PlacedRow]] = tuple, *, is_generated: bool = False) -> None:
        self.is_generated = is_generated
        self._rows = rows
        self._findings: dict[object, object] = {}

    def ask(
        self, question: Callable[[Iterator[Any]], Finding], column: str, rows: int | None = ROWS_LOOKED_AT
    ) -> Finding:
        """Call a function on the filled cells that a column has in the first rows, or with None in all of them."""
        if (question, column) not in self._findings:
            self._findings[question, column] = question(self._cells(column, rows))
        return cast("Finding", self._findings[question, column])

    def has_cell(self, test: Callable[[str, object], bool], ignored: Collection[str]) -> bool:
        """Whether any cell of any row passes a test of its column's key and its value."""
        if test not in self._findings:
            left_out = set(map(column_key, ignored))
            self._findings[test] = any(test(*cell) for cell in self._all_cells(None) if cell[0] not in left_out)
        return bool(self._findings[test])

    def _cells(self, column: str, rows: int | None) -> Iterator[Any]:
        return (cell for name, cell in self._all_cells(rows) if name == column and not is_blank(cell))

    def _all_cells(self, rows: int | None) -> Iterator[tuple[str, Any]]:
        with suppress(UsageError):  # a bad row is reported with its place, when its turn comes
            for _, row, _ in islice(self._rows(), rows):
                yield from ((column_key(name), cell) for name, cell in row.items())


def is_blank(cell: object) -> bool:
    """Whether a cell holds nothing."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell != cell or cell in ([], {})  # pandas writes an empty cell as NaN

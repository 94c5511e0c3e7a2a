"""Look at a whole column, where one cell can be read in two ways."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar, cast

from litpolicy.data.readers.files import column_key
from litpolicy.data.text.sources import PlacedRow
from litpolicy.errors import UsageError

ROWS_LOOKED_AT = 2000
Finding = TypeVar("Finding")


class Survey:
    """Answers questions about the columns of one source. Each is answered once, when it is first asked."""

    def __init__(self, rows: Callable[[], Iterable[PlacedRow]] = tuple) -> None:
        self._rows = rows
        self._findings: dict[object, object] = {}

    def ask(
        self, question: Callable[[Iterator[Any]], Finding], column: str, rows: int | None = ROWS_LOOKED_AT
    ) -> Finding:
        """Call a function on the filled cells that a column has in the first rows, or with None in all of them."""
        if (question, column) not in self._findings:
            self._findings[question, column] = question(self._cells(column, rows))
        return cast("Finding", self._findings[question, column])

    def _cells(self, column: str, rows: int | None) -> Iterator[Any]:
        with suppress(UsageError):  # a bad row is reported with its place, when its turn comes
            for _, row, _ in islice(self._rows(), rows):
                yield from (cell for name, cell in row.items() if column_key(name) == column and not is_blank(cell))


def is_blank(cell: object) -> bool:
    """Whether a cell holds nothing."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell != cell or cell in ([], {})  # pandas writes an empty cell as NaN

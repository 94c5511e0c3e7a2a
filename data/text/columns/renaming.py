"""Apply a source's own `columns`, for a task that knows its columns by fixed names."""

from collections.abc import Iterator

from litpolicy.data.roles import RoleFinder
from litpolicy.data.text.layouts.dotted import column_name, open_columns
from litpolicy.data.text.sources import PlacedRow, RowSource, at_place
from litpolicy.runtime.types import Json


def with_roles_as_names(found: RowSource, columns: dict[str, str] | None) -> RowSource:
    """Give each mapped column, or what a dotted path leads to, the name of its role."""
    if not columns:
        return found
    finder = RoleFinder({}, {role: column_name(name) for role, name in columns.items()}, key="columns")

    def rows() -> Iterator[PlacedRow]:
        seen: Json = {}
        for place, row, split in found.rows():
            with at_place(place):
                cells = row | open_columns(row, columns.values()).found
            seen |= finder.cells(cells)
            yield place, finder.renamed(cells), split
        finder.require_mapped("A source", seen)

    return RowSource(found.key, rows)

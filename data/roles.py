"""Find the column that plays each of a task's roles: as `data.columns` maps it, or else by a known name."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.types import Json

from .readers.files import column_key
from .readers.tables import Table

# A role's known names, which are tried in turn. Or a rule that picks its columns among those that have no role yet.
KnownNames = Sequence[str] | Callable[[list[str]], list[str]]
RoleMapping = Mapping[str, str | Sequence[str] | None]  # as in `data.columns`. A role mapped to None has no column.


class ColumnError(UsageError):
    """A refusal that `data.columns` can cure. Whoever knows the other rows may have better advice than `remedy`."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause} {remedy}".strip())
        self.cause = cause
        self.remedy = remedy


class RoleFinder:
    """Gives the mapped columns their roles, and then each other role, in order, a column that is still free.

    Columns are named as `column_key` spells them.

    Args:
        known: The task's roles, each with its known names.
        mapping: The columns that the user has named.
        key: The config key under which the user names them, for messages.
        numbered: Whether a mapped name such as `obs` also stands for the columns `obs_0`, `obs_1` and so on.

    Attributes:
        mapped: The names in `mapping`, spelt as columns.
    """

    def __init__(
        self,
        known: Mapping[str, KnownNames],
        mapping: RoleMapping | None = None,
        *,
        key: str = "data.columns",
        numbered: bool = False,
    ) -> None:
        self.mapped = {role: _keys(names) for role, names in (mapping or {}).items()}
        self._given = mapping or {}
        self._known = known
        self._key = key
        self._numbered = numbered

    def find(self, columns: Iterable[str]) -> dict[str, str]:
        """Name the column of each role that has one. A mapped role keeps its name, even if there is no such column."""
        return {role: names[0] for role, names in self.find_several(columns).items() if names}

    def find_several(self, columns: Iterable[str]) -> dict[str, list[str]]:
        """List the columns of every role, of which there may be several or none."""
        free = dict.fromkeys(columns)
        roles = {
            role: [column for name in names for column in self._columns_called(name, free)]
            for role, names in self.mapped.items()
        }
        for names in roles.values():
            _take(names, free)
        for role, known in self._known.items():
            if role not in roles:
                roles[role] = known(list(free)) if callable(known) else first_of(known, free)
                _take(roles[role], free)
        return roles

    def cells(self, row: Json) -> Json:
        """Return a row's cells under the names by which `find` knows its columns."""
        return {column_key(name): cell for name, cell in row.items()}

    def renamed(self, row: Json) -> Json:
        """Give a row's mapped columns the names of their roles, in place of any columns that have those names."""
        cells = self.cells(row)
        found = {role: name for role, names in self.mapped.items() for name in names if name in cells}
        replaced = {*found, *found.values()}
        others = {name: cell for name, cell in row.items() if column_key(name) not in replaced}
        return others | {role: cells[name] for role, name in found.items()}

    def check(self, table: Table) -> None:
        """Refuse a mapping that has a role which the task lacks, or a column which the table lacks."""
        require_known_roles(self.mapped, self._known, self._key)
        self._require_no_paths(table)
        self.require_mapped(table.name, table.frame.columns)

    def require_mapped(self, owner: str, columns: Collection[str], roles: Collection[str] | None = None) -> None:
        """Refuse a table or a row, which messages call `owner`, that lacks a column mapped to any or these roles."""
        for role, names in self.mapped.items():
            if roles is None or role in roles:
                needed = [column for name in names for column in self._columns_called(name, columns)]
                _require_present(owner, columns, needed, f"{self._key}.{role} names")

    def _require_no_paths(self, table: Table) -> None:
        for role, names in self._given.items():
            for name in _names(names):
                head = name.partition(".")[0]
                require(
                    column_key(name) in table.frame.columns
                    or head == name
                    or column_key(head) not in table.frame.columns,
                    f"{self._key}.{role} is a path into the column {brief(head, 40)} of {table.name}, but only text "
                    "data is read by paths. Give that value a column of its own, as pandas.json_normalize does.",
                )

    def _columns_called(self, name: str, columns: Collection[str]) -> list[str]:
        """List the columns that a mapped name stands for. One that stands for none is left as it is."""
        if not self._numbered or name in columns:
            return [name]
        return [column for column in columns if re.fullmatch(rf"{name}_\d+", column)] or [name]


def first_of(names: Iterable[str], columns: Collection[str]) -> list[str]:
    """List the first of some names that is a column, if any is."""
    for name in names:
        if name in columns:
            return [name]
    return []


def only_one_of(names: Iterable[str], columns: Collection[str], table: Table, role: str) -> list[str]:
    """List the one of some equally likely names that is a column, if any is. Two are refused."""
    found = [name for name in names if name in columns]
    require(
        len(found) <= 1, f"{table.name}: any of {listing(found)} could be the {role}. Name it with data.columns.{role}."
    )
    return found


def require_known_roles(mapped: Iterable[str], roles: Collection[str], key: str = "data.columns") -> None:
    """Refuse a mapped role that the task does not have."""
    unknown = sorted((role for role in mapped if role not in roles), key=str)
    require(not unknown, f"{key} has no role {listing(unknown, 5)}. The roles are: {listing(roles)}.")


def require_role(table: Table, role: str, found: object, *, key: str = "data.columns", hint: str = "") -> None:
    """Refuse a table in which no column was found for a role. `hint` ends the message."""
    has = listing(table.frame.columns)
    require(found, f"{table.name} has no {role} column; name it with {key}.{role}. It has: {has}. {hint}".strip())


def require_columns(table: Table, names: Iterable[str], needed_by: str) -> None:
    """Refuse a table that lacks any of these columns. `needed_by` follows "which" in the message."""
    _require_present(table.name, table.frame.columns, names, needed_by)


def _require_present(owner: str, columns: Collection[str], names: Iterable[str], needed_by: str) -> None:
    missing = [name for name in names if name not in columns]
    if missing:  # each text row is checked, and a listing is slow to write
        raise UsageError(f"{owner} lacks {listing(missing)}, which {needed_by}. It has: {listing(columns)}.")


def _keys(names: str | Sequence[str] | None) -> list[str]:
    return list(map(column_key, _names(names)))


def _names(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(map(str, names or ()))


def _take(names: Iterable[str], free: dict[str, None]) -> None:
    for name in names:
        free.pop(name, None)

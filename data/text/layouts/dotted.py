"""Follow a dotted path such as `a.0.b` into objects and lists, also where a cell holds them as text."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from litpolicy.data.readers.files import column_key
from litpolicy.runtime.types import Json

from .messages import is_conversation
from .survey import is_blank
from .wrapped import all_wrap_one_reply, mostly_wrap_one_text, parsed, texts_in

ABSENT: Any = object()  # where a path leads nowhere
Fields = dict[str, list[Any]]  # the filled cells of some rows, by their column or their path
_MOST_FIELDS = 60  # that are listed of one column
_MOST_ITEMS = 3  # of one list
_INDEX = re.compile(r"-?[0-9]{1,9}")


class OpenedColumns(NamedTuple):
    """What some paths find in a row.

    Attributes:
        found: The value of each path that leads somewhere, under its `column_name`.
        passed_over: For the key of each column that a path enters, all else that it holds, by its path. The other
            items of a list are `LIST.others`.
    """

    found: Json
    passed_over: dict[str, Json]


def column_name(path: str) -> str:
    """Name the column that a path stands for. Punctuation does not count in a name, so `a.-1` must not be `a.1`."""
    return re.sub(r"\.-(?=[0-9]+(?:\.|$))", ".last_", path)


def follow(value: object, path: str) -> Any:
    """Return what a path leads to. A null on the way gives None, and a missing key or item `ABSENT`."""
    steps = path.split(".")
    while steps:
        container = parsed(value)
        step = _step_into(container, steps)
        if step is None:
            return None if is_blank(container) else ABSENT
        key, steps = step
        value = container[key]
    return value


def open_columns(row: Json, names: Iterable[str]) -> OpenedColumns:
    """Follow those of some mapped names that are paths. A column that has such a name itself keeps its cell."""
    paths = [name for name in dict.fromkeys(names) if "." in name]
    if not paths:
        return OpenedColumns({}, {})
    own = set(map(column_key, row))
    entered = {head: rests for head, rests in _first_steps(row, [path.split(".") for path in paths]) if any(rests)}
    row = row | {head: parsed(row[head]) for head in entered}  # once for all paths
    found = {column_name(path): follow(row, path) for path in paths if column_key(column_name(path)) not in own}
    own.update(map(column_key, found))
    passed_over = {
        column_key(head): {
            name: cell for name, cell in _passed_over(head, row[head], rests) if column_key(name) not in own
        }
        for head, rests in entered.items()
    }
    return OpenedColumns({name: cell for name, cell in found.items() if cell is not ABSENT}, passed_over)


def fields_of(rows: Iterable[Json]) -> Fields:
    """List all that `data.columns` could name in some rows, with the shortest paths first."""
    spellings: dict[str, str] = {}
    columns: Fields = {}
    for row in rows:
        cells = {spellings.setdefault(column_key(name), name): cell for name, cell in row.items()}
        for name, cell in cells.items():
            columns.setdefault(name, []).append(cell)
    fields = [field for name, cells in columns.items() for field in fields_within(name, cells).items()]
    return dict(sorted(fields, key=lambda field: field[0].count(".")))


def fields_within(name: str, cells: Iterable[object]) -> Fields:
    """List the paths into one column, or else the column. They end at a conversation, and at a list of one text."""
    return dict(islice(_fields(name, list(cells)), _MOST_FIELDS))


def _fields(name: str, cells: list[Any]) -> Iterator[tuple[str, list[Any]]]:
    cells = [cell for cell in cells if not is_blank(cell)]
    containers = [value for value in map(parsed, cells) if isinstance(value, dict | list)]
    is_whole = name.endswith(".tools") or any(map(is_conversation, containers)) or _wrap_a_text(containers)
    if is_whole or 2 * len(containers) <= len(cells):
        yield name, cells
        return
    parts: dict[object, list[Any]] = {}
    for value in containers:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value[:_MOST_ITEMS]):
            parts.setdefault(key, []).append(item)
    for key, items in parts.items():
        yield from _fields(f"{name}.{key}", items)


def _wrap_a_text(containers: Collection[Any]) -> bool:
    are_lists = all(isinstance(value, list) for value in containers) and mostly_wrap_one_text(containers)
    return are_lists and all_wrap_one_reply(value for value in containers if len(texts_in(value) or ()) == 1)


def _step_into(container: object, steps: Sequence[str]) -> tuple[Any, list[str]] | None:
    """Find the key or the index that some steps start with, and the steps that are left. A key may have dots in it."""
    if isinstance(container, list):
        is_item = _INDEX.fullmatch(steps[0]) and -len(container) <= int(steps[0]) < len(container)
        return (int(steps[0]) % len(container), list(steps[1:])) if is_item else None
    if not isinstance(container, dict):
        return None
    for spelt in (str, column_key):
        keys = {spelt(key): key for key in container}
        for end in range(len(steps), 0, -1):
            name = spelt(".".join(steps[:end]))
            if name in keys:
                return keys[name], list(steps[end:])
    return None


def _first_steps(container: object, paths: list[list[str]]) -> Iterable[tuple[Any, list[list[str]]]]:
    """Group what is left of some paths by the key or the index that each enters."""
    entered: dict[Any, list[list[str]]] = {}
    for key, rest in filter(None, (_step_into(container, steps) for steps in paths)):
        entered.setdefault(key, []).append(rest)
    return entered.items()


def _passed_over(name: str, value: object, paths: list[list[str]]) -> Iterator[tuple[str, Any]]:
    if not all(paths):  # one ends here, and takes all of it
        return
    container = parsed(value)
    entered = dict(_first_steps(container, paths))
    for key, rests in entered.items():
        yield from _passed_over(f"{name}.{key}", container[key], rests)
    if isinstance(container, dict):
        yield from ((f"{name}.{key}", item) for key, item in container.items() if key not in entered)
    elif isinstance(container, list) and len(container) > len(entered):
        yield f"{name}.others", [item for index, item in enumerate(container) if index not in entered]

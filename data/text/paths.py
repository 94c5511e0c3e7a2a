"""Turn the value of `data.path` into a checked list of sources, each with a name."""

import math
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, TypeAlias

from litpolicy.data.readers.files import DATA_FILES
from litpolicy.data.readers.in_memory import InMemory, is_in_memory, label
from litpolicy.data.readers.sources import COMPRESSIONS, listed_splits
from litpolicy.data.roles import require_known_roles
from litpolicy.errors import UsageError, brief, listing, require

if TYPE_CHECKING:
    DataPath: TypeAlias = str | InMemory | Sequence[str | InMemory | Mapping[str, Any]] | None
else:  # the parser reads this one, and a config cannot hold a table
    DataPath = str | list[Any] | None

KEYS = ("path", "weight", "columns", "name", "subset")
MAX_NAME = 40


@dataclass(frozen=True, eq=False)
class Source:
    """One entry of `data.path`.

    Attributes:
        name: Unique among the sources, and safe in a metric's name.
        columns: Its own column for each role, in place of `data.columns`.
        split: The split that its name gives it among the other sources.
    """

    path: "str | InMemory"
    name: str = ""
    weight: float | None = None
    columns: dict[str, str] | None = None
    subset: str | None = None
    split: str | None = None

    @property
    def is_held_out(self) -> bool:
        """Whether it is named after the validation or the test split."""
        return self.split in ("val", "test")

    @property
    def label(self) -> str:
        """The path, or else a description of the table."""
        return self.path if isinstance(self.path, str) else label(self.path)


def read_sources(path: object, roles: Collection[str]) -> list[Source]:
    """List the sources that `data.path` gives. `roles` are the keys that an entry's `columns` may have."""
    if path is None:
        return []
    if not isinstance(path, list | tuple):
        return _named([_source(path, roles, "data.path")])
    require(path, "data.path is an empty list. Give it at least one source.")
    sources = [_source(entry, roles, f"data.path, entry {number}") for number, entry in enumerate(path, 1)]
    splits = listed_splits([source.path if isinstance(source.path, str) else "" for source in sources])
    if len(sources) > 1:
        sources = [replace(source, split=split) for source, split in zip(sources, splits, strict=True)]
    unweighted = [source.label for source in sources if source.weight is None and not source.is_held_out]
    require(
        not unweighted or not any(source.weight for source in sources),
        f"data.path: give a weight to every source or to none. It is missing for {listing(unweighted, 5)}.",
    )
    return _named(sources)


def _source(entry: object, roles: Collection[str], place: str) -> Source:
    if is_in_memory(entry) or not isinstance(entry, Mapping):
        return Source(_location(entry, place))
    unknown = [key for key in entry if key not in KEYS]
    require(not unknown, f"{place} has the unknown key {listing(unknown, 5)}. The keys are: {listing(KEYS)}.")
    require("path" in entry, f"{place} has no path.")
    name = entry.get("name")
    require(
        name is None or (isinstance(name, str) and re.fullmatch(rf"[\w-]{{1,{MAX_NAME}}}", name)),
        f"{place}: a name is text of up to {MAX_NAME} letters, digits, _ and -, not '{brief(name, 50)}'.",
    )
    subset = entry.get("subset")
    require(subset is None or isinstance(subset, str), f"{place}: subset must be text. Put it in quotes.")
    weight = _weight(entry.get("weight"), place)
    columns = _columns(entry.get("columns"), roles, place)
    return Source(_location(entry["path"], place), name or "", weight, columns, subset)


def _location(value: object, place: str) -> "str | InMemory":
    if is_in_memory(value):
        return value
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{place} must be a path, a Dataset or a DataFrame, not {type(value).__name__}.")
    require(str(value), f"{place} is empty.")
    return str(os.fspath(value))


def _weight(value: object, place: str) -> float | None:
    if value is None:
        return None
    try:
        weight = float(str(value))  # YAML reads 1e-3 as text
    except ValueError:
        weight = math.nan
    require(0 < weight < math.inf, f"{place}: its weight must be a number above 0, not {brief(value, 40)}.")
    return weight


def _columns(value: object, roles: Collection[str], place: str) -> dict[str, str] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value.values()):
        raise UsageError(f"{place}: columns must give a column's name for each role, as in {{ROLE: NAME}}.")
    require_known_roles(value, roles, f"{place}: columns")
    return dict(value)


def _named(sources: list[Source]) -> list[Source]:
    """Name each source that has no name after its file, with its folder or a number where that is needed."""
    stated = Counter(source.name for source in sources if source.name)
    repeated = [name for name, count in stated.items() if count > 1]
    require(not repeated, f"data.path has more than one source named {listing(repeated)}.")
    short_names = Counter(source.name or _name(source, 1) for source in sources)
    taken = set(stated)
    named = []
    for number, source in enumerate(sources, 1):
        name = source.name
        if not name:
            is_ambiguous = short_names[_name(source, 1)] > 1
            name = _name(source, 2 if is_ambiguous else 1) or f"source_{number}"
            while name in taken:
                name = f"{name}_{number}"
        taken.add(name)
        named.append(replace(source, name=name))
    return named


def _name(source: Source, depth: int) -> str:
    """Make a name of the last parts of a path, without its endings and wildcards."""
    if not isinstance(source.path, str):
        return ""
    path = PurePath(source.path)
    while path.suffix.lower() in (*DATA_FILES, *COMPRESSIONS):
        path = path.with_suffix("")
    parts = [_safe(part) for part in path.parts if _safe(part)][-depth:]
    return "_".join(filter(None, [*parts, _safe(source.subset or "")]))[-MAX_NAME:]


def _safe(text: str) -> str:
    return re.sub(r"[^\w-]+", "_", text).strip("_-")

"""Where text rows come from: files, a Hub data set, a table in memory, or a generator."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from litpolicy.data.readers.files import DATA_FILES, FileOptions
from litpolicy.data.readers.in_memory import InMemory, content_hash, table_rows
from litpolicy.data.readers.records import read_records
from litpolicy.data.readers.sources import SPLIT_NAMES, find_files, is_hub_id
from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Json

from .paths import Source

if TYPE_CHECKING:
    from datasets import DatasetDict

PlacedRow = tuple[str, Json, str | None]  # its place for a message, the row, and the split that its file gives it


@dataclass(frozen=True)
class RowSource:
    """A way to read some rows, and a key that changes whenever they do."""

    key: object
    rows: Callable[[], Iterator[PlacedRow]]
    is_generated: bool = False


class FileRow(dict[str, Any]):
    """A row that knows the folder of its file."""

    def __init__(self, cells: Json, folder: Path) -> None:
        super().__init__(cells)
        self.folder = folder


def folder_of(row: Json) -> Path:
    """Return the folder from which a row's relative paths start."""
    return row.folder if isinstance(row, FileRow) else Path.cwd()


def with_cells(row: Json, cells: Json) -> Json:
    """Make a row of other cells, which is from the same folder."""
    return FileRow(cells, row.folder) if isinstance(row, FileRow) else cells


@contextmanager
def at_place(place: str) -> Iterator[None]:
    """Add a row's place to any `UsageError`."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from error


def generated_rows(key: object, make: Callable[[], Iterable[Json]]) -> RowSource:
    """Number a task's own rows, for messages."""

    def rows() -> Iterator[PlacedRow]:
        for number, row in enumerate(make(), 1):
            yield f"generated row {number}", row, None

    return RowSource(key, rows, is_generated=True)


def find_rows(source: Source, names: Collection[str], options: FileOptions) -> RowSource:
    """Find the rows of one source. `names` are columns by which a table's header is recognised."""
    path = source.path
    if isinstance(path, str) and is_hub_id(path, DATA_FILES):
        return _hub_rows(path, source.subset, options.warnings)
    require(source.subset is None, "data.subset is for Hub data set ids. Point data.path at the subset's files.")
    if not isinstance(path, str):
        return _rows_in_memory(path, f"{source.name} {source.label}", options.warnings)
    names = [*(source.columns or {}).values(), *names]
    names = [*names, *(name.partition(".")[0] for name in names if "." in name)]  # the column that a path enters
    files = find_files(path, DATA_FILES, options.warnings)

    def rows() -> Iterator[PlacedRow]:
        for file, split in files.items():
            folder = file.absolute().parent
            for place, row in read_records(file, names, options):
                yield place, FileRow(row, folder), split

    return RowSource([(_state(file), split) for file, split in files.items()], rows)


def _rows_in_memory(table: InMemory, title: str, warnings: Warnings) -> RowSource:
    key = title, content_hash(table), Path.cwd()
    if isinstance(table, dict):
        splits = _used_splits(table, title, "pass the Dataset of one split", warnings)
        return RowSource(key, lambda: _split_rows(table, splits, title))
    return RowSource(key, lambda: ((f"{title}, row {n}", row, None) for n, row in enumerate(table_rows(table), 1)))


def _state(file: Path) -> object:
    stat = file.stat()
    return str(file), file.absolute(), file.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _hub_rows(path: str, subset: str | None, warnings: Warnings) -> RowSource:
    import datasets

    try:
        parts = datasets.load_dataset(path, subset)
    except Exception as error:  # the library raises its HTTP client's errors as well as its own
        raise UsageError(
            f"data.path: {path} is not on this machine and could not be loaded from the Hub ({brief(error)}). "
            "Check the name and data.subset; for private data, run `hf auth login`."
        ) from error
    splits = _used_splits(parts, path, "use an hf:// URL", warnings)
    files = [_state(Path(file["filename"])) for name in splits for file in parts[name].cache_files]
    return RowSource((splits, files, Path.cwd()), lambda: _split_rows(parts, splits, path))


def _used_splits(parts: "DatasetDict", title: str, advice: str, warnings: Warnings) -> dict[str, str]:
    """Choose among a data set's splits, and warn of those that are left out. `advice` says how to choose others."""
    splits = _choose_splits(list(parts))
    require("train" in splits.values(), f"{title} has no train split, only {listing(parts)}. To choose, {advice}.")
    unused = [name for name in parts if name not in splits]
    if unused:
        warnings.add(f"Of {title}, {listing(splits)} are used and {listing(unused)} are not. To choose, {advice}.")
    return splits


def _split_rows(parts: "DatasetDict", splits: dict[str, str], title: str) -> Iterator[PlacedRow]:
    for name, split in splits.items():
        for number, row in enumerate(table_rows(parts[name]), 1):
            yield f"{title}, {name} row {number}", row, split


def _choose_splits(names: list[str]) -> dict[str, str]:
    """Map a Hub data set's splits to ours. Of train_gen and train_sft only one can be meant, so the first is taken."""
    if len(names) == 1:
        return {names[0]: "train"}
    splits: dict[str, str] = {}
    for name in sorted(names, key=len):
        split = SPLIT_NAMES.get(re.split("[_.-]", name)[0])
        if split is not None and split not in splits.values():
            splits[name] = split
    return splits

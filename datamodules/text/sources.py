"""Where text rows come from: files, a Hub data set, or a generator."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from litpolicy.datamodules.readers.files import DATA_FILES, FileOptions
from litpolicy.datamodules.readers.records import read_records, rows_of
from litpolicy.datamodules.readers.sources import SPLIT_NAMES, find_files, is_hub_id
from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Json

PlacedRow = tuple[str, Json, str | None]  # its place for a message, the row, and the split that its file gives it


@dataclass(frozen=True)
class RowSource:
    """A way to read some rows, and a key that changes whenever they do."""

    key: object
    rows: Callable[[], Iterator[PlacedRow]]


def generated_rows(key: object, make: Callable[[], Iterable[Json]]) -> RowSource:
    """Number a task's own rows, for messages."""

    def rows() -> Iterator[PlacedRow]:
        for number, row in enumerate(make(), 1):
            yield f"generated row {number}", row, None

    return RowSource(key, rows)


def find_rows(path: str, subset: str | None, names: Collection[str], options: FileOptions) -> RowSource:
    """Find the rows that `data.path` stands for. `names` are columns by which a table's header is recognised."""
    if is_hub_id(path, DATA_FILES):
        return _hub_rows(path, subset, options.warnings)
    require(subset is None, "data.subset is for Hub data set ids. Point data.path at the subset's files.")
    files = find_files(path, DATA_FILES)

    def rows() -> Iterator[PlacedRow]:
        for file, split in files.items():
            for place, row in read_records(file, names, options):
                yield place, row, split

    return RowSource([(_state(file), split) for file, split in files.items()], rows)


def _state(file: Path) -> object:
    stat = file.stat()
    return str(file), file.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _hub_rows(path: str, subset: str | None, warnings: Warnings) -> RowSource:
    import datasets

    try:
        parts = datasets.load_dataset(path, subset)
    except Exception as error:  # the library raises its HTTP client's errors as well as its own
        raise UsageError(
            f"data.path: {path} is not on this machine and could not be loaded from the Hub ({brief(error)}). "
            "Check the name and data.subset; for private data, run `hf auth login`."
        ) from error
    splits = _choose_splits(list(parts))
    require(
        "train" in splits.values(), f"{path} has no train split, only {listing(parts)}. Name files with an hf:// URL."
    )
    unused = [name for name in parts if name not in splits]
    if unused:
        warnings.add(
            f"Of {path}, {listing(splits)} are used and {listing(unused)} are not. To choose, use an hf:// URL."
        )

    def rows() -> Iterator[PlacedRow]:
        for name, split in splits.items():
            batches = parts[name].with_format("arrow").iter(256)
            for number, row in enumerate(chain.from_iterable(map(rows_of, batches)), 1):
                yield f"{path}, {name} row {number}", row, split

    files = [_state(Path(file["filename"])) for name in splits for file in parts[name].cache_files]
    return RowSource((splits, files), rows)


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

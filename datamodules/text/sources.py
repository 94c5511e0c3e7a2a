"""Where text rows come from: files, a Hub data set, or a generator."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from litpolicy.datamodules.readers.files import DATA_FILES
from litpolicy.datamodules.readers.records import read_records
from litpolicy.datamodules.readers.sources import SPLIT_NAMES, find_files, is_hub_id
from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.messages import Warnings


@dataclass(frozen=True)
class RowSource:
    """Rows as (place, row, the split that their file gives them), and a key that changes whenever they do."""

    key: object
    rows: Callable[[], Iterator[tuple[str, dict[str, Any], str | None]]]


def generated_rows(key: object, make: Callable[[], Iterable[dict[str, Any]]]) -> RowSource:
    """Built-in rows, numbered for messages."""
    return RowSource(key, lambda: ((f"generated row {number}", row, None) for number, row in enumerate(make(), 1)))


def find_rows(path: str, subset: str | None, names: Collection[str], warnings: Warnings) -> RowSource:
    """The rows that `data.path` stands for."""
    if is_hub_id(path, DATA_FILES):
        return _hub_rows(path, subset, warnings)
    require(subset is None, "data.subset is for Hub data set ids. Point data.path at the subset's files.")
    files = find_files(path, DATA_FILES)
    key = [
        (str(file), file.resolve(), split, (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns)
        for file, split in files.items()
    ]
    return RowSource(
        key, lambda: ((*record, split) for file, split in files.items() for record in read_records(file, names))
    )


def _hub_rows(path: str, subset: str | None, warnings: Warnings) -> RowSource:
    import datasets

    try:
        parts = datasets.load_dataset(path, subset)
    except Exception as error:  # the library raises its HTTP client's errors as well as its own
        raise UsageError(
            f"data.path: {path} is not on this machine and could not be loaded from the Hub ({brief(error)}). "
            "Check the name and data.subset; for private data, run `hf auth login`."
        ) from error
    splits: dict[str, str] = {}
    for name in sorted(parts, key=len):  # of train_gen and train_sft only one can be meant, so the first is taken
        split = "train" if len(parts) == 1 else SPLIT_NAMES.get(re.split("[_.-]", name)[0])
        if split is not None and split not in splits.values():
            splits[name] = split
    require(
        "train" in splits.values(), f"{path} has no train split, only {listing(parts)}. Name files with an hf:// URL."
    )
    if unused := [name for name in parts if name not in splits]:
        warnings.add(
            f"Of {path}, {listing(splits)} are used and {listing(unused)} are not. To choose, use an hf:// URL."
        )
    return RowSource(
        [(name, parts[name]._fingerprint) for name in splits],
        lambda: (
            (f"{path}, {name} row {number}", row, split)
            for name, split in splits.items()
            for number, row in enumerate(parts[name], 1)
        ),
    )

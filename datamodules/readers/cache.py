"""Rows kept on disk by `datasets`, memory-mapped, and reused by later runs and other processes."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
from filelock import FileLock

from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.messages import bar_options
from litpolicy.runtime.types import Array, Json

if TYPE_CHECKING:
    from datasets import Dataset

ROWS_PER_BATCH = 256
ROWS_PER_PROCESS = 10_000  # with fewer, starting another process takes longer than it saves
MAX_PROCESSES = 8


@contextmanager
def cache_folder() -> Iterator[Path]:
    """Yield our folder in the `datasets` cache, to write in."""
    import datasets

    folder = Path(datasets.config.HF_DATASETS_CACHE) / "litpolicy"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    except OSError as error:
        raise UsageError(f"Cannot write to {folder} ({brief(error)}). Set HF_DATASETS_CACHE.") from error


def cached_rows(key: object, schema: pa.Schema, rows: Callable[[], Iterator[Json]], name: str) -> "Dataset":
    """Return the rows stored under a key, which must cover all that they depend on. They are made if need be."""
    from datasets import Dataset, Features
    from datasets.exceptions import DatasetGenerationError

    def at_least_one_row() -> Iterator[Json]:
        remaining = rows()
        first = next(remaining, None)
        require(first is not None, f"{name} has no rows.")
        assert first is not None
        yield first
        yield from remaining

    features = Features.from_arrow_schema(schema)
    with cache_folder() as folder, _progress_bars(shown=False):
        try:
            options: Json = {"fingerprint": _fingerprint(key), "writer_batch_size": ROWS_PER_BATCH}
            return Dataset.from_generator(at_least_one_row, features, str(folder), **options)
        except DatasetGenerationError as error:
            raise (error.__cause__ or error) from None


def joined(parts: list["Dataset"]) -> "Dataset":
    """Put stored rows one after another, without copying them."""
    from datasets import concatenate_datasets

    return parts[0] if len(parts) == 1 else concatenate_datasets(parts)


def cached_map(
    key: object, schema: pa.Schema, rows: "Dataset", function: Callable[[Mapping[str, list[str]]], Json], title: str
) -> "Dataset":
    """Like `cached_rows`, for a function of batches of other rows. Many rows are shared out among processes."""
    from datasets import Features

    fingerprint = _fingerprint(key)
    processes = min(len(rows) // ROWS_PER_PROCESS, _usable_cores(), MAX_PROCESSES)
    is_long = len(rows) >= ROWS_PER_PROCESS and not bar_options()["disable"]
    with cache_folder() as folder, FileLock(folder / f"{fingerprint}.lock"), _progress_bars(shown=is_long):
        return rows.map(
            function,
            batched=True,
            batch_size=ROWS_PER_BATCH,
            remove_columns=rows.column_names,
            features=Features.from_arrow_schema(schema),
            cache_file_name=str(folder / f"{fingerprint}.arrow"),
            new_fingerprint=fingerprint,
            load_from_cache_file=True,
            num_proc=processes if processes > 1 else None,
            desc=title,
        )


def column(dataset: "Dataset", name: str) -> Array:
    """Return one column of numbers as a NumPy array."""
    values: Array = dataset.data.column(name).to_numpy()
    return values


def digest(text: str | bytes) -> int:
    """Hash text into a number that fits an int64 column."""
    content = text.encode(errors="replace") if isinstance(text, str) else text
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "big", signed=True)


@contextmanager
def _progress_bars(*, shown: bool) -> Iterator[None]:
    import datasets

    hide = not shown and not datasets.are_progress_bars_disabled()
    if hide:
        datasets.disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            datasets.enable_progress_bars()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _fingerprint(key: object) -> str:
    return hashlib.sha256(repr((key, _code_version())).encode()).hexdigest()[:32]


@cache
def _code_version() -> str:
    """Hash the source that makes rows, so that rows made by other code are never reused."""
    root = Path(__file__).parents[2]
    folders = ("datamodules", "lightning_modules/language", "lm", "tasks")
    files = sorted(file for folder in folders for file in (root / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()

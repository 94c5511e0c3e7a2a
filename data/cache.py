"""Rows kept on disk by `datasets`, memory-mapped, and reused by later runs and other processes."""

import hashlib
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.machine.cores import usable_cores
from litpolicy.runtime.messages import bar_options
from litpolicy.runtime.types import Array, Json

from . import cache_entries as entries

if TYPE_CHECKING:
    from datasets import Dataset

ROWS_PER_BATCH = 256
BYTES_PER_BATCH = 8 << 20
BYTES_PER_PROCESS = 1_000_000  # with less to do, starting another process takes longer than it saves
FILE = "rows.arrow"
# What rows and tokens are made by. Any change to these makes every entry anew.
_OWN_CODE = ("data", "datamodules", "lm", "rollouts", "runtime", "tasks")
_LIBRARIES = (
    "chardet",
    "datasets",
    "jinja2",
    "pandas",
    "pillow",
    "pyarrow",
    "python-calamine",
    "tokenizers",
    "transformers",
)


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
    return _cached(key, lambda folder: _write_rows(folder / FILE, schema, rows(), name))


def fresh_rows(schema: pa.Schema, rows: Callable[[], Iterator[Json]], name: str) -> tuple[int, "Dataset"]:
    """Make rows for which no key can cover all that they depend on. Returns the hash of their content too."""
    with cache_folder() as root, tempfile.TemporaryDirectory(dir=root) as scratch:
        file = Path(scratch, FILE)
        _write_rows(file, schema, rows(), name)
        with file.open("rb") as content:
            key = digest(hashlib.file_digest(content, "sha256").digest())
        return key, _cached(key, lambda folder: file.replace(folder / FILE))


def _write_rows(file: Path, schema: pa.Schema, rows: Iterator[Json], name: str) -> None:
    batch = _next_batch(rows)
    require(batch, f"{name} has no rows.")
    with pa.ipc.new_stream(str(file), schema) as writer:
        while batch:
            writer.write_batch(pa.RecordBatch.from_pylist(batch, schema))
            batch = _next_batch(rows)


def _next_batch(rows: Iterator[Json]) -> list[Json]:
    batch = []
    size = 0
    for row in rows:
        batch.append(row)
        size += sum(len(cell) for cell in row.values() if isinstance(cell, bytes | np.ndarray))
        if len(batch) == ROWS_PER_BATCH or size >= BYTES_PER_BATCH:
            break
    return batch


class Spool:
    """Keeps values in a nameless file in the cache, and so out of memory, for as long as it lives."""

    def put(self, value: object) -> int:
        """Store a value, and return its place."""
        place = self._file.seek(0, os.SEEK_END)
        pickle.dump(value, self._file)
        return place

    def get(self, place: int) -> Any:
        """Read a value that `put` has stored."""
        self._file.seek(place)
        return pickle.load(self._file)

    @cached_property
    def _file(self) -> IO[bytes]:
        with cache_folder() as folder:
            file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


def file_state(file: Path | str) -> int:
    """Return a number that changes whenever a file does, and is 0 if it is gone."""
    try:
        stat = os.stat(file)
    except OSError:
        return 0
    return digest(repr((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)))


def joined(parts: list["Dataset"]) -> "Dataset":
    """Put stored rows one after another, without copying them."""
    from datasets import concatenate_datasets

    return parts[0] if len(parts) == 1 else concatenate_datasets(parts)


def cached_map(
    key: object, schema: pa.Schema, rows: "Dataset", function: Callable[[pa.Table], Json], size: int
) -> "Dataset":
    """Like `cached_rows`, for a function of batches of other rows. A large `size`, in bytes, uses all the cores."""
    from datasets import Features

    def write(folder: Path) -> None:
        processes = min(size // BYTES_PER_PROCESS, len(rows), usable_cores())
        with _progress_bars(shown=size >= 4 * BYTES_PER_PROCESS and not bar_options()["disable"]):
            rows.with_format("arrow").map(
                function,
                batched=True,
                batch_size=ROWS_PER_BATCH,
                remove_columns=rows.column_names,
                features=Features.from_arrow_schema(schema),
                cache_file_name=str(folder / FILE),
                new_fingerprint=folder.name,
                num_proc=processes if processes > 1 else None,
                desc="Tokenising",
            )

    return _cached(key, write)


def _cached(key: object, write: Callable[[Path], object]) -> "Dataset":
    from datasets import Dataset

    name = hashlib.sha256(repr((key, _code_version())).encode()).hexdigest()[:32]
    with cache_folder() as root, entries.opened(root / "rows" / name, write) as files:
        return joined([Dataset.from_file(str(file)) for file in files])


@cache
def _code_version() -> str:
    """Hash the source code that makes the entries, and the versions of the libraries that it uses for that."""
    package = Path(__file__).parents[1]
    found = hashlib.sha256(repr([version(library) for library in _LIBRARIES]).encode())
    for folder in _OWN_CODE:
        for file in sorted((package / folder).rglob("*.py")):
            found.update(file.read_bytes())
    return found.hexdigest()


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

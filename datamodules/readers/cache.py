"""Rows kept on disk as a memory-mapped `datasets.Dataset`, and reused by later runs and other processes."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from filelock import FileLock

from litpolicy.errors import UsageError, brief
from litpolicy.runtime.formats import replacing


@contextmanager
def cache_folder() -> Iterator[Path]:
    """Our folder in the `datasets` cache, to write in."""
    import datasets

    folder = Path(datasets.config.HF_DATASETS_CACHE) / "litpolicy"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    except OSError as error:
        raise UsageError(f"Cannot write to {folder} ({brief(error)}). Set HF_DATASETS_CACHE.") from error


def stored(key: object, schema: Any, rows: Callable[[], Iterable[dict[str, Any]]]) -> Any:
    """The rows for a key, which must cover everything that they depend on. They are made only if not yet stored."""
    import datasets

    name = hashlib.sha256(repr((key, _code_version())).encode()).hexdigest()[:32]
    with cache_folder() as folder:
        file = folder / f"{name}.arrow"
        with FileLock(file.with_suffix(".lock")):
            if not file.is_file():
                source = iter(rows())
                with (
                    replacing(file) as scratch,
                    pa.OSFile(str(scratch), "wb") as sink,
                    pa.ipc.new_stream(sink, schema) as writer,
                ):
                    while batch := list(islice(source, 256)):
                        writer.write_table(pa.Table.from_pylist(batch, schema))
    return datasets.Dataset.from_file(str(file))


def column(dataset: Any, name: str) -> Any:
    """One column of numbers as a NumPy array."""
    return dataset.data.column(name).to_numpy()


def digest(text: str | bytes) -> int:
    """A hash that fits an int64 column."""
    content = text.encode(errors="replace") if isinstance(text, str) else text
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "big", signed=True)


@cache
def _code_version() -> str:
    """Rows made by other code are never reused."""
    root = Path(__file__).parents[2]
    files = sorted(file for folder in ("datamodules", "lm", "tasks") for file in (root / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()

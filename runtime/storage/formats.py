"""How stored files are written: versioned, strict and never half done."""

import json
import math
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from litpolicy.errors import require
from litpolicy.runtime.types import Json

# Raise one only together with a migration, and a test that opens a file of every earlier version.
VERSIONS = {"config": 2, "checkpoint": 2, "export": 2, "report": 2, "rollouts": 1, "shards": 1, "splits": 2}


def check_version(kind: str, found: object, source: object) -> None:
    """Refuse a file that litpolicy did not write, or that a later release wrote."""
    require(isinstance(found, int) and found >= 1, f"{source} is not a litpolicy {kind}: it has no format version.")
    require(
        isinstance(found, int) and found <= VERSIONS[kind],
        f"{source} has {kind} format {found}, and this release reads up to {VERSIONS[kind]}. Upgrade litpolicy.",
    )


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yield a scratch path beside `path`, which takes its place only once fully written.

    Only its owner can ever read a `private` file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.partial")
    scratch.unlink(missing_ok=True)
    try:
        if private:
            scratch.touch(0o600)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
        sync_folder(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Write a folder's entries to disk, where the system allows it, so that a rename outlasts a power cut."""
    with suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def checksum(path: Path) -> int:
    """Compute a file's CRC-32."""
    found = 0
    with path.open("rb") as file:
        for part in iter(partial(file.read, 1 << 22), b""):
            found = zlib.crc32(part, found)
    return found


def write_json(path: Path, content: Json) -> None:
    """Write strict JSON: a number that is not finite becomes null."""
    text = json.dumps(finite(content), indent=2, allow_nan=False, default=str)
    with replacing(path) as scratch:
        scratch.write_text(text + "\n", "utf-8")


def finite(value: object) -> object:
    """Return a value as strict JSON holds it, with None for each NaN and infinity."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value

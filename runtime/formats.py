"""How stored files are written: versioned, strict, without secrets and never half done."""

import json
import math
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

from litpolicy.errors import require

from .types import Json

T = TypeVar("T")

# Raise one only together with a migration, and a test that opens a file of every earlier version.
VERSIONS = {"config": 2, "checkpoint": 2, "export": 2, "report": 2, "rollouts": 1, "shards": 1, "splits": 2}
_SECRET = re.compile(r"(^|_)(api_?key|password|secret)$|^((hf|hub|auth|use_auth|access|api)_)?token$", re.IGNORECASE)


def check_version(kind: str, found: object, source: object) -> None:
    """Refuse a file that litpolicy did not write, or that a later release wrote."""
    require(isinstance(found, int) and found >= 1, f"{source} is not a litpolicy {kind}: it has no format version.")
    require(
        isinstance(found, int) and found <= VERSIONS[kind],
        f"{source} has {kind} format {found}, and this release reads up to {VERSIONS[kind]}. Upgrade litpolicy.",
    )


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`, which takes its place only once fully written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.partial")
    scratch.unlink(missing_ok=True)
    try:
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


def without_secrets(config: T) -> T:
    """Return a copy of a config in which keys such as a logger's `api_key` are null."""
    if isinstance(config, dict):
        cleaned = {key: None if _SECRET.search(str(key)) else without_secrets(value) for key, value in config.items()}
        if "json_schema" in config:  # its keys name an answer's fields, which may well include a password
            cleaned["json_schema"] = config["json_schema"]
        return cast(T, cleaned)
    if isinstance(config, list | tuple):
        return cast(T, [without_secrets(item) for item in config])
    return config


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

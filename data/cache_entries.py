"""The entries of the cache: each is made by one process, checked before use, and removed when the cache is full.

`datasets` does none of the three: every process runs its own `map`, a damaged file is read as it is, and no file goes.
"""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from litpolicy.errors import require
from litpolicy.runtime.messages import log
from litpolicy.runtime.storage.formats import checksum, replacing

from .readers.cells import parse_number

LIMIT = "LITPOLICY_CACHE_GB"
DEFAULT_GIGABYTES = 20
IN_USE_SECONDS = 3600  # an entry that was opened this recently may be opened again by that run's helper processes
MANIFEST = "complete.json"  # written last, with each file's checksum. Its time is that of the entry's latest use.


@contextmanager
def opened(folder: Path, write: Callable[[Path], object]) -> Iterator[list[Path]]:
    """Yield an entry's files, which `write` makes unless they are there and intact. Other processes wait."""
    limit = _limit()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _lock(folder):
        if not _is_intact(folder):
            if (folder / MANIFEST).exists():
                log.info(f"The cached rows in {folder} are damaged, so they are made again.")
            _make(folder, write)
            _evict(folder.parent, limit)
        os.utime(folder / MANIFEST)
        yield sorted(folder.glob("*.arrow"))


def _lock(folder: Path) -> FileLock:
    return FileLock(folder.with_suffix(".lock"))


def _checksums(folder: Path) -> dict[str, int]:
    return {file.name: checksum(file) for file in folder.glob("*.arrow")}


def _is_intact(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / MANIFEST).read_bytes()) == _checksums(folder) != {})
    except (OSError, ValueError):
        return False


def _make(folder: Path, write: Callable[[Path], object]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    try:
        write(folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    with replacing(folder / MANIFEST) as scratch:
        scratch.write_text(json.dumps(_checksums(folder)))


def _limit() -> float:
    gigabytes = parse_number(os.environ.get(LIMIT) or str(DEFAULT_GIGABYTES))
    require(gigabytes >= 0, f"{LIMIT} must be a number of gigabytes.")
    return gigabytes * 1e9


def _evict(root: Path, limit: float) -> None:
    """Remove the entries that were used longest ago, until the rest is within the limit."""
    entries = []
    for folder in filter(Path.is_dir, root.iterdir()):
        with suppress(OSError):  # another process is removing it
            files = [path.stat() for path in (folder, *folder.iterdir())]
            entries.append((max(file.st_mtime for file in files), sum(file.st_size for file in files[1:]), folder))
    total = sum(size for _, size, _ in entries)
    for used, size, folder in sorted(entries):
        if total <= limit or used > time.time() - IN_USE_SECONDS:
            return
        with suppress(Timeout), _lock(folder).acquire(timeout=0):
            shutil.rmtree(folder, ignore_errors=True)
            total -= size

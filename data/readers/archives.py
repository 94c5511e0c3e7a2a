"""Read what is packed in an archive or compressed, up to a limit. No file is ever unpacked under its own name."""

import lzma
import os
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path, PurePath, PurePosixPath
from typing import IO

import fsspec

from litpolicy.errors import UsageError, brief, require

ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MAX_UNPACKED = 1 << 30
MAX_RATIO = 100  # a large file may unpack past `MAX_UNPACKED`, up to this many times its own size
MAX_MEMBERS = 100_000
UNPACKING_ERRORS = (OSError, EOFError, ValueError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)
_CHUNK = 1 << 22


class PartPath(type(Path())):  # type: ignore[misc]  # before Python 3.12, Path itself cannot be subclassed
    """Names a file within an archive, as `bars.zip:2024.csv` does, or a sheet, as `book.xlsx:Prices` does."""

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        """Describe the file on the disk that holds the part."""
        return os.stat(split_part(self, (*ARCHIVES, *WORKBOOKS))[0], follow_symlinks=follow_symlinks)


def split_part(path: PurePath | str, endings: Collection[str]) -> tuple[str, str]:
    """Split a path at the colon that follows one of some endings. The part is empty where it names none."""
    found = re.fullmatch(rf"(?is)(.+?(?:{'|'.join(map(re.escape, endings))})):(.+)", str(path))
    return (str(path), "") if found is None or os.path.exists(path) else (found[1], found[2])


def as_unpacked(file: PurePath) -> Path:
    """Return the path that a file would have if its archive were unpacked in place. A sheet has its workbook's."""
    outer, member = split_part(split_part(file, WORKBOOKS)[0], ARCHIVES)
    return Path(outer).parent / member if member else Path(outer)


def is_archive(name: PurePath | str) -> bool:
    """Whether a name ends as an archive's does."""
    return str(name).lower().endswith(ARCHIVES)


def is_hidden(name: str) -> bool:
    """Whether a file is hidden, or is what macOS adds to an archive, or Excel beside an open workbook."""
    return any(part.startswith((".", "__MACOSX", "~$")) for part in PurePath(name).parts)


def members(archive: Path) -> list[str]:
    """List the files in an archive that are not hidden."""
    return list(_contents(archive)[1])


def require_unpacked_size(size: int, file: Path) -> None:
    """Refuse a file that unpacks to more than the limit."""
    require(
        size <= max(MAX_UNPACKED, MAX_RATIO * file.stat().st_size),
        f"{file} unpacks to more than the limit of 1 GiB and {MAX_RATIO} times its own size. If you trust it, unpack "
        "it yourself, or save it as CSV.",
    )


@contextmanager
def unpacked(file: Path) -> Iterator[IO[bytes]]:
    """Open the bytes of a plain file, a compressed one, a member of an archive, or an archive of one member."""
    outer, member = split_part(file, ARCHIVES)
    if is_archive(outer):
        archive, entries = _contents(Path(outer))
        require(entries, f"{outer} holds no file.")
        try:
            stream = archive.open(entries[member or next(iter(entries))])
        except RuntimeError as error:
            raise UsageError(f"{file} has a password, or a compression that is not read. Unpack it first.") from error
        with stream:
            yield stream
        return
    if _compression(file):
        _measure(file, _state(file))
    with _decompressed(file) as stream:
        yield stream


def _state(file: Path) -> object:
    """Tell when what is remembered of a file is out of date. An open archive cannot be shared with a child process."""
    stat = file.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, os.getpid()


def _compression(file: Path) -> str | None:
    name: str | None = fsspec.utils.infer_compression(file.name.lower())
    return name


@contextmanager
def _decompressed(file: Path) -> Iterator[IO[bytes]]:
    with file.open("rb") as raw:
        compression = _compression(file)
        yield fsspec.compression.compr[compression](raw, mode="rb") if compression else raw


@lru_cache(maxsize=64)
def _measure(file: Path, state: object) -> None:
    """Refuse a compressed file that is over the limit before any row is read. These formats do not state their size."""
    size = 0
    with _decompressed(file) as stream:
        while chunk := stream.read(_CHUNK):
            size += len(chunk)
            require_unpacked_size(size, file)


def _contents(archive: Path) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
    try:
        return _open_archive(archive, _state(archive))
    except UsageError:
        raise
    except (*UNPACKING_ERRORS, NotImplementedError) as error:
        raise UsageError(f"{archive} cannot be read as an archive: {brief(error)}") from error


@lru_cache(maxsize=2)  # each of an archive's files is opened several times
def _open_archive(file: Path, state: object) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
    archive = zipfile.ZipFile(file) if file.suffix.lower() == ".zip" else _repacked(file)
    _require_member_count(len(archive.infolist()), file)
    require_unpacked_size(sum(entry.file_size for entry in archive.infolist()), file)
    entries = {}
    for entry in archive.infolist():
        spelt = entry.filename.replace("\\", "/")  # as PowerShell writes them
        name = "/".join(part for part in PurePosixPath(spelt.lstrip("/")).parts if part != "..")
        if name and not spelt.endswith("/") and not is_hidden(name):
            require(name not in entries, f"{file} holds more than one file named {brief(name, 80)}. Unpack it first.")
            entries[name] = entry
    return archive, entries


def _repacked(file: Path) -> zipfile.ZipFile:
    """Copy a tar's files into a temporary ZIP file, in which each can be reached without reading those before it."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    size = 0
    with tarfile.open(file) as tar, zipfile.ZipFile(copy, "w") as archive:
        for count, entry in enumerate(tar, 1):
            size += entry.size
            require_unpacked_size(size, file)
            _require_member_count(count, file)
            source = tar.extractfile(entry) if entry.isfile() else None
            if source is not None:
                with archive.open(entry.name, "w", force_zip64=True) as target:
                    shutil.copyfileobj(source, target)
    return zipfile.ZipFile(copy)


def _require_member_count(count: int, file: Path) -> None:
    require(count <= MAX_MEMBERS, f"{file} holds more than the limit of {MAX_MEMBERS:,} files. Unpack it first.")

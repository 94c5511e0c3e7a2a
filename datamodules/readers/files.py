"""Open a data file: through any compression, in its encoding, and for a text table by its dialect."""

import csv
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import IO

import fsspec
import pyarrow as pa

from litpolicy.errors import UsageError, brief, require

from .encodings import encoding_of
from .sources import ending

JSON_FILES = (".jsonl", ".json", ".ndjson")
TEXT_TABLES = (".csv", ".tsv")
ARROW_FILES = (".parquet", ".pq", ".feather", ".arrow")
DATA_FILES = (*JSON_FILES, *TEXT_TABLES, *ARROW_FILES)
MAX_COLUMNS = 2000
HEAD_BYTES = 1 << 20  # the header must lie within these
SEARCHED_HEADS = 256  # a file that is ASCII for this many of those is taken to be UTF-8
READ_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    csv.Error,
    pa.ArrowException,
    lzma.LZMAError,
    zipfile.BadZipFile,
    zlib.error,
)


@dataclass(frozen=True)
class Dialect:
    """How a text table is written."""

    encoding: str
    delimiter: str
    skip: int  # lines above the header
    header: list[str]
    decimal: str


def column_key(name: object) -> str:
    """A column's name without regard to case, spaces or punctuation: `Up Ask` is `up_ask`."""
    return re.sub(r"\W+", "_", str(name).strip().lower()).strip("_")


@contextmanager
def opened(file: Path) -> Iterator[IO[bytes]]:
    """A file's bytes, decompressed. A failure to read or parse it becomes the short error."""
    try:
        with file.open("rb") as raw:
            compression = fsspec.utils.infer_compression(file.name.lower())
            yield fsspec.compression.compr[compression](raw, mode="rb") if compression else raw
    except UsageError:
        raise
    except READ_ERRORS as error:
        raise UsageError(f"{file} cannot be read as {ending(file)}: {brief(error)}") from error


def chunks(stream: IO[bytes]) -> Iterator[bytes]:
    """A MiB or two at a time, each ending at a line break where there is one."""
    return iter(lambda: stream.read(HEAD_BYTES) + stream.readline(HEAD_BYTES), b"")


def file_encoding(file: Path) -> str:
    """Found once for each state of the file."""
    return _encoding(file, file.resolve(), file.stat().st_ctime_ns)


@lru_cache(1024)
def _encoding(file: Path, *state: object) -> str:
    with opened(file) as stream:
        return encoding_of(islice(chunks(stream), SEARCHED_HEADS), file)


def sniff(file: Path, names: Collection[str] = ()) -> Dialect:
    """Find the delimiter and the header: the first line with one of `names`, or else as wide as most lines are."""
    with opened(file) as stream:
        head = stream.read(HEAD_BYTES)
    require(not head.startswith(b"PK\3\4"), f"{file} is a spreadsheet or an archive, not text. Save it as CSV.")
    encoding = file_encoding(file)
    lines = re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", head.decode(encoding, errors="replace"))[:200]
    require("".join(lines).strip(), f"{file} is empty.")
    require("\0" not in lines[0], f"{file} is not text. Save it as CSV in UTF-8.")
    require(len(lines) > 1 or len(head) < HEAD_BYTES, f"{file}: the first line is over the limit of 1 MiB.")
    csv.field_size_limit(max(csv.field_size_limit(), HEAD_BYTES))
    best: tuple[float, Dialect] | None = None
    for delimiter in "\t;|,":
        reader = csv.reader(lines, delimiter=delimiter)
        rows = []
        start = 0
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows.append((start, cells))
            start = reader.line_num
        if not rows:
            continue
        width, agreeing = Counter(len(cells) for _, cells in rows).most_common(1)[0]
        wide = [(start, cells) for start, cells in rows if len(cells) >= width - 1]
        full = [
            (start, cells) for start, cells in wide if sum(bool(cell.strip()) for cell in cells) >= max(2, width / 2)
        ]
        skip, header = (full or wide)[0] if width > 1 else rows[0]
        commas = delimiter != "," and any(
            re.fullmatch(r"\s*-?[\d.\s]*\d,\d+(e-?\d+)?\s*", c) for _, r in rows for c in r
        )
        dotted = any(re.fullmatch(r"\s*-?\d*\.(\d{1,2}|\d{4,})\s*", cell) for _, cells in rows for cell in cells)
        score: float = agreeing if width > 1 and full else 0
        if named := [row for row in rows[:10] if any(column_key(cell) in map(column_key, names) for cell in row[1])]:
            (skip, header) = named[0]
            score = len(lines) + len(named[0][1]) + (delimiter == ",") / 2
        if best is None or score > best[0] or (score == best[0] == 0 and delimiter == ","):
            best = score, Dialect(encoding, delimiter, skip, header, "," if commas and not dotted else ".")
    if best is None:
        raise UsageError(f"{file} is empty.")
    require(len(best[1].header) <= MAX_COLUMNS, f"{file} has more than the limit of {MAX_COLUMNS} columns.")
    return best[1]

"""Open a data file, through any compression and in its encoding."""

import codecs
import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import IO

import pyarrow as pa

from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.messages import Warnings

from .archives import UNPACKING_ERRORS, WORKBOOKS, unpacked
from .encodings import UTF_8, encoding_of
from .sources import ending

JSON_FILES = (".jsonl", ".json", ".ndjson")
TEXT_TABLES = (".csv", ".tsv")
PARQUET_FILES = (".parquet", ".pq")
ARROW_FILES = (*PARQUET_FILES, ".feather", ".arrow")
DATA_FILES = (*JSON_FILES, *TEXT_TABLES, *ARROW_FILES, *WORKBOOKS)
PLAIN_FILES = (".txt", ".dat")  # these may hold anything, so they are read only where a table of numbers is expected
TABLE_FILES = (*DATA_FILES, *PLAIN_FILES)
MAX_COLUMNS = 2000
LONGEST_PATH = 2000
HEAD_BYTES = 1 << 20  # the header must lie within these
SEARCHED_CHUNKS = 256  # a file that is ASCII for this many chunks is taken to be UTF-8
READ_ERRORS = (*UNPACKING_ERRORS, csv.Error, pa.ArrowException)


@dataclass(frozen=True)
class FileOptions:
    """What the user says about how the files are written, and where to note what had to be guessed.

    Attributes:
        keeps_words: In a text table, `None` and `NA` are words like any other, and only an empty cell is missing.
        keeps_lists: A JSON file of one object is one row, as an episode is, and no envelope around a list of rows.
        keeps_case: Columns that differ only in case, such as `M` and `m`, go by their `cased_key`, and are not refused.
        verbatim: The columns of a text table whose cells are names, such as `NA` or `0700`, by their `column_key`.
    """

    encoding: str | None = None
    warnings: Warnings = field(default_factory=Warnings)
    decimal: str | None = None
    keeps_words: bool = False
    keeps_lists: bool = False
    keeps_case: bool = False
    verbatim: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require(self.decimal in (None, ".", ","), f"data.decimal is '.' or ',', not '{brief(self.decimal, 40)}'.")
        if self.encoding is None:
            return
        try:
            b"text".decode(self.encoding, "replace")  # unlike codecs.lookup, this refuses codecs such as hex
        except (LookupError, ValueError):
            raise UsageError(
                f"data.encoding: '{brief(self.encoding, 40)}' is not a known text encoding. Use a name such as utf-8, "
                "utf-16 or cp1250."
            ) from None


def column_key(name: object) -> str:
    """Spell a column's name without regard to case, spaces or punctuation: `Up Ask` is `up_ask`."""
    return _key_of(str(name))


def cased_key(name: object) -> str:
    """Spell a column's name without regard to spaces or punctuation: `Up Ask` is `Up_Ask`."""
    return re.sub(r"\W+", "_", str(name).strip()).strip("_")


@lru_cache(maxsize=4096)  # every row of a file has the same few names
def _key_of(name: str) -> str:
    return cased_key(name.lower())


def require_column_limit(count: int, file: Path) -> None:
    """Refuse a file that has too many columns."""
    require(count <= MAX_COLUMNS, f"{file} has more than the limit of {MAX_COLUMNS} columns.")


@contextmanager
def opened(file: Path) -> Iterator[IO[bytes]]:
    """Open a file's bytes, decompressed. A failure to read or parse them becomes a `UsageError`."""
    try:
        with unpacked(file) as stream:
            yield stream
    except UsageError:
        raise
    except READ_ERRORS as error:
        raise UsageError(f"{file} cannot be read as {ending(file)}: {brief(error)}") from error


def chunks(stream: IO[bytes]) -> Iterator[bytes]:
    """Read one or two MiB at a time, and end each chunk at a line break where there is one."""
    return iter(lambda: stream.read(HEAD_BYTES) + stream.readline(HEAD_BYTES), b"")


def file_encoding(file: Path, options: FileOptions) -> str:
    """Return the encoding that the user named, or else detect it."""
    if options.encoding is not None:
        return UTF_8 if codecs.lookup(options.encoding).name == "utf-8" else options.encoding
    with opened(file) as stream:
        return encoding_of(islice(chunks(stream), SEARCHED_CHUNKS), file, options.warnings)

"""Read CSV, Parquet and Feather tables as people save them."""

import codecs
import csv
import lzma
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa

from ..errors import UsageError, brief, listing, require
from .sources import ending, find_files

TEXT_TABLES = (".csv", ".tsv")
TABLES = (*TEXT_TABLES, ".parquet", ".pq", ".feather", ".arrow")
MAX_COLUMNS = 2000
HEAD_BYTES = 1 << 20  # the header must lie within these
READ_ERRORS = (OSError, EOFError, ValueError, csv.Error, pa.ArrowException, lzma.LZMAError, zipfile.BadZipFile)


@dataclass(frozen=True)
class Table:
    """Rows from one or more files. The frame's index counts them from 0 and survives sorting and filtering."""

    frame: pd.DataFrame
    name: str
    files: list[tuple[int, str]]  # each file's first row, and how to begin naming a place in it
    places: np.ndarray[Any, Any]  # each row's line in a text file, or its number in any other

    @classmethod
    def of(cls, frame: pd.DataFrame, name: str) -> "Table":
        """A table that is already in memory."""
        frame = _tidy(frame, name)
        return cls(frame.reset_index(drop=True), name, [(0, f"{name}, row")], np.arange(len(frame)) + 1)

    def where(self, row: int) -> str:
        """A row's place, for a message."""
        return f"{[label for first, label in self.files if first <= row][-1]} {self.places[row]}"


@dataclass(frozen=True)
class Dialect:
    """How a text table is written."""

    encoding: str
    delimiter: str
    skip: int  # lines above the header
    header: list[str]
    decimal: str


def first_row(flags: "pd.Series[bool]") -> int:
    """The table's number for the first flagged row."""
    return int(flags.index[int(flags.argmax())])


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


def encoding_of(head: bytes) -> str:
    """UTF-16 where a byte-order mark says so, else UTF-8."""
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def sniff(file: Path, names: Collection[str] = ()) -> Dialect:
    """Find the delimiter and the header: the first line with one of `names`, or else as wide as most lines are."""
    with opened(file) as stream:
        head = stream.read(HEAD_BYTES)
    encoding = encoding_of(head)
    lines = re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", head.decode(encoding, errors="replace"))[:200]
    require("".join(lines).strip(), f"{file} is empty.")
    require("\0" not in lines[0], f"{file} is not UTF-8 text. Save it as CSV in UTF-8.")
    require(len(lines) > 1 or len(head) < HEAD_BYTES, f"{file}: the first line is over the limit of 1 MiB.")
    csv.field_size_limit(max(csv.field_size_limit(), HEAD_BYTES))
    best: tuple[float, Dialect] | None = None
    for delimiter in "\t;|,":
        reader, rows, start = csv.reader(lines, delimiter=delimiter), [], 0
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
            (skip, header), score = named[0], len(lines) + len(named[0][1]) + (delimiter == ",") / 2
        if best is None or score > best[0] or (score == best[0] == 0 and delimiter == ","):
            best = score, Dialect(encoding, delimiter, skip, header, "," if commas and not dotted else ".")
    if best is None:
        raise UsageError(f"{file} is empty.")
    require(len(best[1].header) <= MAX_COLUMNS, f"{file} has more than the limit of {MAX_COLUMNS} columns.")
    return best[1]


def read_table(path: str) -> Table:
    """Every file that a path stands for, as one table. Files named after splits fill a `split` column."""
    frames: list[pd.DataFrame] = []
    files, places = [], []
    for file, split in find_files(path, TABLES).items():
        frame, unit = (_read_text(file), "line") if ending(file) in TEXT_TABLES else (_read_binary(file), "row")
        frame = _tidy(frame, str(file))
        require(len(frame), f"{file} has no rows.")
        if split is not None:
            frame["split"] = split
        if frames and (odd := set(frame.columns) ^ set(frames[0].columns)):
            raise UsageError(f"{file} differs from the other files of {path} in its columns: {listing(sorted(odd))}.")
        files.append((sum(map(len, frames)), f"{file}, {unit}"))
        places.append(frame.index.to_numpy())
        frames.append(frame)
    return Table(pd.concat(frames, ignore_index=True), path, files, np.concatenate(places))


def _read_text(file: Path) -> pd.DataFrame:
    dialect = sniff(file)
    with opened(file) as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # mixed columns are dealt with cell by cell
        warnings.simplefilter("error", pd.errors.ParserWarning)
        try:
            frame = pd.read_csv(
                stream,
                sep=dialect.delimiter,
                skiprows=dialect.skip,
                decimal=dialect.decimal,
                encoding=dialect.encoding,
                encoding_errors="replace",  # only a column's name can be affected: the cells used are numbers
                skip_blank_lines=False,
                skipinitialspace=True,
                index_col=False,
            )
        except pd.errors.ParserWarning as error:
            raise UsageError(f"{file}: rows have more cells than the header has names.") from error
    frame.columns = pd.Index(dialect.header[: frame.shape[1]])  # pandas would rename repeated names
    frame.index = pd.RangeIndex(dialect.skip + 2, dialect.skip + 2 + len(frame))
    if dialect.decimal == ",":
        for position in [i for i, dtype in enumerate(frame.dtypes) if not pd.api.types.is_numeric_dtype(dtype)]:
            cells = frame.iloc[:, position].astype("string")
            frame.isetitem(position, cells.str.replace(r"^[^,]*\d,\d+\W*$", _decimal_point, regex=True).array)
    return frame


def _decimal_point(number: re.Match[str]) -> str:
    return number[0].replace(".", "").replace(",", ".")


def _read_binary(file: Path) -> pd.DataFrame:
    with opened(file) as stream:
        frame = pd.read_parquet(stream) if ending(file) in (".parquet", ".pq") else pd.read_feather(stream)
    require(frame.shape[1] <= MAX_COLUMNS, f"{file} has more than the limit of {MAX_COLUMNS} columns.")
    frame = _index_as_column(frame)
    frame.index = pd.RangeIndex(1, len(frame) + 1)
    return frame


def _index_as_column(frame: pd.DataFrame) -> pd.DataFrame:
    if isinstance(frame.index, pd.DatetimeIndex) and frame.index.name is None:
        frame = frame.rename_axis("time")
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(named) if named else frame


def _tidy(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """Plain column names, and no blank rows, nameless columns or saved row numbers."""
    frame = _index_as_column(frame)
    keys = [column_key(column) for column in frame.columns]
    if keys and not keys[0] and "time" not in keys and re.match(r"\d{4}-\d\d-\d\d", str(frame.iloc[:1, 0].sum())):
        keys[0] = "time"  # pandas saves a nameless index of times like this
    keep = [bool(key) and not re.fullmatch(r"unnamed_\d+|index|level_0", key) for key in keys]
    frame = frame.set_axis(keys, axis="columns").loc[:, keep]
    repeated = frame.columns[frame.columns.duplicated()]
    require(repeated.empty, f"{name} has more than one column named {listing(repeated)}. Rename one.")
    blank = frame.isna().all(axis="columns")
    return frame[~blank] if blank.any() else frame

"""A whole table in memory, from CSV, JSON, Parquet or Feather files as people save them."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from litpolicy.errors import UsageError, listing, require

from .files import DATA_FILES, HEAD_BYTES, JSON_FILES, MAX_COLUMNS, TEXT_TABLES, chunks, column_key, opened, sniff
from .records import arrow_table, read_records
from .sources import ending, find_files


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


def first_row(flags: "pd.Series[bool]") -> int:
    """The table's number for the first flagged row."""
    return int(flags.index[int(flags.argmax())])


def read_table(path: str) -> Table:
    """Every file that a path stands for, as one table. Files named after splits fill a `split` column."""
    frames: list[pd.DataFrame] = []
    files = []
    places = []
    found = find_files(path, DATA_FILES)
    found = {file: split for file, split in found.items() if ending(file) != ".json"} or found  # beside tables: notes
    for file, split in found.items():
        read = _read_text if ending(file) in TEXT_TABLES else _read_json if ending(file) in JSON_FILES else _read_binary
        frame = _tidy(read(file), str(file))
        unit = "row" if read is _read_binary else "line"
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
    with opened(file) as stream:  # pandas would take a line of any length into memory
        for chunk in chunks(stream):
            tail = len(chunk) - max(chunk.rfind(b"\n", 0, -1), chunk.rfind(b"\r", 0, -2)) - 1
            require(tail < HEAD_BYTES, f"{file} has a line that is over the limit of 1 MiB.")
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
                encoding_errors="replace",  # a damaged cell is then no number, and is dealt with as such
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


def _read_json(file: Path) -> pd.DataFrame:
    lines = []
    rows = []
    names = set[str]()
    for place, row in read_records(file, ()):
        lines.append(int(place.rpartition(" ")[2]))
        rows.append(row)
        names.update(row)
        require(len(names) <= MAX_COLUMNS, f"{file} has more than the limit of {MAX_COLUMNS} columns.")
    return pd.DataFrame(rows, index=lines)


def _read_binary(file: Path) -> pd.DataFrame:
    with opened(file) as stream:
        frame: pd.DataFrame = arrow_table(file, stream).to_pandas()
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

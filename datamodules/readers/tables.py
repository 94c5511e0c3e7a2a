"""Read a whole table into memory, from CSV, JSON, Parquet or Feather files as people save them."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from litpolicy.errors import UsageError, listing, require
from litpolicy.runtime.types import Array

from .dialect import find_dialect
from .files import (
    ARROW_FILES,
    HEAD_BYTES,
    JSON_FILES,
    PLAIN_FILES,
    TABLE_FILES,
    TEXT_TABLES,
    FileOptions,
    chunks,
    column_key,
    file_encoding,
    opened,
    require_column_limit,
)
from .records import arrow_table, read_records
from .sources import ending, find_files

_NOTE = re.compile(r"(read_?me|licen[cs]e|copying|notice|source|note|citation|changelog|requirement)s?(\W|_|$)", re.I)


@dataclass(frozen=True)
class Table:
    """Rows from one or more files. The frame's index counts them from 0 and survives sorting and filtering."""

    frame: pd.DataFrame
    name: str
    files: list[tuple[int, str]]  # each file's first row, and how to begin naming a place in it
    places: Array  # each row's line in a text file, or its number in any other

    @classmethod
    def of(cls, frame: pd.DataFrame, name: str) -> "Table":
        """Wrap a table that is already in memory."""
        frame = _tidy(frame, name)
        return cls(frame.reset_index(drop=True), name, [(0, f"{name}, row")], np.arange(len(frame)) + 1)

    def where(self, row: int | np.integer) -> str:
        """Name a row's place, for a message."""
        labels = [label for first, label in self.files if first <= row]
        return f"{labels[-1]} {self.places[row]}"


def first_row(flags: pd.Series) -> int:
    """Return the table's number for the first flagged row."""
    return int(flags.index[int(flags.argmax())])


def read_table(path: str, options: FileOptions) -> Table:
    """Read every file that a path stands for, as one table. Files named after splits fill a `split` column."""
    frames: list[pd.DataFrame] = []
    files = []
    for file, split in _table_files(path, options).items():
        frame = _tidy(_read_file(file, options), str(file))
        require(len(frame), f"{file} has no rows.")
        if split is not None:
            frame["split"] = split
        if frames:
            odd = sorted(set(frame.columns) ^ set(frames[0].columns))
            require(not odd, f"{file} differs from the other files of {path} in its columns: {listing(odd)}.")
        unit = "row" if ending(file) in ARROW_FILES else "line"
        files.append((sum(map(len, frames)), f"{file}, {unit}"))
        frames.append(frame)
    places = np.concatenate([frame.index.to_numpy() for frame in frames])
    return Table(pd.concat(frames, ignore_index=True), path, files, places)


def _table_files(path: str, options: FileOptions) -> dict[Path, str | None]:
    """Find a table's files. Beside other data files, .json, .txt and .dat files are taken to be notes."""
    found = find_files(path, TABLE_FILES)
    plain = [file for file in found if ending(file) in PLAIN_FILES]
    not_notes = [file for file in plain if file.name == Path(path).name or not _NOTE.match(file.name)]
    others = [file for file in found if file not in plain]
    chosen = [file for file in others if ending(file) != ".json"] or others or not_notes
    require(chosen, f"data.path: {path} holds no data file, only {listing(file.name for file in plain)}.")
    if others and not_notes:
        names = listing(file.name for file in not_notes)
        options.warnings.add(f"Beside the other data files of {path}, these are taken to be notes: {names}.")
    has_splits = any(found[file] == "train" for file in chosen)
    return {file: found[file] if has_splits else None for file in chosen}


def _read_file(file: Path, options: FileOptions) -> pd.DataFrame:
    """Read one file into a frame whose index holds each row's place in it."""
    if ending(file) in (*TEXT_TABLES, *PLAIN_FILES):
        return _read_csv(file, options)
    if ending(file) in JSON_FILES:
        return _read_json(file, options)
    return _read_arrow(file)


def _read_csv(file: Path, options: FileOptions) -> pd.DataFrame:
    encoding = file_encoding(file, options)
    dialect = find_dialect(file, encoding, spaces=True)
    _refuse_long_lines(file)
    with opened(file) as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # mixed columns are dealt with cell by cell
        warnings.simplefilter("error", pd.errors.ParserWarning)
        try:
            frame = pd.read_csv(
                stream,
                sep=dialect.delimiter,
                skiprows=dialect.skip + 1,
                header=None,
                names=range(len(dialect.header)),
                decimal=dialect.decimal,
                encoding=encoding,
                encoding_errors="replace",  # a damaged cell is then no number, and is dealt with as such
                skip_blank_lines=False,
                skipinitialspace=True,
                index_col=False,
            )
        except pd.errors.ParserWarning as error:
            raise UsageError(f"{file}: rows have more cells than the header has names.") from error
    frame.columns = pd.Index(dialect.header)
    first_line = dialect.skip + 2
    frame.index = pd.RangeIndex(first_line, first_line + len(frame))
    if dialect.decimal == ",":
        _replace_decimal_commas(frame)
    return frame


def _refuse_long_lines(file: Path) -> None:
    """Refuse a line over the limit, since pandas would take one of any length into memory."""
    with opened(file) as stream:
        for chunk in chunks(stream):
            last_break = max(chunk.rfind(b"\n", 0, -1), chunk.rfind(b"\r", 0, -2))
            require(len(chunk) - last_break - 1 < HEAD_BYTES, f"{file} has a line that is over the limit of 1 MiB.")


def _replace_decimal_commas(frame: pd.DataFrame) -> None:
    """Turn `1.234,5 €` into `1234.5 €`, in the columns that pandas left as text."""

    def with_point(number: re.Match[str]) -> str:
        return number[0].replace(".", "").replace(",", ".")

    for position, dtype in enumerate(frame.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            cells = frame.iloc[:, position].astype("string")
            frame.isetitem(position, cells.str.replace(r"^[^,]*\d,\d+\W*$", with_point, regex=True).array)


def _read_json(file: Path, options: FileOptions) -> pd.DataFrame:
    lines = []
    rows = []
    names: set[str] = set()
    for place, row in read_records(file, (), options):
        lines.append(int(place.rpartition(" ")[2]))
        rows.append(row)
        names.update(row)
        require_column_limit(len(names), file)
    return pd.DataFrame(rows, index=lines)


def _read_arrow(file: Path) -> pd.DataFrame:
    with opened(file) as stream:
        frame: pd.DataFrame = arrow_table(file, stream).to_pandas()
    require_column_limit(frame.shape[1], file)
    frame = _index_as_column(frame)
    frame.index = pd.RangeIndex(1, len(frame) + 1)
    return frame


def _index_as_column(frame: pd.DataFrame) -> pd.DataFrame:
    if isinstance(frame.index, pd.DatetimeIndex) and frame.index.name is None:
        frame = frame.rename_axis("time")
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(named) if named else frame


def _tidy(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """Give the columns plain names, and drop blank rows, nameless columns and saved row numbers."""
    frame = _index_as_column(frame)
    keys = [column_key(column) for column in frame.columns]
    if keys and not keys[0] and "time" not in keys and _starts_with_a_date(frame):
        keys[0] = "time"  # pandas saves a nameless index of times like this
    keep = [bool(key) and not re.fullmatch(r"unnamed_\d+|index|level_0", key) for key in keys]
    frame = frame.set_axis(keys, axis="columns").loc[:, keep]
    repeated = frame.columns[frame.columns.duplicated()]
    require(repeated.empty, f"{name} has more than one column named {listing(repeated)}. Rename one.")
    blank = frame.isna().all(axis="columns")
    return frame[~blank] if blank.any() else frame


def _starts_with_a_date(frame: pd.DataFrame) -> bool:
    return len(frame) > 0 and re.match(r"\d{4}-\d\d-\d\d", str(frame.iloc[0, 0])) is not None

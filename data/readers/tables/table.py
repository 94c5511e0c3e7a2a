"""A table in memory, which knows where each of its rows came from."""

import re
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from litpolicy.data.readers.files import FileOptions, cased_key, column_key
from litpolicy.data.readers.in_memory import with_named_index
from litpolicy.errors import listing, require
from litpolicy.runtime.types import Array

from .decimals import Origin, use_decimal_points
from .header import DATE


@dataclass(frozen=True)
class Table:
    """Rows from one or more files. The frame's index counts them from 0 and survives sorting and filtering."""

    frame: pd.DataFrame
    name: str
    files: list[tuple[int, str]]  # each file's first row, and how to begin naming a place in it
    places: Array  # each row's line in a text file, or its number in any other
    headers: dict[str, str] = field(default_factory=dict)  # how the file spells each column

    @classmethod
    def of(cls, frame: pd.DataFrame, name: str, options: FileOptions | None = None) -> "Table":
        """Wrap a table that is already in memory."""
        options = options or FileOptions()
        frame = tidy(frame, name, options)
        places = np.arange(len(frame)) + 1
        frame = frame.set_axis(places)
        use_decimal_points(frame, Origin(f"{name}, row"), options)
        return cls(frame.reset_index(drop=True), name, [(0, f"{name}, row")], places)

    def where(self, row: int | np.integer) -> str:
        """Name a row's place, for a message."""
        labels = [label for first, label in self.files if first <= row]
        return f"{labels[-1]} {self.places[row]}"

    def without(self, flags: Array) -> "Table":
        """Leave out the flagged rows. The others are counted anew, and keep their places in their files."""
        if not flags.any():
            return self
        files = [(first - int(flags[:first].sum()), label) for first, label in self.files]
        return replace(self, frame=self.frame[~flags].reset_index(drop=True), files=files, places=self.places[~flags])


def first_row(flags: pd.Series) -> int:
    """Return the table's number for the first flagged row."""
    return int(flags.index[int(flags.argmax())])


def index_as_column(frame: pd.DataFrame) -> pd.DataFrame:
    """Turn an index that has a name, or that holds times, into a column."""
    if isinstance(frame.index, pd.DatetimeIndex) and frame.index.name is None:
        frame = frame.rename_axis("time")
    return with_named_index(frame)


def keys_of(columns: pd.Index, options: FileOptions) -> list[str]:
    """Spell the columns' names as a table has them."""
    keys = [column_key(column) for column in columns]
    if not options.keeps_case:
        return keys
    return [cased_key(column) if keys.count(key) > 1 else key for column, key in zip(columns, keys, strict=True)]


def tidy(frame: pd.DataFrame, name: str, options: FileOptions) -> pd.DataFrame:
    """Give the columns plain names, and drop blank rows, nameless columns and saved row numbers."""
    frame = index_as_column(frame)
    keys = keys_of(frame.columns, options)
    if keys and not keys[0] and "time" not in keys and _starts_with_a_date(frame):
        keys[0] = "time"  # pandas saves a nameless index of times like this
    keep = [bool(key) and not re.fullmatch(r"unnamed_\d+|index|level_0", key) for key in keys]
    nameless = [place + 1 for place, key in enumerate(keys) if place and not key and frame.iloc[:, place].notna().any()]
    if nameless:
        options.warnings.add(f"{name} has columns without a name, which are not read: number {listing(nameless)}.")
    frame = frame.set_axis(keys, axis="columns").loc[:, keep]
    repeated = frame.columns[frame.columns.duplicated()]
    require(repeated.empty, f"{name} has more than one column named {listing(repeated)}. Rename one.")
    blank = frame.isna().all(axis="columns")
    return frame[~blank] if blank.any() else frame


def _starts_with_a_date(frame: pd.DataFrame) -> bool:
    return len(frame) > 0 and DATE.fullmatch(str(frame.iloc[0, 0])) is not None

"""Raw columns, with categories and blanks, and the numbers that they become for a network."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd

from litpolicy.datamodules.readers.cells import read_numbers
from litpolicy.datamodules.transitions.log import LARGEST
from litpolicy.runtime.types import Array, Json

# pandas reads these as missing, so they are blank whether or not a row has been through it.
BLANKS = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None")
MIN_CATEGORY_ROWS = 5
MAX_CATEGORIES = 100


def as_text(cells: pd.Series) -> pd.Series:
    """Spell cells alike, whichever type their column was read as: 12.0 is `12`. An empty cell is empty text."""
    if pd.api.types.is_object_dtype(cells):  # whose cells may be lists, which cannot be hashed
        cells = cells.map(_spelt, na_action="ignore")
    codes, distinct = pd.factorize(cells)
    return pd.Series(np.array([*map(_spelt, distinct), ""], object)[codes], cells.index)


def _spelt(cell: object) -> str:
    if isinstance(cell, float | np.floating) and float(cell).is_integer():
        return str(int(cell))
    return str(cell).strip()


def as_categories(cells: pd.Series) -> pd.Series:
    """Spell cells as text, with every way to write a blank as empty text."""
    text = as_text(cells)
    return text.where(~text.isin(BLANKS), "")


@dataclass(frozen=True)
class NumberColumn:
    """A column of numbers. A blank becomes `fill`, and is flagged if the training rows had blanks."""

    name: str
    fill: float
    flags_blanks: bool

    @classmethod
    def of(cls, name: str, training_cells: pd.Series) -> "NumberColumn":
        """Fill blanks with the median."""
        values = read_numbers(training_cells)
        is_number = np.abs(values) < LARGEST
        return cls(name, float(np.median(values[is_number])), not is_number.all())

    @property
    def inputs(self) -> list[str]:
        """Name the numbers that it becomes."""
        return [self.name, f"{self.name} is blank"] if self.flags_blanks else [self.name]

    def encode(self, cells: pd.Series) -> Array:
        """Turn cells into (rows, inputs)."""
        values = read_numbers(cells)
        is_blank = ~(np.abs(values) < LARGEST)
        return np.column_stack([np.where(is_blank, self.fill, values), is_blank])[:, : len(self.inputs)]

    def unknown(self, cells: pd.Series) -> Array:
        """Flag the cells that hold something other than a number."""
        flags: Array = ~(np.abs(read_numbers(cells)) < LARGEST)
        flags[flags] = as_categories(cells[flags]) != ""
        return flags


@dataclass(frozen=True)
class CategoryColumn:
    """A column of categories, each of which is an input. Any other value is their mix, in their training shares."""

    name: str
    categories: list[str]
    shares: list[float]

    @classmethod
    def of(cls, name: str, training_cells: pd.Series) -> "CategoryColumn":
        """Keep the commonest categories. A blank is one like any other."""
        counts = as_categories(training_cells).value_counts().sort_index()
        counts = counts[counts >= min(MIN_CATEGORY_ROWS, counts.max())].nlargest(MAX_CATEGORIES).sort_index()
        return cls(name, counts.index.tolist(), (counts / counts.sum()).tolist())

    @property
    def inputs(self) -> list[str]:
        """Name the numbers that it becomes."""
        return [f"{self.name} is {category or 'blank'}" for category in self.categories]

    @property
    def vectors(self) -> Array:
        """The inputs for each category, and last those for any other value."""
        return np.vstack([np.eye(len(self.categories)), self.shares]).astype(np.float32)

    def encode(self, cells: pd.Series) -> Array:
        """Turn cells into (rows, inputs)."""
        encoded: Array = self.vectors[self._codes(cells)]
        return encoded

    def unknown(self, cells: pd.Series) -> Array:
        """Flag the cells that hold none of the categories."""
        return self._codes(cells) < 0

    def _codes(self, cells: pd.Series) -> Array:
        return pd.Index(self.categories).get_indexer(pd.Index(as_categories(cells)))


RawColumn = NumberColumn | CategoryColumn


def encode_rows(frame: pd.DataFrame, columns: Sequence[RawColumn]) -> Array:
    """Turn raw rows into observations (rows, size)."""
    return np.hstack([column.encode(frame[column.name]) for column in columns], dtype=np.float32)


def columns_as_json(columns: Sequence[RawColumn]) -> list[Json]:
    """Write columns as checkpoints and exports store them."""
    return [asdict(column) for column in columns]


def stored_columns(data_state: Mapping[str, list[Json]]) -> list[RawColumn]:
    """Read the columns from a DataModule's stored state. There are none where its observations are plain numbers."""
    stored = data_state.get("raw_columns", [])
    return [CategoryColumn(**column) if "categories" in column else NumberColumn(**column) for column in stored]

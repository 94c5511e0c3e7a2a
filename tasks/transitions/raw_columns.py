"""Raw columns, with categories and blanks, and the numbers that they become for a network."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd

from litpolicy.data.readers.cells import read_numbers
from litpolicy.runtime.types import Array, Json

from .log import LARGEST

# pandas reads these as missing, so they are blank whether or not a row has been through it.
BLANKS = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None")
MIN_CATEGORY_ROWS = 5
MAX_CATEGORIES = 100
FEW_VALUES = 20


def plain_spelling(word: str) -> str:
    """Spell a word without regard to case, Unicode form, spacing or a closing period. Signs still count."""
    if word.isascii() and word.isalnum():  # as ids are, of which there may be millions
        return word.lower()
    word = unicodedata.normalize("NFKC", word).casefold().strip("\0\u200b\ufeff ")
    word = re.sub(r"(?<=[^\W\d])\.$", "", word)
    return re.sub(r"(?<=[^\W\d])[\s_-]+(?=[^\W\d])|\s+", " ", word)


def usual_spellings(words: pd.Series, fixed: Sequence[str] | None = None) -> dict[str, str]:
    """Map each word to the commonest way to type it, or to its spelling among the `fixed` ones."""
    counts = {str(word): count for word, count in words.value_counts().items()}
    plain = {word: plain_spelling(word) for word in sorted(counts, key=lambda word: (counts[word], word))}
    usual = {plain_spelling(word): word for word in fixed} if fixed else {key: word for word, key in plain.items()}
    return {word: word if word in (fixed or ()) else usual.get(key, word) for word, key in plain.items()}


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


def as_usual_categories(cells: pd.Series) -> pd.Series:
    """Give each category its commonest spelling. Beside the blank `None`, `none` is a blank too."""
    text = as_text(cells)
    if pd.api.types.is_numeric_dtype(cells):
        return text
    usual = usual_spellings(text)
    blanks = {usual[word] for word in BLANKS if word in usual}
    return text.map({word: "" if spelling in blanks else spelling for word, spelling in usual.items()})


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
    """A column of categories, each of which is an input. Any other value is their mix, in their training shares.

    Attributes:
        exact: Whether words that differ only in case, spacing or Unicode form are different categories.
        spellings: The other ways in which the training rows wrote a category, each with that category.
    """

    name: str
    categories: list[str]
    shares: list[float]
    exact: bool
    spellings: dict[str, str]

    @classmethod
    def of(cls, name: str, training_cells: pd.Series, *, exact: bool) -> "CategoryColumn":
        """Keep the commonest categories. A blank is one like any other."""
        text = as_categories(training_cells) if exact else as_usual_categories(training_cells)
        counts = text.value_counts()
        counts = counts[counts >= min(MIN_CATEGORY_ROWS, counts.max())]
        counts = counts.loc[sorted(counts.index, key=None if exact else plain_spelling)]
        counts = counts[counts.index.isin(counts.nlargest(MAX_CATEGORIES).index)]
        categories = counts.index.tolist()
        is_kept = text.isin(categories) & (not exact)
        typed = zip(training_cells[is_kept].tolist(), text[is_kept].tolist(), strict=True)
        spellings = {cell: word for cell, word in typed if isinstance(cell, str) and cell not in (word, *BLANKS)}
        return cls(name, categories, (counts / counts.sum()).tolist(), exact, spellings)

    @property
    def codes(self) -> dict[str, int]:
        """The place in `categories` of every spelling that is known."""
        codes = {category: code for code, category in enumerate(self.categories)}
        blanks = dict.fromkeys(BLANKS, codes[""]) if "" in codes else {}
        return codes | blanks | {cell: codes[category] for cell, category in self.spellings.items()}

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

    def respelt(self, cells: pd.Series) -> Array:
        """Flag the cells that hold a category in another spelling than its own."""
        flags: Array = ~self.unknown(cells) & ~as_categories(cells).isin(self.categories).to_numpy()
        return flags

    def _codes(self, cells: pd.Series) -> Array:
        key = str if self.exact else plain_spelling
        known = {key(word): code for word, code in self.codes.items() if word == "" or word not in BLANKS}
        places, words = pd.factorize(as_categories(cells))
        codes: Array = np.array([known.get(key(word), -1) for word in words], np.int64)[places]
        return codes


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

"""Rows that a program already holds: a pandas `DataFrame`, or a `Dataset` or `DatasetDict` of `datasets`."""

import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import numpy as np
import pandas as pd
from PIL import Image

from litpolicy.errors import UsageError, listing, require
from litpolicy.lm.pictures.picture import Picture
from litpolicy.runtime.types import Json

from .records import Struct, rows_of

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict

InMemory: TypeAlias = "pd.DataFrame | Dataset | DatasetDict"
ROWS_AT_ONCE = 256


def is_in_memory(value: object) -> TypeGuard[InMemory]:
    """Whether a value is one of those tables. This does not import `datasets`, which is slow."""
    datasets = sys.modules.get("datasets")
    kinds = (datasets.Dataset, datasets.DatasetDict) if datasets else ()
    return isinstance(value, (pd.DataFrame, *kinds))


def label(table: InMemory) -> str:
    """Describe a table without any of its content."""
    count = sum(map(len, table.values())) if isinstance(table, dict) else len(table)
    return f"<{type(table).__name__} of {count:,} rows>"


def replace_tables(value: Any, stand_in: Callable[[InMemory], str]) -> Any:
    """Return a value with a stand-in for each table within it. One that holds no table is returned itself."""
    if is_in_memory(value):
        return stand_in(value)
    if isinstance(value, dict):
        entries = {key: replace_tables(item, stand_in) for key, item in value.items()}
        return value if all(entries[key] is value[key] for key in value) else entries
    if isinstance(value, list | tuple):
        items = [replace_tables(item, stand_in) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    return value


def content_hash(table: InMemory) -> str:
    """Hash all that a table holds."""
    if isinstance(table, dict):
        return repr({str(name): content_hash(part) for name, part in table.items()})
    hashed = hashlib.sha256()
    for row in table_rows(table):
        text = repr(row)
        hashed.update((repr(_with_pixels(row)) if "<PIL." in text else text).encode())
    return hashed.hexdigest()


def _with_pixels(value: object) -> object:
    """Replace each PIL image, which prints as its address in memory, by a hash of what it shows."""
    if isinstance(value, Image.Image):
        with suppress(UsageError):  # a broken one is reported with its place, when its turn comes
            return Picture.read(value).token
    if isinstance(value, dict):
        return {key: _with_pixels(item) for key, item in value.items()}
    return list(map(_with_pixels, value)) if isinstance(value, list) else value


def table_rows(table: "pd.DataFrame | Dataset") -> Iterator[Json]:
    """Yield a table's rows as plain values."""
    if isinstance(table, pd.DataFrame):
        return _frame_rows(table)
    require(table.format["type"] != "custom", "data.path: a Dataset's transform is not read. Apply it with `map`.")
    return chain.from_iterable(map(rows_of, table.with_format("arrow").iter(ROWS_AT_ONCE)))


def with_named_index(frame: pd.DataFrame) -> pd.DataFrame:
    """Turn each level of the index that has a name into a column, unless there is one of that name."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(named) if named else frame


def _frame_rows(frame: pd.DataFrame) -> Iterator[Json]:
    frame = with_named_index(frame)
    repeated = frame.columns[frame.columns.duplicated()]
    require(repeated.empty, f"data.path: a DataFrame has more than one column named {listing(repeated)}.")
    names = [str(name) for name in frame.columns]
    for cells in frame.itertuples(index=False, name=None):
        yield dict(zip(names, map(_plain, cells), strict=True))


def _plain(cell: Any, *, is_padded: bool = False) -> object:
    """Turn a cell into lists, objects and scalars. Objects within arrays come from Arrow, which pads them with null."""
    if isinstance(cell, np.ndarray) and cell.ndim:
        return [_plain(item, is_padded=True) for item in cell]
    if isinstance(cell, list | tuple):
        return [_plain(item, is_padded=is_padded) for item in cell]
    if isinstance(cell, dict):
        fields = {str(key): _plain(item, is_padded=is_padded) for key, item in cell.items()}
        return Struct(fields) if is_padded else fields
    if pd.isna(cell) is True:
        return None
    return cell.item() if isinstance(cell, np.generic | np.ndarray) else cell

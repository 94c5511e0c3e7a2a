"""Cells that hold a list of numbers: stored as one, as JSON, or as NumPy, PyTorch or Python prints it."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from litpolicy.data.readers.records import structured
from litpolicy.data.readers.tables import Table
from litpolicy.errors import UsageError, brief
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.observations import end_to_end, refuse_images

from .roles import GivenRoles, named_roles
from .settings import TableSettings

# In brackets alone, a number may be a negative one as accountants write it. So a tuple has Python's own commas.
_PRINTED = re.compile(r"\s*(\[|[\w.]+\(\[|\(.*,[\s)])", re.DOTALL)
_OPTION = re.compile(r",\s*\w+=(\([^()]*\)|[^,()]*)")  # dtype=float32
_CALL = re.compile(r"[A-Za-z_][\w.]*\(([^()]*)\)")  # array([1, 2]), np.float32(1.5)
_TOKEN = re.compile(r"[][()]|[^][()\s,]+")
_DECIMAL_COMMAS = re.compile(r"(?=.*\d,\d).*\d\s+-?\d", re.DOTALL)
_TRUTH_VALUES = {"True": "1", "False": "0"}


def list_in(cell: object) -> Any:
    """Return the list or the array that a cell holds, or else None."""
    value = structured(cell)
    if isinstance(value, list | np.ndarray):
        return value
    return _printed_list(value) if isinstance(value, str) and _PRINTED.match(value) else None


def _printed_list(text: str) -> list[object] | None:
    text = _OPTION.sub("", text)
    for _ in range(2):  # an array may be among the items of another
        text = _CALL.sub(r"\1", text)
    if _DECIMAL_COMMAS.match(text):
        return None
    open_lists: list[list[Any]] = [[]]
    try:
        for token in _TOKEN.findall(text):
            if token in ("[", "("):
                open_lists.append([])
            elif token in ("]", ")"):
                closed = open_lists.pop()
                open_lists[-1].append(closed)
            else:
                open_lists[-1].append(float(_TRUTH_VALUES.get(token, token)))
        ((found,),) = open_lists
    except (ValueError, IndexError):  # a word, or brackets that do not pair up
        return None
    return found if isinstance(found, list) else None


def first_list(cells: pd.Series) -> Any:
    """Return the list in a column's first cell that is not empty, or else None."""
    row = cells.first_valid_index()
    return None if row is None else list_in(cells[row])


def spread_lists(table: Table, given: GivenRoles, settings: TableSettings) -> Table:
    """Turn each column of lists into a column for each place: `obs` gives `obs_0`, `obs_1` and so on.

    A column that cannot have a role is left as it is, whatever its lists hold.
    """
    roles = named_roles(list(table.frame.columns), given)
    columns: dict[str, pd.Series | Array] = {}
    are_words = any(_are_words(table, name, settings) for name, role in roles.items() if role == "action")
    for name in table.frame.columns:
        cells = table.frame[name]
        first = first_list(cells)
        is_part_of_action = "action" in named_roles([name], given).values()  # as `action_grip` beside a list `action`
        is_needed = name in roles or is_part_of_action or "observation" not in roles.values()
        if name in roles:
            _refuse_shortened(table, name)
        is_word = are_words and roles.get(name) in ("action", "candidate")
        if first is None or is_word or not is_needed or (name not in roles and not _is_numbers(first)):
            columns[name] = cells
        else:
            values = _list_values(table, name, is_mask=roles.get(name) == "mask")
            columns |= {f"{name}_{index}": column for index, column in enumerate(values.T)}
    return replace(table, frame=pd.DataFrame(columns))


def _refuse_shortened(table: Table, name: str) -> None:
    cell = table.frame[name].iloc[0]
    if isinstance(cell, str) and _PRINTED.match(cell) and re.search(r"\s\.\.\.[\s,]", cell):
        raise UsageError(f"{table.where(0)}: '{name}' was printed with '...' in its middle. Save it with .tolist().")


def _are_words(table: Table, name: str, settings: TableSettings) -> bool:
    """Whether actions are printed choices, such as the move `(0, 1)`, and not amounts or the parts of an action."""
    cells = table.frame[name]
    if first_list(cells) is None:
        return False
    first = structured(cells.dropna().iloc[0])
    if not isinstance(first, str) or (settings.splits_printed_actions and not first.lstrip().startswith("(")):
        return False
    _refuse_shortened(table, name)
    return not (np.nan_to_num(_list_values(table, name)) % 1).any()


def _is_numbers(cell: object) -> bool:
    try:
        return _as_array(cell).size > 0
    except (TypeError, ValueError, OverflowError):
        return False


def _list_values(table: Table, name: str, *, is_mask: bool = False) -> Array:
    """Read a column of lists as (rows, size), with NaN in the rows that are empty. A mask may have uneven parts."""
    values = None
    cells = table.frame[name].dropna()
    for row, cell in zip(cells.index, cells, strict=True):
        found = list_in(cell)
        try:
            found = structured(cell) if found is None else found
            numbers = _as_array(end_to_end(found) if is_mask else found)
        except (TypeError, ValueError, OverflowError):
            raise UsageError(f"{table.where(row)}: '{name}' is '{brief(cell, 40)}', not a list of numbers.") from None
        if values is None:
            refuse_images(numbers.shape, None, table.name)
            values = np.full((len(table.frame), numbers.size), np.nan)
        if numbers.size != values.shape[1]:
            size = values.shape[1]
            raise UsageError(f"{table.where(row)}: '{name}' is not a list of {size} numbers, as the first is.")
        values[row] = numbers.ravel()
    assert values is not None
    return values


def _as_array(cell: object) -> Array:
    """Convert a cell to one array of floats. Parquet gives a list of lists as an array of arrays."""
    if isinstance(cell, np.ndarray) and cell.dtype == np.object_:
        return np.array([_as_array(part) for part in cell])
    return np.array(cell, float)

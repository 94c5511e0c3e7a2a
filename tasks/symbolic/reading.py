"""Read the points that symbolic regression is to explain."""

import numpy as np

from litpolicy.data.readers.cells import read_numbers
from litpolicy.data.readers.files import column_key
from litpolicy.data.readers.tables import Table, numbered_names
from litpolicy.data.splits import SPLITS, assign_splits, stated_splits
from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Array

from .grammar import MAX_VARIABLES
from .points import Points

MAX_POINTS = 1_000_000
TARGET_NAMES = ("y", "target")
TEXT_COLUMNS = {"messages", "prompt", "instruction", "query"}


def choose_columns(
    table: Table, inputs: list[str] | None, target: str | None, text_hint: str, warnings: Warnings
) -> list[str]:
    """Name the input columns, followed by the target.

    `text_hint` ends the message about a missing target, where the table seems to hold chats or prompts.
    """
    path = table.name
    columns = [name for name in table.frame.columns if name != "split"]
    require(len(table.frame) <= MAX_POINTS, f"{path} has more than the limit of {MAX_POINTS:,} rows.")
    target = column_key(target) if target else next((name for name in TARGET_NAMES if name in columns), None)
    if not target and columns == numbered_names(len(columns)):
        target = columns[-1]
        warnings.add(
            f"{path} has no header, so its last column is taken to be the target. To choose, set data.target to one "
            f"of {columns[0]} to {target}."
        )
    if not target:
        hint = f" {text_hint}" if TEXT_COLUMNS & set(columns) else ""
        raise UsageError(
            f"{path} has no column called y or target. Set data.target to one of: {listing(columns)}.{hint}"
        )
    if inputs:
        inputs = [column_key(name) for name in inputs]
    else:
        inputs = [name for name in columns if name != target and not np.isnan(read_numbers(table.frame[name])).all()]
    names = [*inputs, target]
    missing = [name for name in names if name not in columns]
    require(not missing, f"{path} has no column {listing(missing)}. It has: {listing(columns)}.")
    require(len(set(names)) == len(names), "data.inputs must name each column once, and not the target.")
    require(1 <= len(inputs) <= MAX_VARIABLES, f"Set data.inputs to between 1 and {MAX_VARIABLES} columns of {path}.")
    return names


def table_points(table: Table, names: list[str], fractions: dict[str, float], seed: int) -> dict[str, Points]:
    """Read the columns that `choose_columns` named, by split. Rows with the same inputs stay in one split."""
    path = table.name
    inputs = [_finite_numbers(table, name) for name in names[:-1]]
    target = _finite_numbers(table, names[-1])
    whole = Points({f"x_{number}": column for number, column in enumerate(inputs, 1)}, target)
    _, groups = np.unique(np.stack(inputs, 1), axis=0, return_inverse=True)
    splits = assign_splits(groups.ravel(), stated_splits(table, "split"), fractions, seed)
    points = {split: whole[splits == index] for index, split in enumerate(SPLITS) if index in splits}
    require(np.ptp(target) > 0, f"The target '{names[-1]}' of {path} is constant, so there is nothing to explain.")
    require("train" in points, f"No row of {path} is left to train on. Lower data.val_fraction and data.test_fraction.")
    for split, part in points.items():
        require(
            np.ptp(part.target) > 0,
            f"The target is constant in the {len(part.target)} {split} rows of {path}, so R² has no meaning there. Add "
            "rows, or change data.val_fraction and data.test_fraction.",
        )
    return points


def headers(table: Table, names: list[str]) -> list[str]:
    """Spell columns as the file does, where that is one word. `T` then stays `T`."""
    spellings = [table.headers.get(name, name) for name in names]
    return [word if word.isidentifier() else name for word, name in zip(spellings, names, strict=True)]


def input_columns(table: Table, names: dict[str, str]) -> dict[str, Array]:
    """Read the columns that a formula's variables stand for."""
    missing = [name for name in names.values() if column_key(name) not in table.frame.columns]
    require(not missing, f"The formula needs {listing(missing)}, but {table.name} has: {listing(table.frame.columns)}.")
    return {variable: _finite_numbers(table, column_key(name), "") for variable, name in names.items()}


def _finite_numbers(table: Table, name: str, way_out: str = ", or choose columns with data.inputs") -> Array:
    values = read_numbers(table.frame[name])
    bad = ~(np.abs(values) < 1e150)
    if not bad.any():
        return values
    row = int(bad.argmax())
    cells = table.frame[name]
    if cells.isna().iloc[row]:
        fault = "is missing"
    elif np.isnan(values[row]):
        fault = f"is '{brief(cells.iloc[row], 40)}', not a number"
    else:
        fault = f"is '{brief(cells.iloc[row], 40)}', over the limit of 1e150"
    raise UsageError(f"{table.where(row)}: '{name}' {fault}. Correct it{way_out}.")

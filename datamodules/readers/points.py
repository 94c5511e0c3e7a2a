"""The points to explain: the user's table, or a Nguyen problem's."""

import numpy as np

from litpolicy.datamodules.base import SPLITS
from litpolicy.datamodules.text.base import OTHER_TEXT
from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.lm.packing import Array
from litpolicy.runtime.seeds import derive_seed
from litpolicy.tasks.symbolic.fitting import Points
from litpolicy.tasks.symbolic.problems import HELD_OUT_POINTS, NGUYEN, TRAINING_POINTS

from .cells import numbers
from .files import column_key
from .splits import assign_splits, stated_splits
from .tables import Table, read_table

MAX_INPUTS = 32
MAX_POINTS = 1_000_000
TARGET_NAMES = ("y", "target")


def nguyen_points(problem: int, fractions: dict[str, float], seed: int) -> tuple[dict[str, Points], list[str]]:
    """The points of each split, and the names of the inputs and the target. Held-out points are drawn afresh."""
    counts = {"train": TRAINING_POINTS} | {split: HELD_OUT_POINTS for split, share in fractions.items() if share}
    points = {split: NGUYEN[problem].points(count, derive_seed(seed, split)) for split, count in counts.items()}
    return points, [*points["train"].inputs, "y"]


def table_points(
    path: str, inputs: list[str] | None, target: str | None, fractions: dict[str, float], seed: int
) -> tuple[dict[str, Points], list[str]]:
    """As `nguyen_points`. Rows with the same inputs stay in one split."""
    table = read_table(path)
    columns = [name for name in table.frame.columns if name != "split"]
    require(len(table.frame) <= MAX_POINTS, f"{path} has more than the limit of {MAX_POINTS:,} rows.")
    goal = column_key(target) if target else next((name for name in TARGET_NAMES if name in columns), None)
    other = f" {OTHER_TEXT}" if {"messages", "prompt", "instruction", "query"} & set(columns) else ""
    require(goal, f"{path} has no column called y or target. Set data.target to one of: {listing(columns)}.{other}")
    names = [*(map(column_key, inputs) if inputs else (name for name in columns if name != goal)), str(goal)]
    missing = [name for name in names if name not in columns]
    require(not missing, f"{path} has no column {listing(missing)}. It has: {listing(columns)}.")
    require(len(set(names)) == len(names), "data.inputs must name each column once, and not the target.")
    require(2 <= len(names) <= MAX_INPUTS + 1, f"Set data.inputs to between 1 and {MAX_INPUTS} columns of {path}.")
    *values, wanted = (_finite(table, name) for name in names)
    whole = Points({f"x_{number}": column for number, column in enumerate(values, 1)}, wanted)
    groups = np.unique(np.stack(values, 1), axis=0, return_inverse=True)[1].ravel()
    splits = assign_splits(groups, stated_splits(table, "split"), fractions, seed)
    points = {split: whole[splits == index] for index, split in enumerate(SPLITS) if index in splits}
    require(np.ptp(wanted) > 0, f"The target '{goal}' of {path} is constant, so there is nothing to explain.")
    require("train" in points, f"No row of {path} is left to train on. Lower data.val_fraction and data.test_fraction.")
    for split, part in points.items():
        require(
            np.ptp(part.target) > 0,
            f"The target is constant in the {len(part.target)} {split} rows of {path}, so R² has no meaning there. Add "
            "rows, or change data.val_fraction and data.test_fraction.",
        )
    return points, names


def _finite(table: Table, name: str) -> Array:
    values = numbers(table.frame[name])
    if len(bad := np.flatnonzero(~(np.abs(values) < 1e150))):
        cell = table.frame[name].iloc[bad[:1]]
        wrong = "not a number" if np.isnan(values[bad[0]]) else "over the limit of 1e150"
        what = "is missing" if cell.isna().all() else f"is '{brief(cell.iloc[0], 40)}', {wrong}"
        raise UsageError(f"{table.where(bad[0])}: '{name}' {what}. Correct it, or choose columns with data.inputs.")
    return values

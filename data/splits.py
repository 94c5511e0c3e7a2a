"""Hold out whole groups of rows, so that nothing scored was also trained on."""

import numpy as np

from litpolicy.errors import UsageError, brief
from litpolicy.runtime.types import Array

from .readers.sources import SPLIT_NAMES
from .readers.tables import Table

SPLITS = ("train", "val", "test")
TRAIN = SPLITS.index("train")
UNSTATED = -1


def split_index(label: object, place: str) -> int:
    """Return the index into `SPLITS` that a cell of a `split` column stands for, or `UNSTATED` for an empty one."""
    word = "" if label is None else str(label).strip().lower()
    if not word:
        return UNSTATED
    if word not in SPLIT_NAMES:
        raise UsageError(f"{place}: unknown split '{brief(label, 40)}'. Use train, val or test.")
    return SPLITS.index(SPLIT_NAMES[word])


def stated_splits(table: Table, column: str | None) -> Array:
    """Return each row's `split_index`."""
    if column not in table.frame:
        return np.full(len(table.frame), UNSTATED)
    codes, labels = table.frame[column].factorize()
    indices = [split_index(label, table.where(np.argmax(codes == code))) for code, label in enumerate(labels)]
    stated: Array = np.array([*indices, UNSTATED])[codes]  # an empty cell's code is -1
    return stated


def assign_splits(groups: Array, stated: Array, fractions: dict[str, float], seed: int) -> Array:
    """Choose each row's split, as an index into `SPLITS`.

    Stated splits stand. A held-out split that no row states is cut from the rest, in whole groups, as near to its share
    as they allow. It gets at least one group, unless that would leave none to train on.
    """
    splits = np.where(stated == UNSTATED, TRAIN, stated)
    free_rows = np.flatnonzero(splits == TRAIN)
    _, group_of_row, sizes = np.unique(groups[free_rows], return_inverse=True, return_counts=True)
    split_of_group = np.full(len(sizes), TRAIN, np.int64)
    candidates = np.random.default_rng(seed).permutation(len(sizes))
    if sum(fractions.values()) < 1:
        candidates = candidates[:-1]  # one group is kept for training
    for name in ("test", "val"):
        index = SPLITS.index(name)
        if not fractions[name] or (stated == index).any() or not len(candidates):
            continue
        wanted_rows = fractions[name] * len(free_rows)
        count = 1 + int(np.abs(np.cumsum(sizes[candidates]) - wanted_rows).argmin())
        split_of_group[candidates[:count]] = index
        candidates = candidates[count:]
    splits[free_rows] = split_of_group[group_of_row]
    return splits

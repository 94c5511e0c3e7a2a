"""Hold out whole groups of rows, so that nothing scored was also trained on."""

import numpy as np

from litpolicy.datamodules.base import SPLITS
from litpolicy.errors import UsageError, brief
from litpolicy.lm.packing import Array

from .sources import SPLIT_NAMES
from .tables import Table

UNSTATED = -1


def split_index(label: object, place: str) -> int:
    """The index into `SPLITS` that a cell of a `split` column stands for."""
    word = "" if label is None else str(label).strip().lower()
    if word and word not in SPLIT_NAMES:
        raise UsageError(f"{place}: unknown split '{brief(label, 40)}'. Use train, val or test.")
    return SPLITS.index(SPLIT_NAMES[word]) if word else UNSTATED


def stated_splits(table: Table, column: str | None) -> Array:
    """Each row's `split_index`."""
    if column not in table.frame:
        return np.full(len(table.frame), UNSTATED)
    codes, labels = table.frame[column].factorize()
    found = [split_index(label, table.where(int(np.argmax(codes == code)))) for code, label in enumerate(labels)]
    stated: Array = np.array([*found, UNSTATED])[codes]
    return stated


def assign_splits(groups: Array, stated: Array, fractions: dict[str, float], seed: int) -> Array:
    """Each row's split, as an index into `SPLITS`.

    Stated splits stand. A held-out split that no row states is cut from the rest, in whole groups, as near to its share
    as they allow. It gets at least one group, unless that would leave none to train on.
    """
    splits = np.where(stated == UNSTATED, 0, stated)
    free = np.flatnonzero(splits == 0)
    names, group, sizes = np.unique(groups[free], return_inverse=True, return_counts=True)
    order = np.random.default_rng(seed).permutation(len(names))
    taken = 0
    verdict = np.zeros(len(names), np.int64)
    keep_for_training = int(sum(fractions.values()) < 1)
    for name in ("test", "val"):
        if fractions[name] and not (stated == SPLITS.index(name)).any():
            candidates = order[taken : len(order) - keep_for_training]
            if len(candidates):
                count = 1 + int(np.abs(np.cumsum(sizes[candidates]) - fractions[name] * len(free)).argmin())
                verdict[candidates[:count]] = SPLITS.index(name)
                taken += count
    splits[free] = verdict[group]
    return splits

"""Draw each row's split from its content, so that no seed, algorithm or other row moves it."""

from typing import NamedTuple

import numpy as np

from litpolicy.data.splits import SPLITS, TRAIN, UNSTATED
from litpolicy.data.text.prompts import scrambled
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Array

HELD_OUT = ("test", "val")


class Candidates(NamedTuple):
    """What is known of each row that is to get a split."""

    groups: Array  # the key of its prompt or its episode. Rows of one group stay together.
    sources: Array
    stated: Array  # the split that the data gives it
    earlier: Array  # the split that its prompt already has, from an earlier stage or within a longer conversation


def draw_order(groups: Array, seed: int) -> Array:
    """Shuffle rows by their content, so that the first few are much the same sample after rows are added."""
    by_group = np.argsort(groups, kind="stable")
    repeats = np.empty(len(groups), np.int64)  # how many rows of its group come before a row
    repeats[by_group] = np.arange(len(groups)) - np.searchsorted(groups[by_group], groups[by_group])
    return np.argsort(scrambled(scrambled(groups, derive_seed(seed, "rows")), repeats), kind="stable")


def draw_splits(rows: Candidates, fractions: dict[str, float], seed: int) -> Array:
    """Choose each row's split, as an index into `SPLITS`.

    Each group has a place between 0 and 1. The test split is at one end and the validation split at the other, so
    that neither fraction moves the other's rows. Stated splits stand, and an earlier stage's training rows stay that.
    """
    places = scrambled(rows.groups, derive_seed(seed, "splits")).astype(np.uint64) / 2.0**64
    distances = {"test": places, "val": 1 - places}
    splits: Array = np.where(rows.stated == UNSTATED, TRAIN, rows.stated)
    is_free = splits == TRAIN
    is_open = is_free & ~np.isin(rows.groups, rows.groups[rows.earlier == TRAIN])
    is_cut = {}  # for each split, the rows of the sources that do not state it
    for name in HELD_OUT:
        index = SPLITS.index(name)
        has_its_own = np.isin(rows.sources, rows.sources[rows.stated == index])
        is_cut[name] = is_free & ~has_its_own & (fractions[name] > 0)
        # Another source's copy of a held-out prompt must not be trained on.
        is_copy = is_open & ~has_its_own & np.isin(rows.groups, rows.groups[rows.stated == index])
        splits[is_copy] = index
        is_open &= ~is_copy

    def hold_out(name: str, groups: Array) -> None:
        splits[is_open & (splits == TRAIN) & np.isin(rows.groups, groups)] = SPLITS.index(name)

    def nearest_first(name: str, is_wanted: Array) -> Array:
        wanted = np.flatnonzero(is_wanted & is_open & (splits == TRAIN))
        groups: Array = rows.groups[wanted[np.argsort(distances[name][wanted], kind="stable")]]
        return groups

    for name in HELD_OUT:
        index = SPLITS.index(name)
        is_drawn = (distances[name] <= fractions[name]) & np.isin(rows.earlier, (UNSTATED, index))
        hold_out(name, rows.groups[is_cut[name] & is_drawn])
        # An earlier stage may have split in another way, and then only its held-out prompts can fill the split.
        lacking = round(fractions[name] * is_cut[name].sum()) - (is_cut[name] & (splits == index)).sum()
        hold_out(name, nearest_first(name, is_cut[name] & (rows.earlier == index))[: max(0, lacking)])

    # By chance, a small source may lack a split. It then gives it the nearest group, and keeps one to train on.
    needs_training = sum(fractions.values()) < 1
    for source in np.unique(rows.sources):
        is_mine = rows.sources == source
        was_free = np.flatnonzero(is_mine & is_free)
        if needs_training and len(was_free) and TRAIN not in splits[was_free]:
            middle = was_free[np.abs(places[was_free] - 0.5).argmin()]
            splits[is_free & (rows.groups == rows.groups[middle])] = TRAIN
        for name in HELD_OUT:
            index = SPLITS.index(name)
            can_spare = len(np.unique(rows.groups[is_mine & (splits == TRAIN)])) > needs_training
            if can_spare and index not in splits[is_mine]:
                is_wanted = is_mine & is_cut[name]
                known = nearest_first(name, is_wanted & (rows.earlier == index))
                hold_out(name, (known if len(known) else nearest_first(name, is_wanted))[:1])
    return splits

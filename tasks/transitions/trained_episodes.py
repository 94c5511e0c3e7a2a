"""Recognise the episodes that a policy was trained on in a later log, which may be shuffled, cut or extended.

An episode is known by its content. Equal episodes are common where observations are coarse, so a match alone proves
nothing: the log as a whole must share more with the recorded one than a fresh log would.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch

from litpolicy.data.offline_splits import Holdout
from litpolicy.data.splits import TRAIN, assign_splits
from litpolicy.data.trained_rows import RowRecord
from litpolicy.errors import require
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Array

from .history import StepHistory
from .prepared import PreparedLog

DISTINCT_SHARE = 0.9  # of a log's steps, above which one step tells its episode


def record_episodes(prepared: PreparedLog) -> RowRecord:
    """Record the digest and the place of each training episode, and its ends, by which a part of it is known."""
    log = prepared.log
    steps, episodes = _digests(prepared)
    places = np.flatnonzero(prepared.split[log.first] == TRAIN)
    is_distinct = ~pd.Series(steps).duplicated(keep=False).to_numpy()
    is_end = (log.first ^ log.last) & (prepared.split == TRAIN)
    ends = steps[is_end & is_distinct & (is_distinct.mean() >= DISTINCT_SHARE)]
    record = {"episodes": episodes[places], "places": places, "ends": ends}
    return {name: torch.from_numpy(values) for name, values in record.items()}


def without_trained_rows(prepared: PreparedLog, holdout: Holdout, seed: int, warnings: Warnings) -> PreparedLog:
    """Return a log whose held-out splits have no episode that was trained on."""
    log = prepared.log
    fractions = holdout.fractions

    def split_again(is_trained: Array) -> Array:
        is_new = ~np.isin(log.group, log.group[is_trained])
        split = np.full(len(is_new), TRAIN)
        if is_new.any():
            scale = 1 / max(is_new.mean(), sum(fractions.values()))
            shares = {name: share * scale for name, share in fractions.items()}
            split[is_new] = assign_splits(log.group[is_new], log.split[is_new], shares, seed)
        require(
            prepared.environment or set(prepared.split) - {TRAIN} <= set(split),
            f"The weights were already trained on {is_trained.sum():,} of the log's {len(split):,} steps, so too few "
            "are left to score. Add new episodes, or unset model.init_from.",
        )
        return split

    recognise = partial(_recognise, prepared)
    scores_all = 1 in fractions.values()
    split = holdout.trained_rows.kept_out_of(prepared.split, recognise, split_again, warnings, scores_all=scores_all)
    return replace(prepared, split=split)


def _digests(prepared: PreparedLog) -> tuple[Array, Array]:
    """Digest each step and each episode."""
    log = prepared.log
    observed = log.observation[:, : StepHistory(prepared.spaces).size]  # earlier steps are lost where an episode is cut
    numbers = np.column_stack([observed, prepared.action, log.reward]).astype(np.float32)
    steps = pd.util.hash_pandas_object(pd.DataFrame(numbers), index=False).to_numpy().astype(np.int64)
    return steps, np.add.reduceat(steps, np.flatnonzero(log.first))


def _recognise(prepared: PreparedLog, record: RowRecord) -> Array:
    """Flag the rows of a log's recorded episodes."""
    steps, episodes = _digests(prepared)
    recorded, places, ends = (record[name].numpy() for name in ("episodes", "places", "ends"))
    copies = pd.Series(recorded).value_counts()
    is_trained = np.zeros(len(episodes), bool)
    is_present = places < len(episodes)
    has_moved = np.ones(len(episodes), bool)
    has_moved[places[is_present]] = episodes[places[is_present]] != recorded[is_present]
    is_same_file = is_present.any() and has_moved[places[is_present]].mean() < 0.01
    if is_same_file or _overlaps(episodes, copies):
        # Of equal episodes, only as many count as were trained on. Those that stand where they stood come first.
        ordered = pd.Series(episodes).iloc[np.argsort(has_moved, kind="stable")]
        is_trained[ordered.index] = ordered.groupby(ordered).cumcount() < ordered.map(copies)
    episode = prepared.log.episode
    is_trained[episode[np.isin(steps, ends)]] = True
    flags: Array = is_trained[episode]
    return flags


def _overlaps(episodes: Array, copies: pd.Series) -> bool:
    """Whether more of a log's episodes equal a recorded one than would by chance in another log of that kind."""
    by_chance = 1 - (copies == 1).sum() / copies.sum()  # Good and Turing's estimate
    error = math.sqrt(by_chance * (1 - by_chance) * (1 / len(episodes) + 2 / copies.sum()))
    return bool(np.isin(episodes, copies.index).mean() > by_chance + 3 * error)

"""Tell time limits from terminal states, in a log whose only end flag is `done`."""

from dataclasses import replace
from typing import Literal

import numpy as np

from litpolicy.data.account import LARGE_LOSS
from litpolicy.errors import require
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.log import Log

DoneMeans = Literal["auto", "terminal", "timeout"]
MIN_PILE = 5  # episodes of the greatest length, where others are shorter
PILE_FACTOR = 3  # by which they outnumber those of each length just below


def with_time_limits(log: Log, done_means: DoneMeans, name: str, warnings: Warnings) -> Log:
    """Turn the ends that a time limit made into timeouts, and ask where the task itself may have ended there."""
    if not log.metadata.has_only_done or done_means == "terminal":
        return log
    if done_means == "timeout":
        return replace(log, terminal=np.zeros_like(log.terminal))
    lengths = np.bincount(log.episode)
    is_done = log.terminal[log.last]
    limit = int(lengths.max())
    if not _pile_up_at(limit, lengths[is_done]):
        return log
    ends = np.flatnonzero(log.last)[is_done & (lengths == limit)]
    found = f"{name} has only `done` flags, and {len(ends):,} of its {len(lengths):,} episodes end at step {limit:,}"
    doubt = _sign_of_a_real_end(log, ends, limit)
    require(
        doubt is None,
        f"{found}, as at a time limit, but {doubt}.\nSet data.done_means to terminal if nothing follows there, or to "
        "timeout if the episodes were only cut off.",
    )
    warnings.add(f"{found}. Those ends are read as timeouts. If nothing follows them, set data.done_means to terminal.")
    terminal = log.terminal.copy()
    terminal[ends] = False
    return replace(log, terminal=terminal)


def _pile_up_at(limit: int, lengths: Array) -> bool:
    """Whether all episodes have the greatest length, or so many that it cannot be where they end by themselves."""
    counts = np.bincount(lengths, minlength=limit + 1)
    if limit == 1 or counts[limit] < 2:
        return False
    just_below = counts[max(0, limit - 3) : limit].max()
    return bool(counts[limit] == len(lengths) or counts[limit] >= max(MIN_PILE, PILE_FACTOR * (just_below + 1)))


def _sign_of_a_real_end(log: Log, ends: Array, limit: int) -> str | None:
    """Say what suggests that the episodes which end in these rows have a fixed number of stages."""
    if limit * LARGE_LOSS < 1:
        return "they are short"
    steps = ends[:, None] - np.arange(int(1 / LARGE_LOSS))  # (episodes, steps), backwards from the last
    squares = (log.reward[steps] - log.reward[steps[:, 1:]].mean()) ** 2
    if squares[:, 0].mean() > 4 * squares[:, 1:].mean() + 1e-12 * np.abs(log.reward).max() ** 2:
        return "their last rewards stand out"
    states = log.observation[steps]
    counts_steps = (states == states[0]).all((0, 1)) & (np.diff(states[0], axis=0) != 0).all(0)
    return "an observation counts their steps" if counts_steps.any() else None

"""A checked market table in time order, and what can be known at each of its rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from litpolicy.runtime.types import Array

ASSUMED_ASK = 0.51
YEAR = 365 * 24 * 3600 * 10**9  # nanoseconds; these markets never close


@dataclass(frozen=True)
class Market:
    """One row for each decision. Every array has one entry for each row."""

    time: Array  # nanoseconds since 1970, ascending
    market: Array  # 0, 1, ... in the order in which the markets resolve
    end: Array  # the time from which the row's market counts as resolved
    outcome: Array  # +1 Up, -1 Down, 0 not known yet
    up_ask: Array
    down_ask: Array
    columns: dict[str, Array]
    max_gap: float  # a pause of more than this many steps cuts the history

    def __len__(self) -> int:
        return len(self.time)

    @cached_property
    def last_row(self) -> Array:
        """For each market, its last row."""
        last = np.zeros(self.market.max() + 1, np.int64)
        np.maximum.at(last, self.market, np.arange(len(self)))
        return last

    @cached_property
    def paid_at(self) -> Array:
        """For each row, the first row that may see how its market ended."""
        return np.searchsorted(self.time, self.end)

    @cached_property
    def resolved(self) -> Array:
        """For each row, how many markets have resolved before it."""
        return np.searchsorted(self.end[self.last_row], self.time, side="right")

    @cached_property
    def step(self) -> float:
        """The usual time from one market to the next, in nanoseconds."""
        spacing = np.diff(np.unique(self.end[self.last_row]))
        return float(np.median(spacing)) if len(spacing) else float(YEAR)

    @cached_property
    def stretch_start(self) -> Array:
        """For each row, the first row after the latest long gap."""
        after_gap = np.diff(self.time, prepend=self.time[0]) > self.max_gap * self.step
        return np.maximum.accumulate(np.where(after_gap, np.arange(len(self)), 0))

    def ready(self, history_length: int) -> Array:
        """Flag the rows that have a full history, which spans no long gap."""
        # Every market that opened before the gap is out of bounds, even one that resolves after it.
        opened_before_row = np.concatenate([[0], np.maximum.accumulate(self.market) + 1])
        opened_before_gap = opened_before_row[self.stretch_start]
        ready: Array = self.resolved - opened_before_gap >= history_length
        return ready

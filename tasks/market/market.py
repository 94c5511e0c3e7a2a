"""A checked market table in time order, and what can be known at each of its rows."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from litpolicy.runtime.types import Array

from .calendar import YEAR, Closure, Pauses, are_closures, find_closures, periods_per_year

ASSUMED_ASK = 0.51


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
    max_gap: float  # a pause of more than this many steps cuts the history, unless the market was closed
    known_closures: tuple[Closure, ...] = ()  # from another table of this market, since a few rows cannot show them
    closures_cut_history: bool = False  # as they did for the policies of the first release
    is_flat: Array | None = None  # where the rows are bars: those that closed at their open, and count as Up

    def __len__(self) -> int:
        return len(self.time)

    @cached_property
    def last_row(self) -> Array:
        """For each market, its last row."""
        last = np.zeros(self.market.max() + 1, np.int64)
        np.maximum.at(last, self.market, np.arange(len(self)))
        return last

    @cached_property
    def first_row(self) -> Array:
        """For each market, its first row."""
        first: Array = np.unique(self.market, return_index=True)[1]
        return first

    @property
    def lean(self) -> Array:
        """For each row, the outcome that its asks expect, from -1 to 1."""
        lean: Array = (self.up_ask - self.down_ask) / (self.up_ask + self.down_ask)
        return lean

    @property
    def surprise(self) -> Array:
        """For each row, how far the outcome lies from what its asks expect."""
        surprise: Array = self.outcome - self.lean
        return surprise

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
    def closures(self) -> tuple[Closure, ...]:
        """The market's regular closures. It has none if it trades around the clock."""
        found = find_closures(self.time, self.step, self.max_gap * self.step)
        return tuple(dict.fromkeys([*self.known_closures, *found]))

    @cached_property
    def after_pause(self) -> Array:
        """Flag the rows that follow a pause of more than `max_gap` steps."""
        flags: Array = np.diff(self.time, prepend=self.time[0]) > self.max_gap * self.step
        return flags

    @cached_property
    def after_gap(self) -> Array:
        """Flag the rows that follow such a pause while the market was open."""
        rows = np.flatnonzero(self.after_pause)
        pauses = Pauses(self.time[rows], self.time[rows] - self.time[rows - 1])
        flags = np.zeros(len(self), bool)
        flags[rows] = ~are_closures(pauses, self.closures, self.step, self.max_gap * self.step)
        return flags

    @cached_property
    def stretch_start(self) -> Array:
        """For each row, the first row after the latest gap."""
        is_start = self.after_pause if self.closures_cut_history else self.after_gap
        return np.maximum.accumulate(np.where(is_start, np.arange(len(self)), 0))

    @cached_property
    def periods_per_year(self) -> float:
        """How many times in an elapsed year a market resolves."""
        ends, first = np.unique(self.end[self.last_row], return_index=True)
        gaps_before = np.cumsum(self.after_gap)[self.last_row[first]]
        # Overlapping markets resolve out of the order of their rows, so only a new maximum marks a gap.
        after_gap = np.diff(np.maximum.accumulate(gaps_before), prepend=0) > 0
        return periods_per_year(ends, after_gap, closes=bool(self.closures))

    def with_next_market(self) -> "Market":
        """Add a row for the market that opens one step after the last row. It has the assumed ask, and no values."""
        time = self.time[-1] + round(self.step)
        return replace(
            self,
            time=np.append(self.time, time),
            market=np.append(self.market, len(self.last_row)),
            end=np.append(self.end, max(time, self.end.max()) + 1),
            outcome=np.append(self.outcome, np.int8(0)),
            up_ask=np.append(self.up_ask, ASSUMED_ASK),
            down_ask=np.append(self.down_ask, ASSUMED_ASK),
            columns={name: np.append(values, np.nan) for name, values in self.columns.items()},
            is_flat=None,
        )

    def ready(self, history_length: int) -> Array:
        """Flag the rows that have a full history, which spans no gap."""
        # Every market that opened before the gap is out of bounds, even one that resolves after it.
        opened_before_row = np.concatenate([[0], np.maximum.accumulate(self.market) + 1])
        opened_before_gap = opened_before_row[self.stretch_start]
        ready: Array = self.resolved - opened_before_gap >= history_length
        return ready

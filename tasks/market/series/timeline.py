"""Decisions in time order, and what can be known at each of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Array

from .calendar import YEAR, Closure, Pauses, are_closures, find_closures, periods_per_year


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """One row for each decision. Every array has one entry for each row.

    A row belongs to an event, such as a bar or a prediction market, whose outcome is hidden until the event ends.

    Attributes:
        max_gap: A pause of more than this many steps cuts the history, unless the market was closed.
        trained_closures: Where a trained policy reads these rows, the closures of its training table. A few rows
            could not show them.
    """

    time: Array  # nanoseconds since 1970, ascending
    event: Array  # 0, 1, ... in the order in which the events resolve
    end: Array  # the time from which the row's event counts as resolved
    outcome: Array  # +1 Up, -1 Down, 0 not known yet
    columns: dict[str, Array]
    max_gap: float
    trained_closures: tuple[Closure, ...] | None = None

    def __len__(self) -> int:
        return len(self.time)

    @cached_property
    def last_row(self) -> Array:
        """For each event, its last row."""
        last = np.zeros(self.event.max() + 1, np.int64)
        np.maximum.at(last, self.event, np.arange(len(self)))
        return last

    @cached_property
    def first_row(self) -> Array:
        """For each event, its first row."""
        first: Array = np.unique(self.event, return_index=True)[1]
        return first

    @cached_property
    def tick(self) -> Array:
        """Each row's place in time. Rows that share one, as a panel's do, are not independent."""
        return np.arange(len(self))

    @property
    def lean(self) -> Array:
        """For each row, the outcome that its quotes expect, from -1 to 1. Without quotes, that is 0."""
        return np.zeros(len(self))

    @property
    def surprise(self) -> Array:
        """For each row, how far the outcome lies from what its quotes expect."""
        surprise: Array = self.outcome - self.lean
        return surprise

    @cached_property
    def paid_at(self) -> Array:
        """For each row, the first row that may see how its event ended."""
        return np.searchsorted(self.time, self.end)

    @cached_property
    def resolved(self) -> Array:
        """For each row, how many events have resolved before it."""
        return np.searchsorted(self.end[self.last_row], self.time, side="right")

    @cached_property
    def step(self) -> float:
        """The usual time from one event to the next, in nanoseconds."""
        spacing = np.diff(np.unique(self.end[self.last_row]))
        return float(np.median(spacing)) if len(spacing) else float(YEAR)

    @cached_property
    def closures(self) -> tuple[Closure, ...]:
        """The market's regular closures. It has none if it trades around the clock."""
        found = find_closures(self.time, self.step, self.max_gap * self.step)
        return tuple(dict.fromkeys([*(self.trained_closures or ()), *found]))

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
        """For each row, the first row that its history may reach back to: that after the latest gap.

        A policy whose training table had no closures has never seen a history that spans one, so it is shown none.
        """
        is_start = self.after_pause if self.trained_closures == () else self.after_gap
        return np.maximum.accumulate(np.where(is_start, np.arange(len(self)), 0))

    @cached_property
    def periods_per_year(self) -> float:
        """How many times in an elapsed year an event resolves."""
        ends, first = np.unique(self.end[self.last_row], return_index=True)
        gaps_before = np.cumsum(self.after_gap)[self.last_row[first]]
        # Overlapping events resolve out of the order of their rows, so only a new maximum marks a gap.
        after_gap = np.diff(np.maximum.accumulate(gaps_before), prepend=0) > 0
        return periods_per_year(ends, after_gap, closes=bool(self.closures))

    def ready(self, history_length: int) -> Array:
        """Flag the rows that have a full history, which spans no gap."""
        # Every event that opened before the gap is out of bounds, even one that resolves after it.
        opened_before_row = np.concatenate([[0], np.maximum.accumulate(self.event) + 1])
        opened_before_gap = opened_before_row[self.stretch_start]
        ready: Array = self.resolved - opened_before_gap >= history_length
        return ready


def warn_of_new_closures(timelines: Iterable[Timeline], warnings: Warnings) -> None:
    """Say so where a policy that was trained without closures meets some."""
    if any(one.trained_closures == () and (one.after_pause != one.after_gap).any() for one in timelines):
        warnings.add(
            "This market closes regularly, but the policy was trained without closures, so each one cuts its "
            "history as a gap does. Train anew to act on the rows after nights, weekends and holidays."
        )

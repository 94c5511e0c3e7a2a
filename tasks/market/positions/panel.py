"""The bars of one asset or of several, and what is known at the close of each."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import pandas as pd

from litpolicy.runtime.types import Array
from litpolicy.tasks.market.series.calendar import Closure
from litpolicy.tasks.market.series.timeline import Timeline

VOLATILITY_HALF_LIFE = 64  # in bars
VOLATILITY_BARS = 20  # the moves that a first estimate needs
MILLISECOND = 10**6


@dataclass(frozen=True, kw_only=True)
class Panel:
    """Each asset's bars in time order, one asset after another. Every array has one entry for each bar.

    Attributes:
        names: The assets'. A table without a column for them has one, whose name is empty.
        max_gap: A pause of more than this many of an asset's bars cuts its history, unless the market was closed.
        trained_closures: Where a trained policy reads these bars, the closures of its training table.
    """

    names: list[str]
    asset: Array  # an index into `names`, ascending
    time: Array  # nanoseconds since 1970
    price: Array  # at the close
    columns: dict[str, Array]
    max_gap: float
    trained_closures: tuple[Closure, ...] | None = None

    def __len__(self) -> int:
        return len(self.time)

    # The assets and their calendars

    @cached_property
    def is_first(self) -> Array:
        """Flag each asset's first bar."""
        flags: Array = np.diff(self.asset, prepend=-1) > 0
        return flags

    @cached_property
    def spans(self) -> list[slice]:
        """Each asset's bars."""
        return spans_from(self.is_first)

    @cached_property
    def timelines(self) -> list[Timeline]:
        """Each asset's calendar. An asset with too few bars to show the closures is given those of the others."""
        own = [_timeline(self.time[span], self.direction[span], self.max_gap) for span in self.spans]
        closures = self.trained_closures
        if closures is None:
            closures = tuple(dict.fromkeys(closure for timeline in own for closure in timeline.closures))
        return [replace(timeline, trained_closures=closures) for timeline in own]

    @property
    def closures(self) -> tuple[Closure, ...]:
        """The regular closures of all the assets."""
        return tuple(dict.fromkeys(closure for timeline in self.timelines for closure in timeline.closures))

    @cached_property
    def stretch_start(self) -> Array:
        """For each bar, the first that its history may reach back to: its asset's first, or that after a gap."""
        pairs = zip(self.spans, self.timelines, strict=True)
        return np.concatenate([span.start + timeline.stretch_start for span, timeline in pairs])

    @cached_property
    def starts_stretch(self) -> Array:
        """Flag each asset's first bar, and each one after a gap."""
        flags: Array = self.stretch_start == np.arange(len(self))
        return flags

    @cached_property
    def clock(self) -> Timeline:
        """The times at which any asset has a bar. Splits are cut on these, so that all assets share them."""
        time = np.unique(self.time)
        return _timeline(time, np.zeros(len(time), np.int8), self.max_gap)

    @cached_property
    def bar_length(self) -> float:
        """The usual time from an asset's bar to its next, in nanoseconds. It is 0 if none has two."""
        lengths = np.diff(self.time)[~self.is_first[1:]]
        return float(np.median(lengths)) if len(lengths) else 0.0

    @cached_property
    def tick(self) -> Array:
        """Each bar's place on the clock."""
        return np.searchsorted(self.clock.time, self.time)

    @cached_property
    def weight(self) -> Array:
        """The share of the equity that a position of 1 stands for: an equal one for each asset that is listed then."""
        first = np.sort([self.time[span.start] for span in self.spans])
        last = np.sort([self.time[span.stop - 1] for span in self.spans])
        listed = np.searchsorted(first, self.time, "right") - np.searchsorted(last, self.time, "right")
        weight: Array = 1 / np.maximum(listed, 1)
        return weight

    # Prices

    @cached_property
    def move(self) -> Array:
        """The log return from the asset's bar before, over any gap too. It is 0 for its first."""
        return np.where(self.is_first, 0.0, np.diff(np.log(self.price), prepend=0))

    @cached_property
    def direction(self) -> Array:
        """The sign of each move."""
        sign: Array = np.sign(self.move).astype(np.int8)
        return sign

    @cached_property
    def next_return(self) -> Array:
        """What a position of 1 earns from each bar's close to the asset's next. It is 0 for its last."""
        earned: Array = np.expm1(np.append(self.move[1:], 0))
        return earned

    @cached_property
    def volatility(self) -> Array:
        """The root mean square of the asset's recent moves, but for those over gaps. It is 0 until there are enough."""
        squares = pd.Series(np.where(self.starts_stretch, np.nan, self.move**2))
        recent = squares.groupby(self.asset).ewm(halflife=VOLATILITY_HALF_LIFE, min_periods=VOLATILITY_BARS)
        volatility: Array = np.sqrt(np.nan_to_num(recent.mean().to_numpy()))
        return volatility

    def ready(self, history_length: int) -> Array:
        """Flag the bars that have a volatility, and a full history that spans no gap."""
        ready: Array = (self.volatility > 0) & (np.arange(len(self)) - self.stretch_start >= history_length)
        return ready

    def stacked(self, rows: Array | None = None) -> Timeline:
        """Lay some bars, or all, end to end as the events of one timeline, in which no history spans two assets."""
        rows = np.arange(len(self)) if rows is None else rows
        is_start = self.starts_stretch[rows] | (np.diff(rows, prepend=-2) > 1)
        time = np.cumsum(np.maximum(np.diff(self.time[rows], prepend=self.time[rows[0]]) // MILLISECOND, 1))
        return _StackedTimeline(
            time=time,
            event=np.arange(len(rows)),
            end=time + 1,
            outcome=self.direction[rows],
            columns={name: values[rows] for name, values in self.columns.items()},
            max_gap=self.max_gap,
            is_start=is_start,
            clock_tick=self.tick[rows],
        )


@dataclass(frozen=True, kw_only=True)
class _StackedTimeline(Timeline):
    """A timeline whose times only count on, so that it has to be told where its stretches start, and its ticks."""

    is_start: Array
    clock_tick: Array

    @cached_property
    def tick(self) -> Array:
        """Each row's place on the panel's clock."""
        return self.clock_tick

    @cached_property
    def stretch_start(self) -> Array:
        """For each row, the first row that its history may reach back to."""
        return latest(self.is_start)


def _timeline(time: Array, outcome: Array, max_gap: float) -> Timeline:
    return Timeline(time=time, event=np.arange(len(time)), end=time + 1, outcome=outcome, columns={}, max_gap=max_gap)


def spans_from(is_start: Array) -> list[slice]:
    """Cut rows into the runs that begin at each flag."""
    return [slice(*ends) for ends in pairwise([*np.flatnonzero(is_start).tolist(), len(is_start)])]


def latest(flags: Array) -> Array:
    """For each row, the latest flagged one up to it. The first row must be flagged."""
    return np.maximum.accumulate(np.where(flags, np.arange(len(flags)), 0))

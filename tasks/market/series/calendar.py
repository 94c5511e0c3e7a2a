"""Find when a market is regularly closed, from the pauses between its rows.

A closure is a pause that comes back on most days or in most weeks: a night, a lunch break, a weekend. In a market that
has any, a holiday or a half day is a longer pause that still ends at a usual opening. Any other long pause is a gap.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from litpolicy.runtime.types import Array

MINUTE = 60 * 10**9  # times are in nanoseconds
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY
YEAR = 365 * DAY
CLOCK_SHIFTS = (0, HOUR, -HOUR)  # daylight saving moves a session in UTC
LONGEST_HOLIDAY = 11 * DAY + HOUR  # from bar to bar over Japan's Golden Week of 2019, or China's Spring Festival
SHORTEST_HOLIDAY = 4 * HOUR  # futures halt for about this long
REGULAR_SHARE = 0.6  # of the days or weeks
CANDIDATES = 50


class Closure(NamedTuple):
    """A regular pause: the time of day at which it ends, in UTC, and the time from the row before it to then."""

    opening: int
    length: int


class Pauses(NamedTuple):
    """Some pauses between rows: the time of the row after each, and the time since the row before."""

    end: Array
    length: Array

    def where(self, flags: Array) -> "Pauses":
        """Select some of them."""
        return Pauses(self.end[flags], self.length[flags])


def find_closures(time: Array, step: float, longest_step: float) -> list[Closure]:
    """Find the regular closures among the pauses that last longer than `longest_step`, or for days."""
    pauses = Pauses(time[1:], np.diff(time))
    is_weekend_long = (pauses.length > 1.5 * step) & (pauses.length > 2 * DAY - 2 * HOUR)
    pauses = pauses.where((pauses.length > longest_step) | is_weekend_long)
    closures: list[Closure] = []
    if not len(pauses.end):
        return closures
    for period in (DAY, WEEK):
        periods = int(np.count_nonzero(np.diff((time - time[0]) // period))) + 1
        for end, length in _candidates(pauses, period):
            count = np.count_nonzero(_cover(pauses, end, length, period))
            if count >= _count_needed(length, periods, is_first=not closures):
                closures.append(Closure(end % DAY, length))
                pauses = pauses.where(~are_closures(pauses, closures, step, longest_step))
    return closures


def _candidates(pauses: Pauses, period: int) -> list[tuple[int, int]]:
    """List the ends within the period, and the lengths, of the pauses that add up to the most time."""
    frame = pd.DataFrame({"end": pauses.end % period, "length": pauses.length})
    frame = frame[frame["length"] <= period]
    totals = frame.groupby(["end", "length"])["length"].sum().nlargest(CANDIDATES)
    return [(int(end), int(length)) for end, length in totals.index]


def _cover(pauses: Pauses, end: int, length: int, period: int) -> Array:
    """Flag the pauses that take in a stretch of the day or of the week."""
    margin = min(length // 16, HOUR)  # a thinly traded market's first and last rows vary
    covers = np.zeros(len(pauses.end), bool)
    for shift in CLOCK_SHIFTS:
        beyond_end = (pauses.end - (end + shift - margin)) % period
        covers |= beyond_end + length - 2 * margin <= pauses.length
    return covers


def _count_needed(length: int, periods: int, *, is_first: bool) -> float:
    """Count how often a pause must recur. Short ones recur by chance, and a market may have changed its hours."""
    if length < SHORTEST_HOLIDAY:
        return max(4, REGULAR_SHARE * periods)
    return max(2, REGULAR_SHARE * periods) if is_first else max(4, 0.1 * periods)


def are_closures(pauses: Pauses, closures: Sequence[Closure], step: float, longest_step: float) -> Array:
    """Flag the pauses during which the market was closed, regularly or for a holiday."""
    closed = np.zeros(len(pauses.end), bool)
    for opening, length in closures:
        lateness = min(max(longest_step, length / 16), 45 * MINUTE)
        on_time = [_distance_in_day(pauses.end, opening + shift) <= lateness for shift in CLOCK_SHIFTS]
        closed |= np.any(on_time, axis=0) & (pauses.length >= min(0.75 * length, SHORTEST_HOLIDAY))
    if closures:  # whole days are missing, whatever the hour at which the week opens
        closed |= (pauses.length > DAY) & (_distance_in_day(pauses.end, 0) <= step)
    flags: Array = closed & (pauses.length <= LONGEST_HOLIDAY)
    return flags


def _distance_in_day(times: Array, time_of_day: int) -> Array:
    distance: Array = np.abs((times - time_of_day + DAY // 2) % DAY - DAY // 2)
    return distance


def periods_per_year(time: Array, after_gap: Array, *, closes: bool) -> float:
    """Count the periods that start at these times in an elapsed year. Gaps in the data count as no time.

    A market that `closes` is measured over whole weeks or days, so that its last weekend is not left out.
    """
    elapsed = np.cumsum(np.diff(time)[~after_gap[1:]])
    if not len(elapsed):
        return 1.0
    span = int(elapsed[-1])
    if closes and span >= DAY:
        span -= span % (WEEK if span >= WEEK else DAY)
        return (1 + int(np.count_nonzero(elapsed < span))) * YEAR / span
    return len(elapsed) * YEAR / span

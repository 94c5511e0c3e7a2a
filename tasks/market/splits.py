"""Cut a market by time: first into splits, then each split into episodes."""

from collections.abc import Iterator

import numpy as np

from litpolicy.runtime.types import Array

from .calendar import DAY
from .market import Market


def split_rows(market: Market, start: int, stop: int, embargo: int) -> range:
    """Return the rows between two cuts that share no market with other splits, after an embargo of so many markets."""
    if start >= stop:
        return range(stop, stop)
    if start > 0:
        # Markets are numbered as they resolve, so this waits for every market that opened before the cut.
        opened = market.market[:start].max() + 1
        start = int(np.searchsorted(market.resolved, opened + embargo))
    paid_too_late = np.flatnonzero(market.paid_at[start:stop] > stop)
    if len(paid_too_late):
        stop = start + int(paid_too_late[0])
    return range(start, max(start, stop))


def episodes(market: Market, rows: range, ready: Array, span_days: float, stride_days: float) -> Iterator[range]:
    """Yield overlapping windows within each unbroken run of ready rows. A run shorter than the span is one episode."""
    flags = np.concatenate([[False], ready[rows.start : rows.stop], [False]])
    runs = np.flatnonzero(np.diff(flags)).reshape(-1, 2) + rows.start
    for first, stop in runs:
        time = market.time[first:stop]
        start = 0
        end = 0
        while max(start, end) < len(time):
            end = max(_row_after(time, start, span_days), min(start + 2, len(time)))  # a bar may outlast the span
            if end - start > 1:
                yield range(first + start, first + end)
            start = max(start + 1, _row_after(time, start, stride_days))


def _row_after(time: Array, row: int, days: float) -> int:
    """Find the first row that is at least so many days after another, or else the end."""
    moment = min(int(time[row]) + int(days * DAY), int(time[-1]) + 1)  # the bound keeps it within int64
    return int(np.searchsorted(time, moment))

"""Cut a market by time: first into splits, then each split into episodes."""

from collections.abc import Iterator

import numpy as np

from .market import Array, Market

DAY = 24 * 3600 * 10**9


def split_rows(market: Market, start: int, stop: int, embargo: int) -> range:
    """The rows between two cuts that share no market with other splits, after an embargo of so many markets."""
    if start >= stop:
        return range(stop, stop)
    if start > 0:
        # Markets are numbered as they resolve, so this waits for every market that opened before the cut.
        start = int(np.searchsorted(market.resolved, market.market[:start].max() + 1 + embargo))
    spills = np.flatnonzero(market.paid_at[start:stop] > stop)
    return range(start, max(start, start + int(spills[0]) if len(spills) else stop))


def episodes(market: Market, rows: range, ready: Array, span_days: float, stride_days: float) -> Iterator[range]:
    """Overlapping windows within each unbroken run of ready rows. A run shorter than the span is one episode."""
    flags = np.concatenate([[False], ready[rows.start : rows.stop], [False]])
    for first, stop in np.flatnonzero(np.diff(flags)).reshape(-1, 2) + rows.start:
        time = market.time[first:stop]
        start = 0
        end = 0
        while max(start, end) < len(time):
            opened = int(time[start])
            end = int(np.searchsorted(time, min(opened + int(span_days * DAY), int(time[-1]) + 1)))
            if end - start > 1:
                yield range(first + start, first + end)
            start = max(start + 1, int(np.searchsorted(time, min(opened + int(stride_days * DAY), int(time[-1]) + 1))))

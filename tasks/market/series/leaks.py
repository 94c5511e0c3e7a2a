"""Measure how far a column, or an overlap of events, gives the outcome away."""

from collections.abc import Callable, Collection

import numpy as np

from litpolicy.runtime.types import Array

from .states import Layout
from .timeline import Timeline

MIN_ROWS = 100
BINS = 64
OVERLAP_CORRELATION = 0.24  # 62% of repeats at even odds; events that share half of their time have 67%
MAX_CELLS = 1 << 24  # of the states that are shuffled

Features = Callable[[Array], Array]  # rows -> their states without an account
Sides = Callable[[Array], Array]  # states without an account -> the side that a policy takes in each: +1, -1 or 0


def giveaway(values: Array, timeline: Timeline) -> float | None:
    """Return the share of outcomes that a series predicts by itself, if that is too good to be true.

    Too good is at least 90% right, with under a third of the errors of backing the favourite. `values` covers the
    timeline's first rows. The rule is fitted on every other row and scored on the rest.
    """
    count = len(values)
    if count < MIN_ROWS:
        return None
    outcome = timeline.outcome[:count]
    predicted = _simple_rule(values, outcome)
    error = float(np.mean(predicted != outcome[1::2]))
    favourite = np.where(timeline.lean[:count] >= 0, 1, -1)
    expected_error = min(np.mean(favourite != outcome), np.mean(outcome > 0), np.mean(outcome < 0))
    return 1 - error if error <= 0.1 and error < expected_error / 3 else None


def _simple_rule(values: Array, outcome: Array) -> Array:
    """Predict the side for the odd rows, by how the even rows with such a value ended."""
    levels = np.linspace(0, 1, min(BINS, len(values) // 25) + 1)
    edges = np.unique(np.quantile(values, levels))
    # Values that equal an edge get a bin of their own, which keeps the levels of a flag apart.
    bins = np.searchsorted(edges, values, side="left") + np.searchsorted(edges, values, side="right")
    votes = np.bincount(bins[::2], outcome[::2], minlength=2 * len(edges) + 1)
    return np.where(votes[bins[1::2]] >= 0, 1, -1)


def outcome_runs(timeline: Timeline, history_length: int) -> float | None:
    """Return the share of events that end as one whose outcome they are shown, if only an overlap explains it.

    Each place in the history is tried, since the events of several assets may take turns. What the quotes expect is set
    aside, since the events of one ladder of strikes end alike without any overlap.
    """
    rows = timeline.first_row[timeline.resolved[timeline.first_row] >= history_length]
    if len(rows) < MIN_ROWS:
        return None
    surprise = timeline.surprise[timeline.first_row]
    surprise -= surprise.mean()
    now = timeline.event[rows]
    for lag in range(1, history_length + 1):
        shown = timeline.resolved[rows] - lag
        # Events that open together end together, and are one draw between them.
        by_moment = np.bincount(shown, surprise[now] * surprise[shown])
        correlation = by_moment.sum() / max(len(rows) * surprise.var(), 1e-9)
        if correlation < -OVERLAP_CORRELATION:  # outcomes that take turns also repeat, but no overlap makes them
            return None
        if correlation > OVERLAP_CORRELATION and by_moment.sum() > 4 * np.sqrt(np.square(by_moment).sum()):
            return float(np.mean(timeline.outcome[rows] == timeline.outcome[timeline.last_row[shown]]))
    return None


class Reliance:
    """Measures how far columns raise the hit rate at some rows, beyond the quotes. Each measure is less two errors."""

    def __init__(self, timeline: Timeline, layout: Layout, features: Features, policy: Sides, rows: Array) -> None:
        rows = rows[:: -(-len(rows) * len(layout.names) // MAX_CELLS)]
        self._layout = layout
        self._policy = policy
        self._states = features(rows)
        self._surprise = timeline.surprise[rows] / 2
        self._order = np.random.default_rng(0).permutation(len(rows))
        self._sides = self._policy(self._states)

    def of_a_simple_rule(self, column: str) -> float:
        """Measure the hit rate of a rule on a column's latest value alone, beyond that of any constant side."""
        sides = _simple_rule(self._states[:, self._layout.inputs_of(column)[-1]], self._surprise)
        surprise = self._surprise[1::2]
        return float((sides - sides.mean()) @ surprise / len(surprise) - 1 / np.sqrt(len(surprise)))

    def of_the_policy(self, columns: Collection[str]) -> float:
        """Measure how far the policy's hit rate falls when some columns are shuffled among the rows."""
        places = [place for name in columns for place in self._layout.inputs_of(name)]
        shuffled = self._states.copy()
        shuffled[:, places] = self._states[:, places][self._order]
        trades = max(1, int(np.count_nonzero(self._sides)))
        return float((self._sides - self._policy(shuffled)) @ self._surprise / trades - 1 / np.sqrt(trades))

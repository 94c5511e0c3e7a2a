"""Checks for columns that give the outcome away."""

import numpy as np

from litpolicy.runtime.types import Array

from .market import Market

MIN_ROWS = 100
BINS = 64


def are_payouts(up_ask: Array, down_ask: Array, outcome: Array) -> bool:
    """Whether two "asks" are really what the shares paid in the end."""
    usable = (outcome != 0) & np.isfinite(up_ask) & np.isfinite(down_ask)
    settled = (np.abs(up_ask - (outcome > 0)) <= 0.02) & (np.abs(down_ask - (outcome < 0)) <= 0.02)
    return bool(usable.any() and settled[usable].mean() >= 0.95)


def giveaway(values: Array, market: Market) -> float | None:
    """Return the share of outcomes that a series predicts by itself, if that is too good to be true.

    Too good is at least 90% right, with under a third of the errors of backing the favourite. `values` covers the
    market's first rows. The rule is fitted on every other row and scored on the rest.
    """
    count = len(values)
    if count < MIN_ROWS:
        return None
    outcome = market.outcome[:count]
    levels = np.linspace(0, 1, min(BINS, count // 25) + 1)
    edges = np.unique(np.quantile(values, levels))
    # Values that equal an edge get a bin of their own, which keeps the levels of a flag apart.
    bins = np.searchsorted(edges, values, side="left") + np.searchsorted(edges, values, side="right")
    votes = np.bincount(bins[::2], outcome[::2], minlength=2 * len(edges) + 1)
    predicted = np.where(votes[bins[1::2]] >= 0, 1, -1)
    error = float(np.mean(predicted != outcome[1::2]))
    favourite = np.where(market.up_ask[:count] >= market.down_ask[:count], 1, -1)
    expected_error = min(np.mean(favourite != outcome), np.mean(outcome > 0), np.mean(outcome < 0))
    return 1 - error if error <= 0.1 and error < expected_error / 3 else None


def outcome_runs(market: Market, stop: int) -> float | None:
    """Return the share of markets that end as the one before, if it suggests that one market fills several rows."""
    outcome = market.outcome[market.last_row[market.last_row < stop]]
    if len(outcome) < MIN_ROWS:
        return None
    repeats = float(np.mean(outcome[1:] == outcome[:-1]))
    up = float(np.mean(outcome > 0))
    by_chance = up**2 + (1 - up) ** 2
    margin = 4 * np.sqrt(by_chance * (1 - by_chance) / len(outcome))
    return repeats if repeats > by_chance + max(0.2, margin) else None

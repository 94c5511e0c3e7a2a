"""An estimated return with its 95% interval, and what may be concluded from it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import stats

from litpolicy.runtime.types import Array, Metrics

TAIL = 0.025  # on each side of an interval
FEW_ROWS = 30  # effective rows, below which overlap is poor
ENOUGH_ROWS = 200  # and from which it is good
MAX_UNCOVERED = 0.05

Bounds = tuple[float, float]


class Interval(NamedTuple):
    """An estimate, and the ends of its 95% interval."""

    value: float
    low: float
    high: float

    def within(self, bounds: Bounds) -> "Interval":
        """Clip all three numbers to what is possible, and have the ends enclose the estimate."""
        ordered = self.value, min(self.low, self.value), max(self.high, self.value)
        return Interval(*(min(max(float(number), bounds[0]), bounds[1]) for number in ordered))

    def widened(self, uncovered: float, bounds: Bounds) -> "Interval":
        """Allow that a share of the decisions, of which the log says nothing, earns anything within the bounds."""
        doubt = uncovered * (bounds[1] - bounds[0])
        return Interval(self.value, self.low - doubt, self.high + doubt).within(bounds)

    def metrics(self, name: str) -> Metrics:
        """Name the three numbers."""
        return {name: float(self.value), f"{name}_low": float(self.low), f"{name}_high": float(self.high)}


@dataclass(frozen=True)
class Assessment:
    """What held-out rows of a log say of a policy.

    Attributes:
        gain: Over the policy that made the log. Both are scored on the same rows, so their shared noise cancels.
        effective_rows: How many rows of equal weight would be worth as much as the weighted ones.
        uncovered: The share of the policy's decisions that the log evidently never makes.
    """

    estimate: Interval
    logged: float
    gain: Interval
    effective_rows: float
    uncovered: float

    def metrics(self) -> Metrics:
        """Name the numbers as the report does."""
        return {
            **self.estimate.metrics("estimated_return"),
            "logged_return": self.logged,
            **self.gain.metrics("estimated_gain"),
            "effective_rows": self.effective_rows,
            "uncovered": self.uncovered,
        }


def interval_of_mean(scores: Array) -> Interval:
    """Bound the mean of independent scores by Student's t. One score allows anything."""
    mean = float(scores.mean())
    if len(scores) < 2:
        return Interval(mean, -np.inf, np.inf)
    margin = stats.t.ppf(1 - TAIL, len(scores) - 1) * scores.std(ddof=1) / np.sqrt(len(scores))
    return Interval(mean, mean - margin, mean + margin)


def by_group(scores: Array, group: Array | None) -> Array:
    """Give one score for each group of rows, so that the mean stays and the spread is that of whole groups."""
    if group is None:
        return scores
    sums = np.bincount(np.unique(group, return_inverse=True)[1], scores - scores.mean())
    grouped: Array = scores.mean() + sums * len(sums) / len(scores)
    return grouped


def effective_rows(weight: Array) -> float:
    """Count the rows of equal weight that weighted rows are worth: Kish's effective sample size."""
    return float(weight.sum().clip(0) ** 2 / (weight**2).sum()) if weight.any() else 0.0


def overlap(scores: Metrics) -> str:
    """Say in a word how well the log covers what a policy does."""
    if scores["effective_rows"] < FEW_ROWS or scores["uncovered"] > MAX_UNCOVERED:
        return "poor"
    return "thin" if scores["effective_rows"] < ENOUGH_ROWS else "good"


def verdict(scores: Metrics) -> str:
    """Compare a policy with the one that made the log."""
    if scores["effective_rows"] >= FEW_ROWS:
        if scores["estimated_gain_low"] > 0:
            return "better"
        if scores["estimated_gain_high"] < 0:
            return "worse"
    return "cannot tell"

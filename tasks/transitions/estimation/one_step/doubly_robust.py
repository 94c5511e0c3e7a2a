"""The doubly robust estimate (Dudík, Langford and Li 2011, arXiv:1103.4601), with an interval for skewed scores."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import norm, pearson3, t

from litpolicy.data.decisions import Act
from litpolicy.errors import require
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.estimation.estimates import (
    TAIL,
    Assessment,
    Bounds,
    Interval,
    by_group,
    effective_rows,
)

from .models import MIN_SUPPORT, Decisions, Models

PROPENSITY_FLOOR = 0.05  # of a uniform policy's. It applies to estimated propensities alone.


def mean_interval(scores: Array, extremes: Bounds) -> Interval:
    """Bound a mean by the Bayesian bootstrap, with one more row at an extreme for each end (Gaffke's interval).

    For zeros and ones it is Clopper and Pearson's, so it stays wide where a rare, large score has not been seen.
    """
    low = _bootstrap_quantile(np.append(scores, extremes[0]), TAIL)
    high = _bootstrap_quantile(np.append(scores, extremes[1]), 1 - TAIL)
    return Interval(float(scores.mean()), low, high)


def grouped_interval(scores: Array, extremes: Bounds, group: Array | None) -> Interval:
    """Bound a mean by resampling whole groups of rows. It is never narrower than for independent rows."""
    rows = mean_interval(scores, extremes)
    grouped = by_group(scores, group)
    count = len(grouped)
    if count == len(scores):
        return rows
    if count < 2:
        return Interval(rows.value, *extremes)
    # The further row comes as many times over as rows are alike within groups, at most for a whole group.
    share = np.clip(grouped.var() / (scores.var() or 1.0), count / len(scores), 1)
    low, high = rows.value + share * (np.array(extremes) - rows.value)
    ends = np.array(mean_interval(grouped, (low, high))[1:])
    for_few_groups = t.ppf(TAIL, count - 1) / norm.ppf(TAIL) * np.sqrt((count + 1) / (count - 1))
    low, high = rows.value + for_few_groups * (ends - rows.value)
    return Interval(rows.value, min(low, rows.low), max(high, rows.high))


def _bootstrap_quantile(scores: Array, level: float) -> float:
    """Find a quantile of the mean under flat Dirichlet weights, from its first three moments."""
    count = len(scores)
    centred = scores - scores.mean()
    deviation = np.sqrt(np.mean(centred**2) / (count + 1))
    if deviation == 0:
        return float(scores.mean())
    skew = 2 * np.mean((centred / deviation) ** 3) / ((count + 1) * (count + 2))
    return float(pearson3.ppf(level, skew, scores.mean(), deviation))


@dataclass(frozen=True)
class DoublyRobust:
    """Scores policies on some rows.

    Attributes:
        predicted: Each action's expected reward (rows, actions), by models that never saw the row.
        propensity: The chance of each row's own action: as logged, or else by such models.
        bounds: The lowest and the highest reward.
    """

    log: Decisions
    predicted: Array
    propensity: Array
    bounds: Bounds

    @classmethod
    def of(cls, log: Decisions, models: Models) -> "DoublyRobust":
        """Score some rows by models that were fitted to others."""
        return cls._of_parts(log, [(np.arange(len(log)), models)])

    @classmethod
    def cross_fitted(cls, log: Decisions, actions: int, seed: int, train: Decisions | None = None) -> "DoublyRobust":
        """Score each half of a log by models of the other half, and of any rows in `train`."""
        is_odd = log.group_numbers() % 2 == 1
        require(is_odd.any(), "One row, or the rows of one id, are too few to estimate from. Add data.")
        parts = []
        for is_scored in (~is_odd, is_odd):
            fitted = log.at(~is_scored) if train is None else train.followed_by(log.at(~is_scored))
            parts.append((np.flatnonzero(is_scored), Models(fitted, actions, seed)))
        return cls._of_parts(log, parts)

    @classmethod
    def _of_parts(cls, log: Decisions, parts: list[tuple[Array, Models]]) -> "DoublyRobust":
        """Predict each part of the rows by its own models."""
        order = np.concatenate([rows for rows, _ in parts]).argsort()
        pairs = [(log.at(rows), models) for rows, models in parts]
        seen = np.append(log.reward, [models.reward_range for _, models in parts])
        bounds = float(seen.min()), float(seen.max())
        predicted = np.concatenate([models.rewards(part.observation) for part, models in pairs])[order]
        if log.propensity is not None:
            return cls(log, predicted, log.propensity, bounds)
        chances = np.concatenate([models.propensities(part.observation, part.mask) for part, models in pairs])[order]
        floor = PROPENSITY_FLOOR / predicted.shape[1]
        return cls(log, predicted, chances[np.arange(len(log)), log.action].clip(floor), bounds)

    def logged(self) -> Interval:
        """Estimate the return of the policy that made the log: the mean reward."""
        return grouped_interval(self.log.reward, self.bounds, self.log.group).within(self.bounds)

    def assess(self, policy: Act) -> Assessment:
        """Estimate a policy's return, and its gain over the policy that made the log."""
        action = policy(self.log.observation, self.log.mask)
        scores = self._scores(action)
        lowest, highest = self.bounds
        low, high = self._extremes(action)
        typical = float(self.predicted[np.arange(len(action)), action].mean())
        gain_extremes = min(low - lowest, typical - highest), max(high - highest, typical - lowest)
        gain = grouped_interval(scores - self.log.reward, gain_extremes, self.log.group)
        logged = float(self.log.reward.mean())
        uncovered = self._uncovered(action)
        return Assessment(
            estimate=grouped_interval(scores, (low, high), self.log.group).widened(uncovered, self.bounds),
            logged=logged,
            gain=gain.widened(uncovered, (lowest - logged, highest - logged)),
            effective_rows=effective_rows(self._weights(action)),
            uncovered=uncovered,
        )

    def difference(self, policy: Act, baseline: Act) -> Interval:
        """Estimate how much more a policy earns than a baseline."""
        action = policy(self.log.observation, self.log.mask)
        other = baseline(self.log.observation, self.log.mask)
        if (action == other).all():
            return Interval(0.0, 0.0, 0.0)
        low, high = self._extremes(action)
        other_low, other_high = self._extremes(other)
        typical = self.log.reward.mean()
        extremes = min(low - typical, typical - other_high), max(high - typical, typical - other_low)
        interval = grouped_interval(self._scores(action) - self._scores(other), extremes, self.log.group)
        span = self.bounds[1] - self.bounds[0]
        return interval.widened((self._uncovered(action) + self._uncovered(other)) / 2, (-span, span))

    def action_means(self) -> Array:
        """Estimate the return of always taking each action. One that is hardly ever logged gets -inf.

        The models' mean is corrected by their weighted error in the action's own rows, so actions that the models
        cannot tell apart still differ.
        """
        action = self.log.action
        count = self.predicted.shape[1]
        weight = 1 / self.propensity
        error = self.log.reward - self.predicted[np.arange(len(action)), action]
        correction = np.bincount(action, weight * error, count) / np.bincount(action, weight, count).clip(1)
        rows = np.bincount(action, minlength=count)
        return np.where(rows >= min(MIN_SUPPORT, rows.max() / 2), self.predicted.mean(0) + correction, -np.inf)

    def _weights(self, action: Array) -> Array:
        weight: Array = (action == self.log.action) / self.propensity
        return weight

    def _scores(self, action: Array) -> Array:
        """Return each row's predicted reward, corrected by the weighted error where the log took the same action."""
        predicted = self.predicted[np.arange(len(action)), action]
        scores: Array = predicted + self._weights(action) * (self.log.reward - predicted)
        return scores

    def _extremes(self, action: Array) -> Bounds:
        """Return the scores of a heavily weighted row with the lowest reward, and with the highest."""
        weight = self._weights(action)
        heavy = (weight**2).sum() / weight.sum() if weight.any() else 1.0
        typical = self.predicted[np.arange(len(action)), action].mean()
        return typical + heavy * (self.bounds[0] - typical), typical + heavy * (self.bounds[1] - typical)

    def _uncovered(self, action: Array) -> float:
        """Measure by how much more than chance the mean weight falls short of 1, which it is under full overlap."""
        weight = by_group(self._weights(action), self.log.group)
        return float(max(0.0, 1 - weight.mean() - 2 * weight.std() / np.sqrt(len(weight))))

"""Test how a column of a one-step log goes with its actions and rewards. A column is given as each row's kind."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import stats

from litpolicy.runtime.types import Array

SLACK = 1.1  # propensities that were rounded or modelled may be off by this factor
SIGNIFICANT = 6.0  # standard errors, before propensities are called wrong
MIN_ROWS = 50  # of an action, before anything is said to hold in all of them
MIN_MISSED = 10  # rewards that some rows would show by chance, before their absence counts
CLEAR = 1e-4  # the p-value of a difference that is there
FAINT = 1e-2  # and that of one which may be


def kinds_of_numbers(values: Array, ranges: int) -> Array:
    """Sort numbers into ranges of about as many rows each. A common value, such as 0, and a blank stand alone."""
    is_known = np.isfinite(values)
    distinct, counts = np.unique(values[is_known], return_counts=True)
    common = distinct if len(distinct) <= ranges else distinct[counts * ranges > len(values)]
    shares = np.arange(1, ranges) / ranges
    quantiles = np.quantile(values[is_known], shares, method="lower") if len(distinct) else distinct
    edges = np.unique([*quantiles, *common, *np.nextafter(common, -np.inf)])
    return np.unique(np.where(is_known, np.searchsorted(edges, values), -1), return_inverse=True)[1]


@dataclass(frozen=True)
class DependenceTests:
    """Statistical tests of columns against the actions and rewards of a one-step log's training rows.

    Attributes:
        action: Indices, of which none is unused.
        group: Rows that share a number, as one customer's do, are not independent.
    """

    action: Array
    reward: Array
    propensity: Array | None
    group: Array

    def too_frequent_actions(self) -> Array:
        """List the actions whose rows, weighted by their propensities, stand for more rows than the log has."""
        everyone = np.zeros_like(self.action)
        implied, others, error = self._balance(everyone)
        return np.flatnonzero(implied - others > (SLACK - 1) * len(everyone) + SIGNIFICANT * error)

    def dependence(self, kind: Array) -> float:
        """Return the p-value of a column's depending on the action no more than the propensities explain.

        Without propensities, each action is taken to have had one chance in all rows. The test is one-sided, because
        rows that could not get an action, as under a mask, make that action stand for fewer rows and never for more.
        """
        implied, others, error = self._balance(kind)
        implied = implied * np.minimum(1, others.sum(0) / implied.sum(0).clip(1e-12))
        scores = np.where(implied > SLACK * others, (implied - others) / error.clip(1e-12), 0)
        return float(min(1, stats.norm.sf(scores.max()) * scores.size))

    def settles_reward(self, flags: Array) -> bool:
        """Whether each action has one fixed reward either in the flagged rows or in the others, and not by chance.

        Where it has one in both, the flag says which action pays, as an observation may.
        """
        is_fixed = []
        is_clear = []
        for side in (flags, ~flags):
            rewards = pd.Series(self.reward[side]).groupby(self.action[side])
            fixed = rewards.max().reindex(self.action).to_numpy()
            differs = np.isfinite(fixed) & (self.reward != fixed)
            is_fixed.append(bool((rewards.nunique() == 1).all()))
            is_clear.append((side.sum() - rewards.ngroups) * differs.mean() >= MIN_MISSED)
        return sum(is_fixed) == 1 and bool(is_clear[is_fixed.index(True)])

    def is_fixed_by_action(self, kind: Array, is_nothing: Array) -> bool:
        """Whether a column has one value for each action, as a cost has, or is empty in all the rows of some action."""
        rows = np.bincount(self.action)
        is_never_filled = (rows >= MIN_ROWS) & (np.bincount(self.action, is_nothing) == rows)
        return bool(is_never_filled.any() or (pd.Series(kind).groupby(self.action).nunique() == 1).all())

    def explains_away_actions(self, kind: Array, columns: Sequence[Array]) -> bool:
        """Whether the actions clearly differ in reward, but among rows of one kind neither on average nor anywhere."""
        everyone = np.zeros_like(kind)
        residual = self.reward - _means(self.reward, kind)
        return (
            self._effect(self.reward, everyone) < CLEAR
            and self._effect(residual, everyone) > FAINT
            and all(self._effect(residual, column) > FAINT / len(columns) for column in columns)
        )

    def _effect(self, reward: Array, kind: Array) -> float:
        """Return the p-value of all actions' having one mean reward within each kind."""
        cell = kind * self._actions + self.action
        centred = reward - _means(reward, kind)
        variance = _means(centred**2, kind)
        varies = variance > 1e-12 * self.reward.var()
        statistic = (_means(centred, cell)[varies] ** 2 / variance[varies]).sum()
        freedom = len(np.unique(cell[varies])) - len(np.unique(kind[varies]))
        return float(stats.chi2.sf(statistic, freedom)) if freedom else 1.0

    def _balance(self, kind: Array) -> tuple[Array, Array, Array]:
        """Count, for each kind and action, the rows that took another: as the propensities imply, and as they are.

        The third array (kinds, actions) is the standard error of the difference.
        """
        chance = self.propensity
        if chance is None:
            chance = np.bincount(self.action)[self.action] / len(self.action)
        kinds = kind.max() + 1

        def by_cell(values: Array) -> Array:
            return np.bincount(kind * self._actions + self.action, values, kinds * self._actions).reshape(kinds, -1)

        others = np.bincount(kind)[:, None] - by_cell(np.ones(len(kind)))
        variance = by_cell((1 - chance) / chance**2)
        if self._has_groups:
            # The sum over the groups of (their weighted rows of the action - all their rows) squared, multiplied out.
            weight = pd.Series(1 / chance)
            rows = weight.groupby([self.group, kind]).transform("size").to_numpy()
            weighted = weight.groupby([self.group, kind, self.action]).transform("sum").to_numpy()
            variance = np.maximum(variance, by_cell((weighted - 2 * rows) / chance) + np.bincount(kind, rows)[:, None])
        return by_cell(1 / chance - 1), others, np.sqrt(variance)

    @cached_property
    def _actions(self) -> int:
        return int(self.action.max()) + 1

    @cached_property
    def _has_groups(self) -> bool:
        return len(np.unique(self.group)) < len(self.group)


def _means(values: Array, kind: Array) -> Array:
    """Give each row the mean of its kind."""
    means: Array = np.bincount(kind, values)[kind] / np.bincount(kind)[kind]
    return means

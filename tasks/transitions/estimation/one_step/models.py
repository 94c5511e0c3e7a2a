"""Models of a one-step log: each action's expected reward in a row, and the chance that the log took it there."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import nnls
from scipy.special import softmax

from litpolicy.runtime.messages import progress
from litpolicy.runtime.types import Array

from .linear import fit_linear
from .networks import fit_classifier, fit_network
from .regression import FOLDS, CrossFit, Regression
from .trees import fit_trees, fit_trees_by_action

CLIP = 5.0  # deviations
MAX_WEIGHT = 30.0
MIN_SUPPORT = 20  # an action is supported in a row if a log of such rows would hold it this many times


@dataclass(frozen=True)
class Decisions:
    """Rows of a one-step log with discrete actions."""

    observation: Array  # (rows, size)
    action: Array  # indices
    reward: Array
    propensity: Array | None = None  # the chance that the log gave its action, if it says
    mask: Array | None = None  # (rows, actions): what was allowed
    group: Array | None = None  # a number that the rows of one customer share

    def __len__(self) -> int:
        return len(self.reward)

    def at(self, rows: Array) -> "Decisions":
        """Select some rows."""
        return replace(self, **{name: column[rows] for name, column in self._columns().items()})

    def followed_by(self, other: "Decisions") -> "Decisions":
        """Append the rows of a log with the same columns."""
        theirs = other._columns()
        return replace(self, **{name: np.concatenate([ours, theirs[name]]) for name, ours in self._columns().items()})

    def group_numbers(self) -> Array:
        """Count the rows' groups from 0. Without groups, each row is its own."""
        return np.arange(len(self)) if self.group is None else np.unique(self.group, return_inverse=True)[1]

    def _columns(self) -> dict[str, Array]:
        return {name: column for name, column in vars(self).items() if column is not None}


class Models:
    """Fits the propensities and the rewards of some rows, and predicts them for any others.

    A reward is the sum of a part that all actions share and of the action's own effect. Each is a blend of a linear
    model, boosted trees and a network, whose size and share are chosen by cross-validation.

    Attributes:
        reward_range: The lowest and the highest reward of the fitted rows.
    """

    def __init__(self, log: Decisions, actions: int, seed: int) -> None:
        self._rows = len(log)
        self._mean = log.observation.mean(0, dtype=np.float64)
        deviation = log.observation.std(0, dtype=np.float64)
        self._deviation = np.where(deviation > 1e-6 * np.abs(self._mean), deviation, np.inf)
        self.reward_range = log.reward.min(), log.reward.max()
        self._mean_reward = log.reward.mean()
        self._reward_std = log.reward.std()
        group = log.group_numbers()
        fold = np.random.default_rng(seed).permutation(group.max() + 1)[group] % FOLDS  # some may be empty
        x = self._standardised(log.observation)
        regression = Regression(x, log.action, log.reward - self._mean_reward, np.ones(len(log)), fold, actions, seed)
        with torch.inference_mode(False), torch.enable_grad():
            self._logits = fit_classifier(regression)
            regression = replace(regression, weight=self._weights(log))
            self._shared = _blend(regression.as_one_action(slice(None)))
            self._effects = _blend(replace(regression, target=regression.target - self._shared.out_of_fold))

    def propensities(self, observation: Array, mask: Array | None = None) -> Array:
        """Estimate the chance (rows, actions) that the log takes each action."""
        logits = self._logits(self._standardised(observation))
        chances: Array = softmax(logits if mask is None else np.where(mask, logits, -np.inf), 1)
        return chances

    def rewards(self, observation: Array) -> Array:
        """Estimate the expected reward (rows, actions) of each action."""
        x = self._standardised(observation)
        rewards: Array = np.clip(
            self._mean_reward + self._shared.predict(x) + self._effects.predict(x), *self.reward_range
        )
        return rewards

    def supported_rewards(self, observation: Array, mask: Array | None = None) -> Array:
        """Estimate rewards to learn from. An action that the log hardly takes in such a row is put below the others.

        One that is only forbidden in this row keeps its reward, since a network that sees no mask learns from all.
        """
        rewards = self.rewards(observation)
        is_supported = self._is_supported(self.propensities(observation, mask))
        if mask is not None:
            is_supported |= ~mask & self._is_supported(self.propensities(observation))
        lowest = np.where(is_supported, rewards, np.inf).min(1, keepdims=True)
        return np.where(is_supported, rewards, lowest - 0.1 * self._reward_std)

    def _is_supported(self, chances: Array) -> Array:
        flags: Array = (chances * self._rows >= MIN_SUPPORT) | (chances >= chances.max(1, keepdims=True) / 2)
        return flags

    def _standardised(self, observation: Array) -> Array:
        x: Array = ((observation - self._mean) / self._deviation).clip(-CLIP, CLIP)
        return x

    def _weights(self, log: Decisions) -> Array:
        """Weight the rows so that their actions depend on the observations alone, and on no hidden cause.

        These stabilised weights are near 1 where the observations explain the logged propensities.
        """
        if log.propensity is None:
            return np.ones(len(log))
        estimated = self.propensities(log.observation, log.mask)[np.arange(len(log)), log.action]
        weight = np.minimum(estimated / log.propensity, MAX_WEIGHT)
        normalised: Array = weight * weight.sum() / (weight**2).sum()  # so that they add up to the effective rows
        return normalised


def _blend(regression: Regression) -> CrossFit:
    """Fit each kind of regression, and mix them in the shares that predict best out of fold."""
    kinds = [fit_linear, fit_trees, fit_network]
    if regression.actions > 1:
        kinds.append(fit_trees_by_action)
    fits = [fit(regression) for fit in progress(kinds, "Modelling rewards", "model")]
    out_of_fold = np.column_stack([fit.out_of_fold for fit in fits])
    root = np.sqrt(regression.weight)
    shares, _ = nnls(out_of_fold * root[:, None], regression.target * root)
    shares = shares.clip(max=1.0)

    def predict(x: Array) -> Array:
        blended: Array = np.sum([share * fit.predict(x) for share, fit in zip(shares, fits, strict=True)], axis=0)
        return blended

    return CrossFit(predict, out_of_fold @ shares)

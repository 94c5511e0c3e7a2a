"""Fitted Q iteration (Ernst, Geurts and Wehenkel 2005): the simple rival of an offline algorithm on episodes."""

import numpy as np
from scipy.cluster.vq import vq

from litpolicy.data.decisions import OBSERVATION_CLIP, Spaces
from litpolicy.runtime.types import Array

from .episodes import LoggedEpisodes

ROUNDS = 50
BENT_FEATURES = 200  # random ReLU units, beside the observation itself
PENALTIES = np.logspace(-1, 5, 7)
TUNED_ROUNDS = (0, 5, 15)  # in which the penalty is chosen anew, since the targets change their shape early on
TYPICAL_ACTIONS = 12  # that stand for continuous ones
MAX_ROWS = 100_000
MAX_VALUES = 100_000_000  # rows times actions
MAX_INPUTS = 256  # a larger observation is reduced to this many principal components
ROWS_PER_FEATURE = 5  # that an average action needs


class FittedQIteration:
    """The greedy policy of a Q that is fitted, round after round, to the reward plus the next state's best value.

    Each action has a ridge regression on the observation and on random nonlinear features of it. Only those features
    are penalised, as strongly as predicts best, so a linear problem gets a linear fit.
    """

    def __init__(self, log: LoggedEpisodes, spaces: Spaces, gamma: float, seed: int) -> None:
        random = np.random.default_rng(seed)
        self._typical = None if spaces.discrete else _typical_actions(log.action, seed)
        count = len(spaces.actions if self._typical is None else self._typical)
        rows = random.permutation(len(log.reward))[: min(MAX_ROWS, MAX_VALUES // count)]
        action = log.action[rows] if self._typical is None else vq(log.action[rows], self._typical)[0]
        rows, action = rows[action.argsort(kind="stable")], np.sort(action)
        self._is_logged = np.bincount(action, minlength=count) > 0
        self._mean = log.observation.mean(0)
        self._std = log.observation.std(0).clip(1e-6)
        self._components = _principal_components(self._standardised(log.observation[rows[:: 1 + len(rows) // 5000]]))
        size = len(self._mean) if self._components is None else self._components.shape[1]
        bent = min(BENT_FEATURES, len(rows) // count // ROWS_PER_FEATURE)
        self._directions = (random.normal(size=(size, bent)) / np.sqrt(size)).astype(np.float32)
        self._offsets = random.normal(size=bent).astype(np.float32)

        ends = np.searchsorted(action, np.arange(1, count))
        ridges = [_Ridge(part, size + 1) for part in np.split(self._features(log.observation[rows]), ends)]
        following = self._features(log.next_observation[rows])
        next_mask = None if log.next_mask is None else log.next_mask[rows]
        reward = log.reward[rows]
        discount = gamma * ~log.terminal[rows]
        bounds = min(reward.min(), 0) / (1 - gamma), max(reward.max(), 0) / (1 - gamma)
        next_value = np.zeros(len(rows))
        for number in range(ROUNDS if gamma else 1):
            targets = np.split(reward + discount * next_value, ends)
            fits = [ridge.fit(part, tune=number in TUNED_ROUNDS) for ridge, part in zip(ridges, targets, strict=True)]
            self._weights = np.column_stack(fits)
            next_value = self._values(following, next_mask).max(1).clip(*bounds)

    def __call__(self, observations: Array, mask: Array | None = None, /) -> Array:
        """Choose the action for each observation (rows, size)."""
        best: Array = self._values(self._features(observations), mask).argmax(1)
        return best if self._typical is None else self._typical[best]

    def _standardised(self, observations: Array) -> Array:
        x: Array = ((observations - self._mean) / self._std).clip(-OBSERVATION_CLIP, OBSERVATION_CLIP)
        return x.astype(np.float32)

    def _features(self, observations: Array) -> Array:
        x = self._standardised(observations)
        if self._components is not None:
            x = x @ self._components
        return np.hstack([np.ones_like(x[:, :1]), x, np.maximum(x @ self._directions + self._offsets, 0)])

    def _values(self, features: Array, mask: Array | None) -> Array:
        """Value each action. One that was never logged comes after the others, and a forbidden one last."""
        values = np.where(self._is_logged, features @ self._weights, np.finfo(np.float32).min)
        return values if mask is None else np.where(mask, values, -np.inf)


class _Ridge:
    """Ridge regression on fixed features, for one target after another. The first `free` are hardly penalised."""

    def __init__(self, x: Array, free: int) -> None:
        self._x = x
        exact = x.astype(np.float64)
        self._gram = exact.T @ exact
        self._is_free = np.arange(x.shape[1]) < free

    def fit(self, target: Array, *, tune: bool) -> Array:
        """Return the weights. With `tune`, first choose the penalty by generalised cross-validation."""
        centre = target.mean() if len(target) else 0.0  # taken out, since the products are in single precision
        centred = (target - centre).astype(np.float32)
        moments = centred @ self._x
        if tune:
            inverses = [np.linalg.inv(self._gram + np.diag(np.where(self._is_free, 0.1, one))) for one in PENALTIES]
            self._inverse = min(inverses, key=lambda inverse: self._error(inverse, moments, centred))
        weights: Array = (self._inverse @ moments).astype(np.float32)
        weights[0] += centre
        return weights

    def _error(self, inverse: Array, moments: Array, target: Array) -> float:
        residual = target - self._x @ (inverse @ moments).astype(np.float32)
        freedom = len(target) - (inverse * self._gram).sum()
        return float(residual @ residual / max(freedom, 1e-6) ** 2)


def _principal_components(x: Array) -> Array | None:
    """Find the directions (size, components) in which a large observation varies most. A small one needs none."""
    from sklearn.utils.extmath import randomized_svd

    if x.shape[1] <= MAX_INPUTS:
        return None
    directions: Array = randomized_svd(x, min(MAX_INPUTS, len(x)), random_state=0)[2]
    return directions.T


def _typical_actions(actions: Array, seed: int) -> Array:
    """Find the centres of the logged actions, by k-means."""
    from sklearn.cluster import KMeans

    sample = actions[:: 1 + len(actions) // 10_000]
    count = min(TYPICAL_ACTIONS, len(np.unique(sample, axis=0)))
    centres: Array = KMeans(count, random_state=seed % 2**32).fit(sample).cluster_centers_
    return centres.clip(actions.min(0), actions.max(0))

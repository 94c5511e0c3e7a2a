"""An interval for fitted Q evaluation, from the spread of its errors over whole episodes.

A transition's TD error counts by how much more often the policy would meet it than the log does. Adding those errors
to the first states' values gives a doubly robust estimate (Kallus and Uehara 2019, arXiv:1909.05850), which is a
mean over episodes and so has a standard error. The interval spans both that estimate and the fitted one.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Array

from .estimates import Assessment, Bounds, Interval, by_group, effective_rows, interval_of_mean
from .fqe import FittedQ, FQEInputs

MAX_FEATURES = 512  # over all discrete actions
RIDGE = 1e-7  # of features whose mean square is 1
CHUNK = 4096


@dataclass(frozen=True)
class FQEResult:
    """A policy's discounted return from the episodes' first states.

    Attributes:
        scores: A doubly robust estimate of it from each episode, or from each group of episodes.
    """

    value: float
    scores: Array
    bounds: Bounds
    effective_rows: float
    uncovered: float

    def interval(self) -> Interval:
        """Return the value with its 95% interval."""
        return _interval(self.value, self.scores, self.bounds).widened(self.uncovered, self.bounds)

    def gain_over(self, other: "FQEResult") -> Interval:
        """Compare with another policy, episode by episode."""
        bounds = self.bounds[0] - other.value, self.bounds[1] - other.value
        gain = _interval(self.value - other.value, self.scores - other.scores, bounds)
        return gain.widened(self.uncovered + other.uncovered, bounds)

    def beside(self, logged: "FQEResult") -> Assessment:
        """Compare with the policy that made the log."""
        return Assessment(self.interval(), logged.value, self.gain_over(logged), self.effective_rows, self.uncovered)


def estimate_return(log: FQEInputs, actions: int, gamma: float, seed: int, group: Array | None = None) -> FQEResult:
    """Estimate the discounted return from the episodes' first states.

    `actions` counts the discrete ones, or is 0. Episodes that share a number in `group` are not independent.
    """
    q = FittedQ(log, actions, gamma, seed)
    first_values, td_errors = _held_out_errors(q, log, seed)
    result = doubly_robust_return(q, log, first_values, td_errors, group)
    return replace(result, value=q.first_values(log).mean().item())


def doubly_robust_return(
    q: FittedQ, log: FQEInputs, first_values: Tensor, td_errors: Tensor, group: Array | None
) -> FQEResult:
    """Correct one policy's first values by its weighted TD errors. Both must be by networks that never saw the rows."""
    weight = _weights(q, log)
    episodes = len(first_values)
    corrections = np.bincount(log.episode.numpy(), weight * td_errors.double().numpy(), episodes)
    scores = first_values.double().numpy() + episodes * corrections
    covered = weight @ (1 - q.gamma * ~log.terminal.numpy())  # 1, if the log can stand in for all that the policy does
    return FQEResult(
        value=float(scores.mean()),
        scores=by_group(scores, group),
        bounds=q.bounds,
        effective_rows=effective_rows(weight),
        uncovered=float(np.clip(1 - covered, 0, 1).round(3)),
    )


def _interval(value: float, scores: Array, bounds: Bounds) -> Interval:
    if len(scores) < 2:
        return Interval(value, *bounds)
    mean, low, high = interval_of_mean(scores)
    return Interval(value, min(value, mean) - (mean - low), max(value, mean) + (high - mean))


def _held_out_errors(q: FittedQ, log: FQEInputs, seed: int) -> tuple[Tensor, Tensor]:
    """Return the first values and the TD errors by networks that never saw their episodes, as `q` may know its own."""
    first_values = q.first_values(log)
    td_errors = q.td_errors(log)
    if len(first_values) > 1:
        for half in (0, 1):
            is_held_out = log.episode % 2 == half
            other = FittedQ(log, q.actions, q.gamma, derive_seed(seed, half), (~is_held_out).nonzero()[:, 0])
            first_values[half::2] = other.first_values(log)[half::2]
            td_errors[is_held_out] = other.td_errors(log)[is_held_out]
    return first_values, td_errors


def _weights(q: FittedQ, log: FQEInputs) -> Array:
    """Find how much each transition's reward adds to the estimate, taking Q to be linear in its last hidden layer."""
    hidden = q.features(log.observation, log.action).double()
    centre = hidden.mean(0)
    variances, directions = torch.linalg.eigh((hidden - centre).T.cov(correction=0))
    count = max(1, q.actions)
    kept = variances.argsort(descending=True)[: max(0, MAX_FEATURES // count - 1)]
    kept = kept[variances[kept] > 1e-4 * variances.max().clamp(min=1e-8)]
    whitening = directions[:, kept] / variances[kept].sqrt()

    def features(observation: Tensor, action: Tensor) -> Tensor:
        white = (q.features(observation, action).double() - centre) @ whitening
        white = torch.cat([white, white.new_ones(len(white), 1)], 1)
        if not q.actions:
            return white
        return (torch.nn.functional.one_hot(action[:, 0], count)[:, :, None] * white[:, None]).flatten(1)

    chunks = torch.arange(len(log.reward)).split(CHUNK)
    size = count * (len(kept) + 1)
    bellman = RIDGE * len(log.reward) * torch.eye(size, dtype=torch.float64)
    for rows in chunks:
        now = features(log.observation[rows], log.action[rows])
        after = features(log.next_observation[rows], log.next_action[rows]) * ~log.terminal[rows, None]
        bellman += now.T @ (now - q.gamma * after)
    starts = zip(log.first_observation.split(CHUNK), log.first_action.split(CHUNK), strict=True)
    first = torch.stack([features(*start).sum(0) for start in starts]).sum(0) / len(log.first_observation)
    dual = torch.linalg.solve(bellman.T, first)
    return torch.cat([features(log.observation[rows], log.action[rows]) @ dual for rows in chunks]).numpy()

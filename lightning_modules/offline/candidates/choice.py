"""A candidate policy, and the choice among several."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from litpolicy.runtime.types import Json, Metrics
from litpolicy.tasks.policy.greedy import Policy

NO_ACTION = -1
SMALLEST_SHARE = 0.001  # of the first layer; an input with less is not listed as used


class Candidate(NamedTuple):
    """One of the policies. They are listed from the one that stays nearest to the log to the boldest.

    Attributes:
        name: The settings in which it differs from the others.
        loss: A validation metric. Only the candidates for which it is lowest are compared in the task.
    """

    name: str = ""
    loss: str = ""


class Choice(NamedTuple):
    """The candidate that acts, unless one action is taken everywhere in its place."""

    candidate: int = 0
    action: int = NO_ACTION

    def of(self, policy: Policy) -> Policy:
        """Return what acts, given the chosen candidate's policy."""
        return policy if self.action == NO_ACTION else policy.always(self.action)

    def describe(self, candidates: Sequence[Candidate], policy: Policy) -> Json:
        """Tell the report which policy acts, and on which inputs."""
        is_constant = self.action != NO_ACTION
        found: Json = {"takes_default_action": is_constant, "inputs": {} if is_constant else _input_shares(policy)}
        if len(candidates) > 1:
            found["candidate"] = candidates[self.candidate].name
        return found


def shortlist(candidates: Sequence[Candidate], means: Metrics) -> list[int]:
    """List the places of the candidates with the lowest validation loss. Of losses that are equal, the first counts."""
    best = min((candidate.loss for candidate in candidates), key=lambda loss: means.get(loss, math.inf))
    return [place for place, candidate in enumerate(candidates) if candidate.loss == best]


def _input_shares(policy: Policy) -> Metrics:
    """Give each input that a policy uses its share of the first layer's squared weights, largest first."""
    inputs = policy.spaces.observations
    first_weight, _ = policy.layers[0]
    sizes = np.square(first_weight).sum(0)
    shares = sizes / max(sizes.sum(), 1e-30)
    smallest = min(SMALLEST_SHARE, 0.1 / len(inputs))
    return {inputs[place]: float(shares[place]) for place in np.argsort(-shares) if shares[place] >= smallest}

"""The policies that an algorithm trains side by side, and which of them acts."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from litpolicy.data.decisions import Spaces
from litpolicy.runtime.networks import MLPs
from litpolicy.runtime.types import Json, Metrics
from litpolicy.tasks.policy.greedy import Policy

from .scalers import ObservationScaler

NO_ACTION = -1
SMALLEST_SHARE = 0.001  # of the first layer; an input with less is not listed as used


class Choice(NamedTuple):
    """The candidate that acts, unless one action is taken everywhere in its place."""

    candidate: int = 0
    action: int = NO_ACTION


@dataclass(frozen=True)
class CandidatePolicies:
    """The policies of an actor, one for each of its networks.

    Attributes:
        names: For each, the validation metric that says how good it is. Lower is better.
    """

    names: list[str]
    actor: MLPs
    scaler: ObservationScaler
    spaces: Spaces

    def best(self, means: Metrics) -> Choice:
        """Choose the candidate whose metric is lowest, or the first where there are none."""
        losses = [means.get(name, math.inf) for name in self.names]
        return Choice(losses.index(min(losses)))

    def policy(self, choice: Choice) -> Policy:
        """Copy the chosen policy as it is now."""
        policy = Policy.of(self.actor, choice.candidate, self.scaler.mean, self.scaler.std, self.spaces)
        return policy if choice.action == NO_ACTION else policy.always(choice.action)

    def describe(self, choice: Choice) -> Json:
        """Tell the report which policy acts, and on which inputs."""
        is_constant = choice.action != NO_ACTION
        found: Json = {
            "takes_default_action": is_constant,
            "inputs": {} if is_constant else self._input_shares(choice.candidate),
        }
        if len(self.names) > 1:
            found["candidate"] = self.names[choice.candidate].rpartition("/")[2]
        return found

    def _input_shares(self, candidate: int) -> Metrics:
        """Give each input that a policy uses its share of the first layer's squared weights, largest first."""
        inputs = self.spaces.observations
        sizes = self.actor.weights[0][candidate].detach().square().sum(1).cpu().numpy()
        shares = sizes / max(sizes.sum(), 1e-30)
        smallest = min(SMALLEST_SHARE, 0.1 / len(inputs))
        return {inputs[place]: float(shares[place]) for place in np.argsort(-shares) if shares[place] >= smallest}

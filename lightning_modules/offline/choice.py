"""Which of an algorithm's policies acts: the candidate that validation prefers, or else the task's default action."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from litpolicy.data.decisions import Evaluation
from litpolicy.datamodules.offline import OfflineData
from litpolicy.runtime.networks import MLPs
from litpolicy.runtime.types import Json, Metrics

KEY = "choice"  # in the state dict
NO_ACTION = -1
SMALLEST_SHARE = 0.001  # of the first layer; an input with less is not listed as used


def first_choice() -> Tensor:
    """Return the candidate and the overriding action from before any validation."""
    return torch.tensor([0, NO_ACTION])


def choose(
    choice: Tensor, candidates: list[str], means: Metrics, data: OfflineData, validate: Callable[[], Evaluation]
) -> Evaluation:
    """Set `choice` to the candidate with the lowest mean, or to the default action unless that is convincing.

    `validate` runs whatever `choice` says. The validation of the final choice is returned.
    """
    losses = [means.get(name, math.inf) for name in candidates]
    choice.copy_(torch.tensor([losses.index(min(losses)), NO_ACTION]))
    evaluation = validate()
    if data.default_action is None or data.is_convincing(evaluation.metrics, len(candidates)):
        return evaluation
    choice[1] = data.default_action
    default = validate()
    default.metrics["evidence"] = evaluation.metrics["evidence"]
    return default


def describe(choice: Tensor, candidates: list[str], actor: MLPs, observations: list[str]) -> Json:
    """Tell the report which policy acts, and on which inputs."""
    candidate, action = choice.tolist()
    found: Json = {"takes_default_action": action != NO_ACTION, "inputs": {}}
    if action == NO_ACTION:
        found["inputs"] = _input_shares(actor, candidate, observations)
    if len(candidates) > 1:
        found["candidate"] = candidates[candidate].rpartition("/")[2]
    return found


def _input_shares(network: MLPs, index: int, names: list[str]) -> Metrics:
    """Give each input that a network uses its share of the first layer's squared weights, largest first."""
    sizes = network.weights[0][index].detach().square().sum(1).cpu().numpy()
    shares = sizes / max(sizes.sum(), 1e-30)
    smallest = min(SMALLEST_SHARE, 0.1 / len(names))
    return {names[place]: float(shares[place]) for place in np.argsort(-shares) if shares[place] >= smallest}

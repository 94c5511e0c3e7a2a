"""Put observations, rewards and batches on the scales that networks learn from."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from litpolicy.data.decisions import OBSERVATION_CLIP, AllActions, Batch, Spaces, Transitions
from litpolicy.runtime.types import Metrics

RewardNormalisation = Literal["std", "standard", "returns", "minus_one", "none"]
RETURN_SPAN = 1000  # from the worst episode to the best, as in IQL's paper


class ObservationScaler(nn.Module):
    """Standardises observations by the training split's statistics."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean.float().clone())
        self.register_buffer("std", torch.where(std > 1e-6 * mean.abs(), std, 1.0).float())

    def forward(self, observation: Tensor) -> Tensor:
        """Standardise and clip observations (..., size)."""
        return (observation - self.mean).div_(self.std).clamp_(-OBSERVATION_CLIP, OBSERVATION_CLIP)


@dataclass(frozen=True)
class RewardScaler:
    """Shifts and scales rewards, so that advantages have a useful size whatever their unit.

    Attributes:
        statistics: The training rewards' `mean`, `std` and absolute `max`, and the `range` of the episodes' returns.
    """

    statistics: Metrics
    shift: float
    scale: float

    @classmethod
    def of(cls, statistics: Metrics, normalisation: RewardNormalisation, scale: float | None = None) -> "RewardScaler":
        """Apply `model.reward_normalisation`. Most shift nothing: where episodes end, that changes the best policy."""
        shift, divisor = {
            "std": (0.0, statistics["std"]),
            "standard": (statistics["mean"], statistics["std"]),
            "returns": (0.0, statistics["range"] / RETURN_SPAN),
            "minus_one": (1.0, 1.0),
            "none": (0.0, 1.0),
        }[normalisation]
        return cls(statistics, shift, scale or 1 / (divisor or statistics["max"] or 1.0))

    def __call__(self, reward: Tensor) -> Tensor:
        """Normalise rewards, and flatten them."""
        return (reward.flatten() - self.shift) * self.scale

    @property
    def largest(self) -> float:
        """A bound on the size of a normalised training reward."""
        return (self.statistics["max"] + abs(self.shift)) * self.scale


def scale_batch(batch: Batch, spaces: Spaces, observations: ObservationScaler, rewards: RewardScaler) -> Transitions:
    """Standardise a batch's observations, normalise its rewards, and put its actions as `Spaces.unit` does.

    `AllActions` gives every action for each observation (batch, actions), and the rest for each pair of those.
    """
    state = observations(batch.observation)
    reward = rewards(batch.reward)
    if isinstance(batch, AllActions):
        rows, actions = batch.reward.shape
        following = batch.next_observation
        next_state = state[:1] if following is None else observations(following.flatten(0, 1))
        every_action = torch.arange(actions, device=reward.device).expand(rows, -1)
        return Transitions(state, every_action, reward, next_state, torch.full_like(reward, following is None))
    next_state = observations(batch.next_observation)
    terminal = batch.terminal.view(-1).float()
    return Transitions(state, spaces.unit(batch.action), reward, next_state, terminal, batch.mask)

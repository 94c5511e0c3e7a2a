"""A group lasso on the inputs of a network, as a proximal step after each update."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from litpolicy.runtime.networks import MLPs

RAMP = 0.5  # the share of a run over which the penalty rises; inputs that matter only together need that time
RAMP_UPDATES = 1000  # for a run without an end
PAST_PENALTY = 1.5  # for an input from an earlier row, of which there are many and few matter


class InputSparsity:
    """Shrinks the weights that leave each input, and sets them to zero together.

    Adam divides each gradient by its own noise, so a step has the size of a test statistic. An input that is unrelated
    to the rewards has one of about √(batch / rows), by chance. A strength is a multiple of that, which makes it mean
    about the same for any table and any scale of rewards.

    Args:
        strengths: One for each pair of twin critics.
        batch_share: The share of the training rows in one update.
        is_past: For each number in an observation, whether it is from an earlier row.
        kept: The places of the numbers that are known to matter, which are not shrunk.
    """

    def __init__(
        self,
        strengths: Sequence[float],
        batch_share: float,
        is_past: list[bool],
        device: torch.device,
        kept: Sequence[int] = (),
    ) -> None:
        by_network = torch.tensor(strengths, device=device).repeat_interleave(2)
        penalties = [0.0 if place in kept else PAST_PENALTY if flag else 1.0 for place, flag in enumerate(is_past)]
        by_input = torch.tensor(penalties, device=device)
        statistic = by_network[:, None] * by_input * math.sqrt(min(batch_share, 1))
        self._thresholds = (statistic / (1 + statistic.square()).sqrt())[..., None]  # Adam's steps level off at 1

    @torch.no_grad()
    def shrink(self, critics: MLPs, others: Sequence[MLPs], lr: float) -> None:
        """Shrink the critics' first layer. The other networks lose the inputs that neither of their twins uses."""
        weight: Tensor = critics.weights[0][:, : self._thresholds.shape[1]]  # a continuous action is never dropped
        size = weight.square().mean(2, keepdim=True).sqrt_()
        factor = (1 - lr * self._thresholds / size.clamp_(min=1e-12)).clamp_(min=0)
        weight.mul_(factor)
        is_used = factor.unflatten(0, (-1, 2)).amax(1) > 0
        for network in others:  # which may be several for each pair of twins
            network.weights[0].unflatten(0, (-1, len(is_used))).mul_(is_used)


def ramp(update: int, total_updates: int | None) -> float:
    """Return the share of the full penalty at an update."""
    length = RAMP_UPDATES if total_updates is None else RAMP * total_updates
    return min(1.0, (update + 1) / length)

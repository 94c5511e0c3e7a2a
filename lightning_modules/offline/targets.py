"""Target networks, which follow their sources by Polyak averaging."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn

from litpolicy.runtime.networks import MLPs

Network = TypeVar("Network", bound=nn.Module)


def frozen_copy(network: Network) -> Network:
    """Copy a network as a target, which has no gradient and no dropout."""
    target = copy.deepcopy(network).requires_grad_(False)
    if isinstance(target, MLPs):
        target.dropout = 0.0
    return target


class PolyakAverage:
    """Moves targets towards their sources. It lists their weights once, which costs as much as a small update.

    Args:
        pairs: Each target with its source, on the device where they stay.
        tau: The share of the way that one step goes.
    """

    def __init__(self, pairs: list[tuple[nn.Module, nn.Module]], tau: float) -> None:
        self.targets: list[Tensor] = [weight for target, _ in pairs for weight in target.parameters()]
        self._sources = [weight for _, source in pairs for weight in source.parameters()]
        self._tau = tau

    def step(self, has_stepped: Tensor) -> None:
        """Move the targets, unless the optimiser has skipped its step. A GPU decides that without the host."""
        rate = self._tau * (bool(has_stepped) if has_stepped.is_cpu else has_stepped)
        with torch.no_grad():
            for target, source in zip(self.targets, self._sources, strict=True):
                target.lerp_(source, rate)

"""IQL's small networks."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn


class MLPs(nn.Module):
    """Several ReLU networks of one shape on one input, run together as batched products."""

    def __init__(self, count: int, sizes: list[int], dropout: float = 0.0) -> None:
        super().__init__()
        self.dropout = dropout
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for inputs, outputs in pairwise(sizes):
            bound = 1 / math.sqrt(inputs)  # as nn.Linear
            self.weights.append(torch.empty(count, inputs, outputs).uniform_(-bound, bound))
            self.biases.append(torch.empty(count, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        """(batch, inputs) -> (networks, batch, outputs), in fp32."""
        layers = list(zip(self.weights.parameters(), self.biases.parameters(), strict=True))
        x = x.expand(len(layers[0][0]), -1, -1)
        for weight, bias in layers[:-1]:
            x = torch.baddbmm(bias, x, weight).relu_()
            if self.training and self.dropout:
                x = dropout(x, self.dropout)
        weight, bias = layers[-1]
        with torch.autocast(x.device.type, enabled=False):  # an advantage is a small difference of large values
            return torch.baddbmm(bias, x.float(), weight)


def dropout(x: Tensor, rate: float) -> Tensor:
    """Dropout that on a CPU cuts each random word into four draws: drawing them is most of its cost there."""
    if x.device.type != "cpu":
        return nn.functional.dropout(x, rate)
    words = torch.empty(math.ceil(x.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
    keep = words.view(torch.int16)[: x.numel()].view_as(x) >= int(rate * 2**16) - 2**15
    return x * keep.to(x.dtype).div_(1 - rate)


class Scaler(nn.Module):
    """Standardises observations by the training split's statistics."""

    CLIP = 10.0  # deviations; one wild input must not decide the action
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean.float().clone())
        self.register_buffer("std", torch.where(std > 1e-6 * mean.abs(), std, 1.0).float())

    def forward(self, observation: Tensor) -> Tensor:
        """(..., size) -> (..., size)."""
        return (observation - self.mean).div_(self.std).clamp_(-self.CLIP, self.CLIP)

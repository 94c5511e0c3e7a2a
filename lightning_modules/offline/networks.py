"""IQL's small networks."""

import math
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from litpolicy.datamodules.offline import Spaces
from litpolicy.lm.kernels import products


class MLPs(nn.Module):
    """Several ReLU networks of one shape on one input, run together as batched products."""

    def __init__(self, count: int, sizes: list[int], dropout: float = 0.0) -> None:
        super().__init__()
        self.dropout = dropout
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        for inputs, outputs in pairwise(sizes):
            bound = 1 / math.sqrt(inputs)  # as nn.Linear
            self.weights.append(torch.empty(count, inputs, outputs).uniform_(-bound, bound))
            self.biases.append(torch.empty(count, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        """(batch, inputs) -> (networks, batch, outputs), in fp32."""
        layers: list[Any] = list(zip(self.weights._parameters.values(), self.biases._parameters.values(), strict=True))
        if products.USE_ONEDNN and products.suits(x, layers[-2][0][0]):  # which has no batched product
            return torch.stack([self._one(x, tensors) for tensors in zip(*chain(*layers), strict=True)])
        x = x.expand(len(layers[0][0]), -1, -1)
        for weight, bias in layers[:-1]:
            x = self._activate(torch.baddbmm(bias, x, weight))
        weight, bias = layers[-1]
        with torch.autocast(x.device.type, enabled=False):  # an advantage is a small difference of large values
            return torch.baddbmm(bias, x.float(), weight)

    def _one(self, x: Tensor, tensors: tuple[Tensor, ...]) -> Tensor:
        """One of the networks, from its weights and biases in turn."""
        for weight, bias in zip(tensors[:-2:2], tensors[1:-2:2], strict=True):
            x = self._activate(products.linear(x, weight, bias[0], transposed=True))
        return torch.addmm(tensors[-1], x, tensors[-2])

    def _activate(self, x: Tensor) -> Tensor:
        return dropout(x.relu_(), self.dropout) if self.training and self.dropout else x.relu_()


class Critics(MLPs):
    """Twin Q. Each has an output for every discrete action, or takes a continuous one as input."""

    def __init__(self, sizes: list[int], spaces: Spaces, dropout: float) -> None:
        count = len(spaces.actions)
        super().__init__(2, [*sizes, count] if spaces.discrete else [sizes[0] + count, *sizes[1:], 1], dropout)
        self.discrete = spaces.discrete

    def of(self, state: Tensor, action: Tensor) -> Tensor:
        """(2, batch), for actions as `Spaces.unit` gives them."""
        values: Tensor = self(state if self.discrete else torch.cat([state, action], 1))
        return (values.gather(2, action.expand(2, -1, -1)) if self.discrete else values)[..., 0]


class Actor(MLPs):
    """Categorical, or Gaussian with a mean within the bounds and a deviation that does not depend on the state."""

    def __init__(self, sizes: list[int], spaces: Spaces, dropout: float = 0.0) -> None:
        super().__init__(1, [*sizes, len(spaces.actions)], dropout)
        self.log_std = None if spaces.discrete else nn.Parameter(torch.zeros(len(spaces.actions)))

    def judge(self, state: Tensor, action: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each action's log-probability (batch,), and how often the greedy one agrees with it."""
        output = self(state)[0]
        if self.log_std is None:
            logits = output if mask is None else output.masked_fill(~mask, -torch.inf)
            return logits.log_softmax(1).gather(1, action)[:, 0], (logits.argmax(1) == action[:, 0]).float().mean()
        error = action - output.tanh()
        log_std = self.log_std.clamp(-5, 2)
        log_prob = -((error / log_std.exp()).square() / 2 + log_std + math.log(math.tau) / 2).sum(1)
        return log_prob, (error.abs() < 0.2).float().mean()  # within a tenth of the range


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

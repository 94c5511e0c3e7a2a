"""The small networks of offline algorithms."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from litpolicy.data.decisions import Spaces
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
        """Run all the networks: (batch, inputs) -> (networks, batch, outputs), in fp32."""
        weights: list[Tensor] = list(self.weights.parameters(recurse=False))
        biases: list[Tensor] = list(self.biases.parameters(recurse=False))
        if products.USE_ONEDNN and products.suits(x, weights[-2][0]):  # oneDNN has no batched product
            each = zip(_by_network(weights), _by_network(biases), strict=True)
            return torch.stack([self._one(x, own_weights, own_biases) for own_weights, own_biases in each])
        x = x.expand(len(weights[0]), -1, -1)
        for weight, bias in zip(weights[:-1], biases[:-1], strict=True):
            x = self._activate(torch.baddbmm(bias, x, weight))
        with torch.autocast(x.device.type, enabled=False):  # an advantage is a small difference of large values
            return torch.baddbmm(biases[-1], x.float(), weights[-1])

    def _one(self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> Tensor:
        """Run one of the networks."""
        for weight, bias in zip(weights[:-1], biases[:-1], strict=True):
            x = self._activate(products.linear(x, weight, bias[0], transposed=True))
        return torch.addmm(biases[-1], x, weights[-1])

    def _activate(self, x: Tensor) -> Tensor:
        return dropout(x.relu_(), self.dropout) if self.training and self.dropout else x.relu_()


def _by_network(layers: list[Tensor]) -> list[tuple[Tensor, ...]]:
    """Take stacked layers apart into the layers of each network."""
    return list(zip(*(layer.unbind() for layer in layers), strict=True))


class Critics(MLPs):
    """Pairs of twin Q. Each has an output for every discrete action, or takes a continuous one as input."""

    def __init__(self, sizes: list[int], spaces: Spaces, dropout: float, pairs: int = 1) -> None:
        count = len(spaces.actions)
        super().__init__(2 * pairs, [*sizes, count] if spaces.discrete else [sizes[0] + count, *sizes[1:], 1], dropout)
        self.discrete = spaces.discrete

    def of(self, state: Tensor, action: Tensor) -> Tensor:
        """Return each network's values (networks, batch), for actions as `Spaces.unit` gives them.

        Several discrete actions for each state (batch, n) give (networks, batch × n).
        """
        if self.discrete:
            outputs = self(state)
            values: Tensor = outputs.gather(2, action.expand(len(outputs), -1, -1))
        else:
            values = self(torch.cat([state, action], 1))
        return values.flatten(1)


class Actor(MLPs):
    """Policies: categorical, or Gaussian with a mean within the bounds and a deviation that ignores the state."""

    def __init__(self, sizes: list[int], spaces: Spaces, dropout: float = 0.0, count: int = 1) -> None:
        super().__init__(count, [*sizes, len(spaces.actions)], dropout)
        self.log_std = None if spaces.discrete else nn.Parameter(torch.zeros(count * len(spaces.actions)))

    def log_prob(self, state: Tensor, action: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return each action's log-probability (batch,), and how often the greedy one agrees with it."""
        log_probs, agreement = self.log_probs(state, action, mask)
        return log_probs[0], agreement

    def log_probs(self, state: Tensor, action: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Do the same for each of the policies, in the shape of `Critics.of`."""
        output = self(state)
        if self.log_std is None:
            logits = output if mask is None else output.masked_fill(~mask, -torch.inf)
            agrees = logits.argmax(2) == action[:, 0]
            log_prob = logits.log_softmax(2).gather(2, action.expand(len(output), -1, -1))
            return log_prob.flatten(1), agrees.float().mean()
        error = action - output.tanh()
        log_std = self.log_std.clamp(-5, 2).view(len(output), 1, -1)
        log_prob = -((error / log_std.exp()).square() / 2 + log_std + math.log(math.tau) / 2).sum(2)
        return log_prob, (error.abs() < 0.2).float().mean()  # within a tenth of the range


def dropout(x: Tensor, rate: float) -> Tensor:
    """Apply dropout. On a CPU each random word is cut into four draws, since drawing is most of the cost there."""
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
        """Standardise and clip observations (..., size)."""
        return (observation - self.mean).div_(self.std).clamp_(-self.CLIP, self.CLIP)

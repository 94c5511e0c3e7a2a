"""The small network behind offline algorithms, fitted Q evaluation and the models of one-step logs."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from .machine import products

Layer = tuple[Tensor, Tensor]  # weights (networks, inputs, outputs) and biases (networks, 1, outputs)
Product = Callable[[Tensor, Tensor, Tensor], Tensor]  # a bias, plus an input times a weight


def uniform_layers(count: int, sizes: list[int]) -> list[Layer]:
    """Draw the layers of `count` networks from the distribution that `nn.Linear` uses."""
    layers = []
    for inputs, outputs in pairwise(sizes):
        bound = 1 / math.sqrt(inputs)
        weight = torch.empty(count, inputs, outputs).uniform_(-bound, bound)
        layers.append((weight, torch.empty(count, 1, outputs).uniform_(-bound, bound)))
    return layers


class MLPs(nn.Module):
    """Several multilayer perceptrons of one shape on one input, run together as batched products.

    Args:
        count: The number of networks.
        sizes: The width of the input, of each hidden layer, and of the output.
        dropout: The share of each hidden layer that is dropped in training.
        activation: Follows each hidden layer, and may work in place.
        initializer: Makes the first weights from `count` and `sizes`.
    """

    def __init__(
        self,
        count: int,
        sizes: list[int],
        dropout: float = 0.0,
        *,
        activation: Callable[[Tensor], Tensor] = torch.relu_,
        initializer: Callable[[int, list[int]], list[Layer]] = uniform_layers,
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.activation = activation
        weights, biases = zip(*initializer(count, sizes), strict=True)
        self.weights = nn.ParameterList(weights)
        self.biases = nn.ParameterList(biases)

    def forward(self, x: Tensor) -> Tensor:
        """Run all the networks: (batch, inputs) -> (networks, batch, outputs), in fp32."""
        weights, biases = self._layers()
        if products.LIBRARY == "onednn" and products.suits(x, weights[-2][0]):  # oneDNN has no batched product
            each = zip(_by_network(weights), _by_network(biases), strict=True)
            return torch.stack([self._one(x, *layers, _onednn_product) for layers in each])
        x = self._hidden(x.expand(len(weights[0]), -1, -1), weights, biases, torch.baddbmm)
        with torch.autocast(x.device.type, enabled=False):  # an advantage is a small difference of large values
            return torch.baddbmm(biases[-1], x.float(), weights[-1])

    def forward_one(self, x: Tensor, index: int = 0) -> Tensor:
        """Run one of the networks: (batch, inputs) -> (batch, outputs)."""
        return self._one(x, *self._layers_of(index), torch.addmm)

    def features(self, x: Tensor, index: int = 0) -> Tensor:
        """Return one network's last hidden layer (batch, width), of which its outputs are a linear function."""
        return self._hidden(x, *self._layers_of(index), torch.addmm)

    @torch.no_grad()
    def move_towards(self, other: "MLPs", rate: float) -> None:
        """Move every weight a share of the way to another's, as a target network or a running average does."""
        for own, others in zip(self._layers(), other._layers(), strict=True):
            for weight, goal in zip(own, others, strict=True):
                weight.lerp_(goal, rate)

    def _layers(self) -> tuple[list[Tensor], list[Tensor]]:
        return list(self.weights.parameters(recurse=False)), list(self.biases.parameters(recurse=False))

    def _layers_of(self, index: int) -> tuple[list[Tensor], list[Tensor]]:
        weights, biases = self._layers()
        return [weight[index] for weight in weights], [bias[index] for bias in biases]

    def _one(self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], product: Product) -> Tensor:
        return torch.addmm(biases[-1], self._hidden(x, weights, biases, product), weights[-1])

    def _hidden(self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], product: Product) -> Tensor:
        for weight, bias in zip(weights[:-1], biases[:-1], strict=True):
            x = self.activation(product(bias, x, weight))
            if self.training and self.dropout:
                x = dropout(x, self.dropout)
        return x


def _onednn_product(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return products.linear(x, weight, bias[0], transposed=True)


def _by_network(layers: list[Tensor]) -> list[tuple[Tensor, ...]]:
    """Take stacked layers apart into the layers of each network."""
    return list(zip(*(layer.unbind() for layer in layers), strict=True))


def dropout(x: Tensor, rate: float) -> Tensor:
    """Apply dropout. On a CPU each random word is cut into four draws, since drawing is most of the cost there."""
    if x.device.type != "cpu":
        return nn.functional.dropout(x, rate)
    words = torch.empty(math.ceil(x.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
    keep = words.view(torch.int16)[: x.numel()].view_as(x) >= int(rate * 2**16) - 2**15
    return x * keep.to(x.dtype).div_(1 - rate)

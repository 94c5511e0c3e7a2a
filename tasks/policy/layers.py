"""A multilayer perceptron in NumPy, which answers for one observation several times faster than torch."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag

from litpolicy.runtime.networks import MLPs

Floats = NDArray[np.float32]
Layers = list[tuple[Floats, Floats]]  # each linear layer's weight (outputs, inputs) and bias, with ReLU between them


def copy_layers(networks: MLPs, index: int) -> Layers:
    """Copy one of some networks."""
    return [
        (weight[index].detach().T.cpu().numpy().copy(), bias[index, 0].detach().cpu().numpy().copy())
        for weight, bias in zip(networks.weights, networks.biases, strict=True)
    ]


def run_layers(layers: Layers, x: Floats) -> Floats:
    """Map inputs (..., size) to outputs."""
    for weight, bias in layers[:-1]:
        x = np.maximum(x @ weight.T + bias, 0)
    weight, bias = layers[-1]
    return x @ weight.T + bias


def weighted_sum(networks: Sequence[Layers], factors: Sequence[float]) -> Layers:
    """Join networks of one depth into a wider one, whose output is the sum of theirs, each times its factor."""
    first, *middle, last = zip(*networks, strict=True)
    joined = [(np.concatenate([weight for weight, _ in first]), np.concatenate([bias for _, bias in first]))]
    for layer in middle:
        joined.append((block_diag(*(weight for weight, _ in layer)), np.concatenate([bias for _, bias in layer])))
    weights = [factor * weight for factor, (weight, _) in zip(factors, last, strict=True)]
    biases = [factor * bias for factor, (_, bias) in zip(factors, last, strict=True)]
    return [*joined, (np.concatenate(weights, axis=1), np.sum(biases, axis=0))]

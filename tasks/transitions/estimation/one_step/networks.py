"""Small networks, one for each fold, that are trained together and stopped by their out-of-fold loss."""

import copy
import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from litpolicy.runtime.networks import Layer, MLPs
from litpolicy.runtime.types import Array

from .regression import FOLDS, CrossFit, Predictor, Regression

WIDTH = 32
BATCH = 256
LR = 1e-2
AVERAGING = 0.02  # how far the averaged weights, which are the ones that are used, move in each update
SPARSITY = 0.1  # the group lasso on each input, in standard errors of a gradient
MAX_UPDATES = 3000
CHECK_EVERY = 100
PATIENCE = 4  # checks
CHUNK = 65_536  # rows in one pass

Loss = Callable[[Tensor, Tensor], Tensor]  # from outputs (folds, rows, actions) and row numbers to (folds, rows)


def fit_network(regression: Regression) -> CrossFit:
    """Fit the targets by least squares."""
    unit = math.sqrt(regression.error(np.zeros(len(regression.x)))) or 1.0
    target = torch.tensor(regression.target / unit, dtype=torch.float32)
    action = torch.tensor(regression.action)

    def loss(output: Tensor, rows: Tensor) -> Tensor:
        return (_of_action(output, action, rows) - target.index_select(0, rows)).square() / 2

    networks = _train(regression, loss, torch.zeros(regression.actions))
    out_of_fold = np.zeros(len(regression.x))
    for fold in range(FOLDS):
        rows = np.flatnonzero(regression.fold == fold)
        output = _in_chunks(partial(networks.forward_one, index=fold), regression.x[rows])
        out_of_fold[rows] = unit * output[np.arange(len(rows)), regression.action[rows]]
    return CrossFit(lambda x: unit * _mean_output(networks, x), out_of_fold)


def fit_classifier(regression: Regression) -> Predictor:
    """Fit the logits of the actions by maximum likelihood. The targets are not read."""
    action = torch.tensor(regression.action)

    def loss(output: Tensor, rows: Tensor) -> Tensor:
        return output.logsumexp(2) - _of_action(output, action, rows)

    networks = _train(regression, loss, (action.bincount(minlength=regression.actions) + 0.5).log())
    return partial(_mean_output, networks)


def _of_action(output: Tensor, action: Tensor, rows: Tensor) -> Tensor:
    """Pick each row's output for its logged action: (folds, rows, actions) -> (folds, rows)."""
    return output.gather(2, action.index_select(0, rows).view(1, -1, 1).expand(len(output), -1, -1)).squeeze(2)


def _mean_output(networks: MLPs, x: Array) -> Array:
    return _in_chunks(lambda chunk: networks(chunk).mean(0), x)


def _in_chunks(network: Callable[[Tensor], Tensor], x: Array) -> Array:
    chunks = torch.tensor(x, dtype=torch.float32).split(CHUNK)
    return torch.cat([network(chunk) for chunk in chunks]).double().numpy()


def _constant_networks(size: int, output: Tensor, generator: torch.Generator) -> MLPs:
    """Make a network for each fold, which begins by giving one `output` for every row."""

    def layers(count: int, sizes: list[int]) -> list[Layer]:
        hidden = [
            (torch.randn(count, inputs, width, generator=generator) / math.sqrt(inputs), torch.zeros(count, 1, width))
            for inputs, width in pairwise(sizes[:-1])
        ]
        return [*hidden, (torch.zeros(count, *sizes[-2:]), output.repeat(count, 1, 1))]

    return MLPs(FOLDS, [size, WIDTH, WIDTH, len(output)], activation=torch.nn.functional.silu, initializer=layers)


def _train(regression: Regression, loss: Loss, first_output: Tensor) -> MLPs:
    """Return the networks with the averaged weights at which the out-of-fold loss was lowest."""
    generator = torch.Generator().manual_seed(regression.seed)
    x = torch.tensor(regression.x, dtype=torch.float32)
    fitted = torch.tensor(regression.weight * regression.is_fitted, dtype=torch.float32)
    held_out = torch.tensor(regression.weight * ~regression.is_fitted, dtype=torch.float32)
    checked = torch.randperm(len(x), generator=generator)[:CHUNK]
    penalty = SPARSITY / math.sqrt(len(x))
    networks = _constant_networks(x.shape[1], first_output, generator)
    first_weight, *later_weights = networks.weights
    averaged = copy.deepcopy(networks).requires_grad_(False)
    optimizer = torch.optim.Adam(networks.parameters(), LR, fused=True)
    best = averaged
    best_loss = math.inf
    best_update = 0
    for update in range(MAX_UPDATES + 1):
        if update % CHECK_EVERY == 0:
            out_of_fold_loss = float((held_out[:, checked] * loss(averaged(x[checked]), checked)).sum())
            if out_of_fold_loss < best_loss:
                best = copy.deepcopy(averaged)
                best_loss = out_of_fold_loss
                best_update = update
            elif update >= best_update + PATIENCE * CHECK_EVERY:
                break
        rows = torch.randint(len(x), (BATCH,), generator=generator)
        data_loss = (fitted.index_select(1, rows) * loss(networks(x.index_select(0, rows)), rows)).mean(1).sum()
        decay = sum(weight.square().sum() for weight in later_weights) / 20
        torch.autograd.backward(data_loss + penalty * (first_weight.norm(dim=2).sum() + decay))
        optimizer.step()
        optimizer.zero_grad()
        averaged.move_towards(networks, AVERAGING)
    return best

"""Small networks, one for each fold, that are trained together and stopped by their out-of-fold loss."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from litpolicy.runtime.types import Array

from .folds import FOLDS, Fit, Predictor, Problem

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


def fit_network(problem: Problem) -> Fit:
    """Fit the targets by least squares."""
    unit = math.sqrt(problem.error(np.zeros(len(problem.x)))) or 1.0
    target = torch.tensor(problem.target / unit, dtype=torch.float32)
    action = torch.tensor(problem.action)

    def loss(output: Tensor, rows: Tensor) -> Tensor:
        return (output[:, torch.arange(len(rows)), action[rows]] - target[rows]).square() / 2

    weights = _train(problem, loss, torch.zeros(problem.actions))
    out_of_fold = np.zeros(len(problem.x))
    for fold in range(FOLDS):
        rows = np.flatnonzero(problem.fold == fold)
        output = _mean_output([weight[fold : fold + 1] for weight in weights], problem.x[rows])
        out_of_fold[rows] = unit * output[np.arange(len(rows)), problem.action[rows]]
    return Fit(lambda x: unit * _mean_output(weights, x), out_of_fold)


def fit_classifier(problem: Problem) -> Predictor:
    """Fit the logits of the actions by maximum likelihood. The targets are not read."""
    action = torch.tensor(problem.action)

    def loss(output: Tensor, rows: Tensor) -> Tensor:
        return output.logsumexp(2) - output[:, torch.arange(len(rows)), action[rows]]

    weights = _train(problem, loss, (action.bincount(minlength=problem.actions) + 0.5).log())
    return lambda x: _mean_output(weights, x)


def _forward(weights: list[Tensor], x: Tensor) -> Tensor:
    """Run every fold's network: (rows, size) -> (folds, rows, actions)."""
    x = x.expand(len(weights[0]), -1, -1)
    for index in range(0, len(weights), 2):
        x = torch.baddbmm(weights[index + 1], torch.nn.functional.silu(x) if index else x, weights[index])
    return x


def _mean_output(weights: list[Tensor], x: Array) -> Array:
    chunks = torch.tensor(x, dtype=torch.float32).split(CHUNK)
    return torch.cat([_forward(weights, chunk).mean(0) for chunk in chunks]).double().numpy()


def _starting_weights(size: int, output: Tensor, generator: torch.Generator) -> list[Tensor]:
    """Make the weights and biases of networks that begin by giving one `output` for every row."""
    weights = []
    for inputs, outputs in pairwise((size, WIDTH, WIDTH)):
        weights.append(torch.randn(FOLDS, inputs, outputs, generator=generator) / math.sqrt(inputs))
        weights.append(torch.zeros(FOLDS, 1, outputs))
    return [*weights, torch.zeros(FOLDS, WIDTH, len(output)), output.repeat(FOLDS, 1, 1)]


def _train(problem: Problem, loss: Loss, first_output: Tensor) -> list[Tensor]:
    """Return the averaged weights at which the out-of-fold loss was lowest."""
    generator = torch.Generator().manual_seed(problem.seed)
    x = torch.tensor(problem.x, dtype=torch.float32)
    fitted = torch.tensor(problem.weight * problem.is_fitted, dtype=torch.float32)
    held_out = torch.tensor(problem.weight * ~problem.is_fitted, dtype=torch.float32)
    checked = torch.randperm(len(x), generator=generator)[:CHUNK]
    penalty = SPARSITY / math.sqrt(len(x))
    weights = [weight.requires_grad_() for weight in _starting_weights(x.shape[1], first_output, generator)]
    averaged = [weight.detach().clone() for weight in weights]
    optimizer = torch.optim.Adam(weights, LR, fused=True)
    best = averaged
    best_loss = math.inf
    best_update = 0
    for update in range(MAX_UPDATES + 1):
        if update % CHECK_EVERY == 0:
            out_of_fold_loss = float((held_out[:, checked] * loss(_forward(averaged, x[checked]), checked)).sum())
            if out_of_fold_loss < best_loss:
                best = [weight.clone() for weight in averaged]
                best_loss = out_of_fold_loss
                best_update = update
            elif update >= best_update + PATIENCE * CHECK_EVERY:
                break
        rows = torch.randint(len(x), (BATCH,), generator=generator)
        data_loss = (fitted[:, rows] * loss(_forward(weights, x[rows]), rows)).mean(1).sum()
        decay = sum(weight.square().sum() for weight in weights[2::2]) / 20
        torch.autograd.backward(data_loss + penalty * (weights[0].norm(dim=2).sum() + decay))
        optimizer.step()
        optimizer.zero_grad()
        for mean, weight in zip(averaged, weights, strict=True):
            mean.lerp_(weight.detach(), AVERAGING)
    return best

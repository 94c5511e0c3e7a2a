"""A baseline: a regularised logistic model, which bets where its probability beats the cost."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from litpolicy.runtime.types import Array
from litpolicy.tasks.market.market import Market
from litpolicy.tasks.market.prepared import PreparedMarket
from litpolicy.tasks.market.series.states import States
from litpolicy.tasks.market.simulator import Trader

LASSO = (1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 6.0)  # in standard errors of a gradient that is due to chance
RIDGE = (1e-3, 1e-2, 1e-1, 1.0, 10.0)
MAX_CELLS = 1 << 25  # of a split's features; a larger split is sampled evenly
ITERATIONS = 150
_FREE = 2  # the intercept and the market's own log odds are not penalised


def logistic_trader(prepared: PreparedMarket) -> Trader:
    """Fit on the `train` rows, choose the penalty on the `val` rows, and return the trader for the `test` rows."""
    market, rules, states = prepared.market, prepared.settings.rules, prepared.states
    train = prepared.ready_rows("train")
    if "val" in prepared.splits:
        val = prepared.ready_rows("val")
    else:
        train, val = np.split(train, [len(train) * 4 // 5])
    width = states.features(train[:1]).shape[1] + _FREE
    limit = max(1000, MAX_CELLS // width)
    train = train[:: math.ceil(len(train) / limit)]
    val = val[:: math.ceil(len(val) / limit)]

    design = _standardiser(market, states, train)
    weights = fit_logistic(design(train), torch.from_numpy(market.outcome[train] > 0).float())
    signs = torch.from_numpy(market.outcome[val]).float()[:, None]
    best = weights[:, torch.nn.functional.softplus(-signs * (design(val) @ weights)).mean(0).argmin()]

    test = prepared.ready_rows("test")
    parts = np.array_split(test, math.ceil(len(test) / limit))
    probability = torch.cat([design(part) @ best for part in parts]).sigmoid().numpy()
    up_margin = probability - rules.cost(market.up_ask[test])
    down_margin = 1 - probability - rules.cost(market.down_ask[test])
    up, down = (rules.actions.index((side, max(rules.stakes))) for side in ("up", "down"))
    action = np.zeros(len(market), np.int64)
    action[test] = np.where(up_margin > down_margin, up, down)
    action[test[np.maximum(up_margin, down_margin) <= 0]] = 0
    return lambda row, account: int(action[row])


def fit_logistic(design: Tensor, is_up: Tensor) -> Tensor:
    """Fit one model for each penalty (inputs, models): each lasso, each ridge, and each lasso's inputs refitted."""
    rows, width = design.shape
    penalised = (torch.arange(width) >= _FREE).float()[:, None]
    lasso = penalised * torch.tensor([*LASSO, *[0.0] * len(RIDGE)]) * 0.5 / math.sqrt(rows)
    ridge = penalised * torch.tensor([*[0.0] * len(LASSO), *RIDGE])
    step = 4 / _largest_eigenvalue(design)
    weights = _descend(design, is_up, torch.zeros_like(lasso), step, lasso, ridge)
    # The lasso shrinks what it keeps, and a probability that is too timid seldom beats a cost.
    chosen = weights[:, : len(LASSO)]
    left_out = torch.where(chosen == 0, math.inf, 0.0)
    refitted = _descend(design, is_up, chosen, step, left_out, penalised * RIDGE[0])
    return torch.cat([weights, refitted], 1)


def _descend(design: Tensor, is_up: Tensor, weights: Tensor, step: float, lasso: Tensor, ridge: Tensor) -> Tensor:
    """Minimise the penalised log loss by accelerated proximal gradient descent (FISTA)."""
    ahead = weights
    for iteration in range(ITERATIONS):
        residual = (design @ ahead).sigmoid_().sub_(is_up[:, None])
        moved = ahead - step * (residual.T @ design).T / len(design)
        moved = moved.sign() * (moved.abs() - step * lasso).clamp(min=0) / (1 + step * ridge)
        change = moved - weights
        ahead = moved + change * iteration / (iteration + 3)
        weights = moved
        if change.abs().max() < 1e-5:
            break
    return weights


def _largest_eigenvalue(design: Tensor) -> float:
    """Bound the largest eigenvalue of the inputs' second moments, by power iteration."""
    vector = torch.linspace(1, 2, design.shape[1])
    for _ in range(20):
        vector = design @ (vector / vector.norm()) @ design / len(design)
    return 1.2 * float(vector.norm())


def _standardiser(market: Market, states: States, train: Array) -> Callable[[Array], Tensor]:
    """Return what makes the inputs of some rows: 1, the asks' log odds, and the state without the account."""

    def raw(rows: Array) -> Tensor:
        log_odds = np.log(market.up_ask[rows] / market.down_ask[rows])
        return torch.from_numpy(np.column_stack([log_odds.astype(np.float32), states.features(rows)]))

    std, mean = torch.std_mean(raw(train), 0)
    std = torch.where(std > 1e-6 * mean.abs(), std, math.inf)

    def design(rows: Array) -> Tensor:
        return torch.nn.functional.pad(raw(rows).sub_(mean).div_(std).clamp_(-10, 10), (1, 0), value=1.0)

    return design

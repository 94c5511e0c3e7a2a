"""A baseline: a regularised logistic model, which bets where its probability beats the cost."""

import math
import warnings
from collections.abc import Callable

import numpy as np

from litpolicy.runtime.types import Array
from litpolicy.tasks.market.prepared import PreparedMarket
from litpolicy.tasks.market.simulator import Trader

LASSO = (6.0, 4.0, 3.0, 2.5, 2.0, 1.5, 1.0)  # in standard errors of a gradient that is due to chance
RIDGE = (1e-3, 1e-2, 1e-1, 1.0, 10.0)
MAX_CELLS = 1 << 25  # of a split's features; a larger split is sampled evenly
_FREE = 2  # the intercept and the market's own log odds come first, and no penalty is chosen for them


def logistic_trader(prepared: PreparedMarket) -> Trader:
    """Fit on the `train` rows, choose the penalty on the `val` rows, and return the trader for the `test` rows."""
    market, rules = prepared.market, prepared.settings.rules
    train = prepared.ready_rows("train")
    if "val" in prepared.splits:
        val = prepared.ready_rows("val")
    else:
        train, val = np.split(train, [len(train) * 4 // 5])
    width = prepared.states.features(train[:1]).shape[1] + _FREE
    limit = max(1000, MAX_CELLS // width)
    train = train[:: math.ceil(len(train) / limit)]
    val = val[:: math.ceil(len(val) / limit)]

    design = _standardiser(prepared, train)
    models = fit_logistic(design(train), market.outcome[train] > 0)
    losses = np.logaddexp(0, -market.outcome[val, None] * (design(val) @ models.T)).mean(0, dtype=np.float64)
    best = models[losses.argmin()]

    test = prepared.ready_rows("test")
    parts = np.array_split(test, math.ceil(len(test) / limit))
    probability = _sigmoid(np.concatenate([design(part) @ best for part in parts]))
    up_margin = probability - rules.cost(market.up_ask[test])
    down_margin = 1 - probability - rules.cost(market.down_ask[test])
    up, down = (rules.actions.index((side, max(rules.stakes))) for side in ("up", "down"))
    action = np.zeros(len(market), np.int64)
    action[test] = np.where(up_margin > down_margin, up, down)
    action[test[np.maximum(up_margin, down_margin) <= 0]] = 0
    return lambda row, account: int(action[row])


def fit_logistic(design: Array, is_up: Array) -> Array:
    """Fit the weights (models, inputs) of each lasso, each ridge, and each lasso's inputs refitted.

    A penalised model is one Newton step from the model of the asks alone. That is least squares, which gives all the
    penalties from one pass over the rows, and is close to the minimum of the log loss while an edge is small.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import lasso_path, ridge_regression

    rows, width = design.shape
    if is_up.all() or not is_up.any():
        return np.eye(1, width, dtype=np.float32) * math.log((is_up.sum() + 1) / ((~is_up).sum() + 1))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # validation judges each model
        of_the_asks = _fit_on(design, is_up, np.zeros(width - _FREE, bool))
        probability = _sigmoid(design @ of_the_asks).clip(1e-3, 1 - 1e-3)
        scale = np.sqrt(probability * (1 - probability))
        inputs, target = design[:, _FREE:] * scale[:, None], (is_up - probability) / scale
        lassos = lasso_path(inputs, target, alphas=np.array(LASSO) * 0.5 / math.sqrt(rows))[1].T
        ridges = ridge_regression(inputs, np.tile(target[:, None], len(RIDGE)), alpha=rows * np.array(RIDGE))
        # The lasso shrinks what it keeps, and a probability that is too timid seldom beats a cost.
        refitted = [_fit_on(design, is_up, lasso != 0) for lasso in lassos]
    steps = np.pad(np.concatenate([lassos, ridges]), ((0, 0), (_FREE, 0)))
    return np.concatenate([of_the_asks + steps, refitted], dtype=np.float32)


def _fit_on(design: Array, is_up: Array, is_kept: Array) -> Array:
    """Fit a logistic model with the weakest ridge, on the asks and the flagged inputs. The others get a weight of 0."""
    from sklearn.linear_model import LogisticRegression

    columns = np.flatnonzero([False, True, *is_kept])
    model = LogisticRegression(C=1 / (RIDGE[0] * len(design))).fit(design[:, columns], is_up)
    weights = np.zeros(design.shape[1], np.float32)
    weights[0] = model.intercept_[0]
    weights[columns] = model.coef_[0]
    return weights


def _sigmoid(log_odds: Array) -> Array:
    probability: Array = (1 + np.tanh(log_odds / 2)) / 2
    return probability


def _standardiser(prepared: PreparedMarket, train: Array) -> Callable[[Array], Array]:
    """Return what makes the inputs of some rows: 1, the asks' log odds, and the state without the account."""
    market = prepared.market

    def raw(rows: Array) -> Array:
        log_odds = np.log(market.up_ask[rows] / market.down_ask[rows]).astype(np.float32)
        return np.column_stack([np.ones_like(log_odds), log_odds, prepared.states.features(rows)])

    sample = raw(train)
    mean, std = sample.mean(0, dtype=np.float64), sample.std(0, dtype=np.float64)
    std[std <= 1e-6 * np.abs(mean)] = math.inf
    mean[0], std[0] = 0, 1

    def design(rows: Array) -> Array:
        inputs = raw(rows)
        inputs -= mean.astype(np.float32)
        inputs /= std.astype(np.float32)
        return inputs.clip(-10, 10, out=inputs)

    return design

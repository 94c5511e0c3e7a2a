"""Ridge regression for each action, on the inputs and on a few of their bends and products.

The actions share each term's penalty, so all the rows decide which terms count. scikit-learn's `ARDRegression` would
decide that from one action's rows at a time, which gives worse policies where there are many actions.
"""

from typing import NamedTuple

import numpy as np

from litpolicy.runtime.types import Array

from .regression import CrossFit, Regression

ROUNDS = 15
KNOTS = (-1.0, 0.0, 1.0)  # in deviations
BENT_INPUTS = 6
MAX_PRODUCTS = 12
CHANCE = 3.5  # deviations of a score; a term that scores less is not tried


class _Terms(NamedTuple):
    """What a model is linear in, beside the inputs and a constant."""

    bent: Array  # inputs, each with a hinge at every knot
    products: Array  # (2, count): pairs of inputs

    def of(self, x: Array) -> Array:
        hinges = [np.maximum(x[:, self.bent] - knot, 0) for knot in KNOTS]
        return np.column_stack([x, np.ones(len(x)), *hinges, x[:, self.products[0]] * x[:, self.products[1]]])


_NO_TERMS = _Terms(np.zeros(0, int), np.zeros((2, 0), int))


def fit_linear(regression: Regression) -> CrossFit:
    """Fit a line for each action, and again with the terms that its errors call for."""
    models = []
    out_of_fold = np.zeros(len(regression.x))
    for is_fitted in regression.is_fitted:
        groups = [np.flatnonzero(is_fitted & (regression.action == action)) for action in range(regression.actions)]
        plain = _NO_TERMS.of(regression.x)
        errors = regression.target - (plain * _relevance_ridge(regression, plain, groups)[regression.action]).sum(1)
        terms = _promising_terms(regression, errors, groups)
        design = terms.of(regression.x)
        coefficients = _relevance_ridge(regression, design, groups)
        out_of_fold[~is_fitted] = (design * coefficients[regression.action]).sum(1)[~is_fitted]
        models.append((terms, coefficients))
    return CrossFit(lambda x: np.mean([terms.of(x) @ weights.T for terms, weights in models], axis=0), out_of_fold)


def _promising_terms(regression: Regression, errors: Array, groups: list[Array]) -> _Terms:
    """Choose terms by a score test: the sum over the actions of their squared z-statistics against the errors."""
    size = regression.x.shape[1]
    products = np.zeros((size, size))
    bends = np.zeros((len(KNOTS), size))
    for rows in filter(len, groups):
        x = regression.x[rows]
        error = (regression.weight * errors)[rows, None]
        products += ((x * error).T @ x) ** 2 / (((x * error) ** 2).T @ x**2 + 1e-12)
        centred = x - x.mean(0)
        for index, knot in enumerate(KNOTS):
            hinge = np.maximum(x - knot, 0)
            hinge -= hinge.mean(0) + centred * (hinge * centred).sum(0) / ((centred**2).sum(0) + 1e-12)
            bends[index] += (hinge * error).sum(0) ** 2 / (((hinge * error) ** 2).sum(0) + 1e-12)
    threshold = len(groups) + CHANCE * np.sqrt(2 * len(groups))
    pairs = _best(np.triu(products, 1).ravel(), threshold, MAX_PRODUCTS)
    return _Terms(_best(bends.max(0), threshold, BENT_INPUTS), np.array(np.divmod(pairs, size)))


def _best(scores: Array, threshold: float, count: int) -> Array:
    best = np.argsort(-scores, kind="stable")[:count]
    return best[scores[best] > threshold]


def _relevance_ridge(regression: Regression, design: Array, groups: list[Array]) -> Array:
    """Solve for (actions, terms) coefficients. MacKay's evidence updates shrink a term that helps no action to 0."""
    noise = regression.error(np.zeros(len(design))) or 1.0
    gram = np.array([(design[rows].T * regression.weight[rows]) @ design[rows] for rows in groups]) / noise
    moment = np.array([(regression.weight * regression.target)[rows] @ design[rows] for rows in groups]) / noise
    variance = np.full(design.shape[1], noise / design.shape[1])
    for _ in range(ROUNDS):
        covariance = np.linalg.inv(gram + np.diag(1 / variance))
        coefficients: Array = np.einsum("aij,aj->ai", covariance, moment)
        determined = (1 - np.einsum("aii->ai", covariance) / variance).sum(0)
        variance = ((coefficients**2).sum(0) / determined.clip(1e-9)).clip(1e-10 * noise, 100 * noise)
    return coefficients

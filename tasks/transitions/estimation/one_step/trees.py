"""Gradient boosting with oblivious trees, which finds the thresholds and segments that a smooth model blurs.

All the actions share a tree's splits, and each has its own leaves. scikit-learn's boosting has one output, and where
there are many actions it needs more rows to find the same thresholds.
"""

from typing import NamedTuple

import numpy as np

from litpolicy.runtime.types import Array

from .regression import FOLDS, CrossFit, Regression

BINS = 64
DEPTH = 3
RATE = 0.15
MAX_ROUNDS = 150
PATIENCE = 8
LEAF_PRIOR = 20.0  # a leaf's value is shrunk as if it had this many more rows of 0
OWN_TREES_ROWS = 500  # an action with fewer has no trees of its own
SAMPLE = 12_000  # the rows that choose a tree's splits


class _Tree(NamedTuple):
    """A tree that makes the same split in all the nodes of a level."""

    splits: list[tuple[int, int]]  # an input, and the last bin that goes left
    values: Array  # (leaves, actions)


def fit_trees(regression: Regression) -> CrossFit:
    """Add a tree to each fold's model for as long as the out-of-fold error falls."""
    quantiles = np.quantile(regression.x, np.arange(1, BINS) / BINS, axis=0, method="lower")
    edges = [np.unique([column.min(), *cuts]) for column, cuts in zip(regression.x.T, quantiles.T, strict=True)]
    bins = _binned(regression.x, edges)
    random = np.random.default_rng(regression.seed)
    rows = np.arange(len(regression.x))
    prediction = np.zeros((FOLDS, len(rows)))
    out_of_fold = np.zeros(len(rows))
    trees: list[_Tree] = []
    kept = 0
    while len(trees) < FOLDS * min(MAX_ROUNDS, kept // FOLDS + PATIENCE):
        for fold, is_fitted in enumerate(regression.is_fitted):
            weight = regression.weight * is_fitted
            gradient = weight * (regression.target - prediction[fold])
            sample = random.permutation(rows[is_fitted])[:SAMPLE]
            splits = _splits(
                bins[:, sample], regression.action[sample], gradient[sample], weight[sample], regression.actions
            )
            cell = _leaves(bins, splits) * regression.actions + regression.action
            cells = 2**DEPTH * regression.actions
            values = RATE * np.bincount(cell, gradient, cells) / (np.bincount(cell, weight, cells) + LEAF_PRIOR)
            prediction[fold] += values[cell]
            trees.append(_Tree(splits, values.reshape(-1, regression.actions)))
        if regression.error(prediction[regression.fold, rows]) < regression.error(out_of_fold):
            out_of_fold = prediction[regression.fold, rows]
            kept = len(trees)

    def predict(x: Array) -> Array:
        binned = _binned(x, edges)
        total = np.zeros((len(x), regression.actions))
        for tree in trees[:kept]:
            total += tree.values[_leaves(binned, tree.splits)]
        return total / FOLDS

    return CrossFit(predict, out_of_fold)


def fit_trees_by_action(regression: Regression) -> CrossFit:
    """Give each action its own trees, which suits effects that depend on different inputs."""
    fits = {}
    out_of_fold = np.zeros(len(regression.x))
    for action in np.flatnonzero(np.bincount(regression.action) >= OWN_TREES_ROWS):
        rows = regression.action == action
        fits[action] = fit_trees(regression.as_one_action(rows))
        out_of_fold[rows] = fits[action].out_of_fold

    def predict(x: Array) -> Array:
        values = np.zeros((len(x), regression.actions))
        for action, fit in fits.items():
            values[:, action] = fit.predict(x)[:, 0]
        return values

    return CrossFit(predict, out_of_fold)


def _binned(x: Array, edges: list[Array]) -> Array:
    """Return the bin of each value, as (size, rows)."""
    return np.array([np.searchsorted(cuts, column) for column, cuts in zip(x.T, edges, strict=True)], np.uint8)


def _leaves(bins: Array, splits: list[tuple[int, int]]) -> Array:
    leaf = np.zeros(bins.shape[1], np.int64)
    for column, last_left in splits:
        leaf = 2 * leaf + (bins[column] > last_left)
    return leaf


def _splits(bins: Array, action: Array, gradient: Array, weight: Array, actions: int) -> list[tuple[int, int]]:
    """Choose, level by level, the split that lowers the squared error the most."""
    splits: list[tuple[int, int]] = []
    width = BINS + 1
    for level in range(DEPTH):
        groups = 2**level * actions
        offset = (_leaves(bins, splits) * actions + action) * width
        gains = np.zeros((len(bins), width))
        for column, binned in enumerate(bins):
            cell = offset + binned
            left = np.bincount(cell, gradient, groups * width).reshape(groups, width).cumsum(1)
            mass = np.bincount(cell, weight, groups * width).reshape(groups, width).cumsum(1)
            right = left[:, -1:] - left
            gains[column] = (left**2 / (mass + LEAF_PRIOR) + right**2 / (mass[:, -1:] - mass + LEAF_PRIOR)).sum(0)
        splits.append(divmod(int(gains.argmax()), width))
    return splits

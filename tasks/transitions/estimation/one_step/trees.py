"""Gradient boosting with oblivious trees, which finds the thresholds and segments that a smooth model blurs."""

from typing import NamedTuple

import numpy as np

from litpolicy.runtime.types import Array

from .folds import FOLDS, Fit, Problem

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


def fit_trees(problem: Problem) -> Fit:
    """Add a tree to each fold's model for as long as the out-of-fold error falls."""
    quantiles = np.quantile(problem.x, np.arange(1, BINS) / BINS, axis=0, method="lower")
    edges = [np.unique([column.min(), *cuts]) for column, cuts in zip(problem.x.T, quantiles.T, strict=True)]
    bins = _binned(problem.x, edges)
    random = np.random.default_rng(problem.seed)
    rows = np.arange(len(problem.x))
    prediction = np.zeros((FOLDS, len(rows)))
    out_of_fold = np.zeros(len(rows))
    trees: list[_Tree] = []
    kept = 0
    while len(trees) < FOLDS * min(MAX_ROUNDS, kept // FOLDS + PATIENCE):
        for fold, is_fitted in enumerate(problem.is_fitted):
            weight = problem.weight * is_fitted
            gradient = weight * (problem.target - prediction[fold])
            sample = random.permutation(rows[is_fitted])[:SAMPLE]
            splits = _splits(bins[:, sample], problem.action[sample], gradient[sample], weight[sample], problem.actions)
            cell = _leaves(bins, splits) * problem.actions + problem.action
            cells = 2**DEPTH * problem.actions
            values = RATE * np.bincount(cell, gradient, cells) / (np.bincount(cell, weight, cells) + LEAF_PRIOR)
            prediction[fold] += values[cell]
            trees.append(_Tree(splits, values.reshape(-1, problem.actions)))
        if problem.error(prediction[problem.fold, rows]) < problem.error(out_of_fold):
            out_of_fold = prediction[problem.fold, rows]
            kept = len(trees)

    def predict(x: Array) -> Array:
        binned = _binned(x, edges)
        total = np.zeros((len(x), problem.actions))
        for tree in trees[:kept]:
            total += tree.values[_leaves(binned, tree.splits)]
        return total / FOLDS

    return Fit(predict, out_of_fold)


def fit_trees_by_action(problem: Problem) -> Fit:
    """Give each action its own trees, which suits effects that depend on different inputs."""
    fits = {}
    out_of_fold = np.zeros(len(problem.x))
    for action in np.flatnonzero(np.bincount(problem.action) >= OWN_TREES_ROWS):
        rows = problem.action == action
        fits[action] = fit_trees(problem.as_one_action(rows))
        out_of_fold[rows] = fits[action].out_of_fold

    def predict(x: Array) -> Array:
        values = np.zeros((len(x), problem.actions))
        for action, fit in fits.items():
            values[:, action] = fit.predict(x)[:, 0]
        return values

    return Fit(predict, out_of_fold)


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

"""What each kind of model of a one-step log is fitted to, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from litpolicy.runtime.types import Array

FOLDS = 5
Predictor = Callable[[Array], Array]  # from standardised observations to (rows, actions)


@dataclass(frozen=True)
class Regression:
    """A weighted regression with an output for each action. A row shows the target of one action.

    Attributes:
        fold: Each row's fold. One model is fitted for each fold, to the rows of the other folds.
    """

    x: Array  # (rows, size), standardised
    action: Array
    target: Array
    weight: Array
    fold: Array
    actions: int
    seed: int

    @cached_property
    def is_fitted(self) -> Array:
        """Flag the rows (folds, rows) that each fold's model is fitted to."""
        flags: Array = self.fold != np.arange(FOLDS)[:, None]
        return flags

    def as_one_action(self, rows: Array | slice) -> "Regression":
        """Select some rows, and give them all the same output."""
        action = np.zeros_like(self.action[rows])
        return Regression(self.x[rows], action, self.target[rows], self.weight[rows], self.fold[rows], 1, self.seed)

    def error(self, prediction: Array) -> float:
        """Return the weighted mean square error of a prediction for each row."""
        return float(np.average((self.target - prediction) ** 2, weights=self.weight))


class CrossFit(NamedTuple):
    """The models of a regression's folds, once they are fitted."""

    predict: Predictor  # the mean of the folds' models
    out_of_fold: Array  # each row's prediction for its own action, by the model that was not fitted to it

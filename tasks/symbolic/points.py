"""The points that a formula is to explain, and a formula with its constants."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from litpolicy.runtime.types import Array

from .expression import Expression

EXACT_R2 = 1 - 1e-12  # only rounding keeps it from 1
Column = TypeVar("Column")


@dataclass(frozen=True)
class Points:
    """Inputs by variable, the target, and perhaps weights, which are inverse to the target's measurement errors."""

    inputs: dict[str, Array]
    target: Array
    weights: Array | None = None

    def __getitem__(self, rows: Array | slice) -> "Points":
        inputs = {name: values[rows] for name, values in self.inputs.items()}
        return Points(inputs, self.target[rows], None if self.weights is None else self.weights[rows])

    def joined(self, other: "Points") -> "Points":
        """Append other points of the same table."""
        inputs = {name: np.concatenate([values, other.inputs[name]]) for name, values in self.inputs.items()}
        weights = None if self.weights is None or other.weights is None else np.append(self.weights, other.weights)
        return Points(inputs, np.append(self.target, other.target), weights)

    def weighted(self, values: Array) -> Array:
        """Multiply a value for each point by that point's weight."""
        return values if self.weights is None else values * self.weights

    @property
    def has_one_sign(self) -> bool:
        """Whether every target is above 0, or every one below."""
        return bool(self.target.min() > 0 or self.target.max() < 0)

    def thinned(self, most: int) -> "Points":
        """Keep about this many, evenly spaced, and those with an extreme value, where formulas first break down."""
        if len(self.target) <= most:
            return self
        columns = [*self.inputs.values(), self.target]
        extremes = [find(values) for values in columns for find in (np.argmin, np.argmax)]
        return self[np.union1d(np.linspace(0, len(self.target) - 1, most).astype(int), extremes)]

    @cached_property
    def spread(self) -> float:
        """The target's weighted deviation from its mean, which may be too small or too large to square."""
        mean = np.average(self.target, weights=None if self.weights is None else self.weights**2)
        deviations = self.weighted(self.target - mean)
        largest = float(np.abs(deviations).max())
        return largest * math.sqrt(np.mean((deviations / largest) ** 2))

    def error(self, predicted: Array) -> float:
        """Compute the weighted root mean square error over the spread. It is infinite unless all are finite."""
        with np.errstate(all="ignore"):
            error = math.sqrt(np.mean((self.weighted(predicted - self.target) / self.spread) ** 2))
        return error if math.isfinite(error) else math.inf


def variables_of(columns: Sequence[Column]) -> dict[str, Column]:
    """Give each input its variable: x_1, x_2 and so on."""
    return {f"x_{number}": column for number, column in enumerate(columns, 1)}


def r2_of(error: float) -> float:
    """Turn a relative error into R², clipped to [−1, 1]."""
    return max(-1.0, 1 - error * error)


@dataclass(frozen=True)
class Formula:
    """A valid expression, with its constants fitted on the training points."""

    expression: Expression
    constants: tuple[float, ...]

    def predict(self, points: Points) -> Array:
        """Compute one value for each point."""
        return np.broadcast_to(self.expression(points.inputs, self.constants), points.target.shape)

    def error(self, points: Points) -> float:
        """Compute the root mean square error over the target's spread."""
        return points.error(self.predict(points))

    def r2(self, points: Points) -> float | None:
        """Compute R² without weights, clipped to [−1, 1]. It is None unless the formula is finite at every point."""
        predicted = self.predict(points)
        return r2_of(replace(points, weights=None).error(predicted)) if np.isfinite(predicted).all() else None

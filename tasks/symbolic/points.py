"""The points that a formula is to explain, and a formula with its constants."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from litpolicy.runtime.types import Array

from .expression import Expression

EXACT_R2 = 1 - 1e-12  # only rounding keeps it from 1
Column = TypeVar("Column")


@dataclass(frozen=True)
class Points:
    """Inputs by variable, and the target."""

    inputs: dict[str, Array]
    target: Array

    def __getitem__(self, rows: Array | slice) -> "Points":
        return Points({name: values[rows] for name, values in self.inputs.items()}, self.target[rows])

    def thinned(self, most: int) -> "Points":
        """Keep about this many, evenly spaced, and those with an extreme value, where formulas first break down."""
        if len(self.target) <= most:
            return self
        columns = [*self.inputs.values(), self.target]
        extremes = [find(values) for values in columns for find in (np.argmin, np.argmax)]
        return self[np.union1d(np.linspace(0, len(self.target) - 1, most).astype(int), extremes)]

    @property
    def spread(self) -> float:
        """The target's standard deviation, which may be too small or too large to square."""
        width = float(np.ptp(self.target))
        return width * float(np.std(self.target / width))

    def error(self, predicted: Array) -> float:
        """Compute the root mean square error over the target's spread. It is infinite unless all are finite."""
        with np.errstate(all="ignore"):
            error = math.sqrt(np.mean(((predicted - self.target) / self.spread) ** 2))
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
        """Compute R², clipped to [−1, 1]. It is None unless the formula is finite at every point."""
        predicted = self.predict(points)
        return r2_of(points.error(predicted)) if np.isfinite(predicted).all() else None

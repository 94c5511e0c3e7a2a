"""How well an expression explains a table."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from litpolicy.runtime.types import Array

from .expression import Expression, Language, parse

INVALID = -1.0
FITTED_POINTS = 1000  # constants are fitted on at most this many, so that a fit's time is bounded
MAX_EVALUATIONS = 500
EXACT = 1 - 1e-12  # an R² that only rounding keeps from 1


@dataclass(frozen=True)
class Points:
    """Inputs by variable, and the target."""

    inputs: dict[str, Array]
    target: Array

    def __getitem__(self, rows: Array | slice) -> "Points":
        return Points({name: values[rows] for name, values in self.inputs.items()}, self.target[rows])


@dataclass(frozen=True)
class Formula:
    """A valid expression, with its constants fitted on the training points."""

    expression: Expression
    constants: tuple[float, ...]

    def predict(self, points: Points) -> Array:
        """Compute one value for each point."""
        return np.broadcast_to(self.expression(points.inputs, self.constants), points.target.shape)

    def r2(self, points: Points) -> float | None:
        """Compute R², clipped to [−1, 1]. It is None unless the formula is finite at every point."""
        predicted = self.predict(points)
        if not np.isfinite(predicted).all():
            return None
        with np.errstate(all="ignore"):
            errors = (predicted - points.target) / points.target.std()
            return max(-1.0, 1 - float(np.mean(errors**2)))


class Fitter:
    """Turns answers into formulas, and remembers each expression's fit."""

    def __init__(self, language: Language, points: dict[str, Points], length_cost: float) -> None:
        self.language = language
        self.points = points
        self.length_cost = length_cost
        self.formula = lru_cache(1 << 16)(self._formula)
        self.r2 = lru_cache(1 << 16)(self._r2)

    def expression_in(self, answer: str) -> str | None:
        """Return the standard spelling of what precedes the closing quote, if it is valid on the training points."""
        text, quote, _ = answer.partition('"')
        expression = parse(text, self.language) if quote else None
        if expression is None:
            return None
        spelling = expression.text()
        return None if self.r2(spelling, "train") is None else spelling

    def reward(self, text: str | None, split: str) -> float:
        """Return R² less the cost of length, but never less than an invalid expression gets."""
        if text is None:
            return INVALID
        r2 = self.r2(text, split)
        if r2 is None:
            return INVALID
        return max(INVALID, r2 - self.length_cost * self.size(text))

    def size(self, text: str) -> int:
        """Count the nodes of an expression that `expression_in` gave."""
        formula = self.formula(text)
        assert formula is not None
        return formula.expression.size

    def _r2(self, text: str, split: str) -> float | None:
        formula = self.formula(text)
        return None if formula is None else formula.r2(self.points[split])

    def _formula(self, text: str) -> Formula | None:
        expression = parse(text, self.language)
        if expression is None:  # its standard spelling can be over the limit on length
            return None
        constants = _fit_constants(expression, self.points["train"]) if expression.constants else ()
        return Formula(expression, constants)


def _fit_constants(expression: Expression, points: Points) -> tuple[float, ...]:
    from scipy.optimize import minimize

    some = points[:: math.ceil(len(points.target) / FITTED_POINTS)]
    scale = points.target.std()

    def error(constants: Array) -> float:
        # The logarithm keeps a target of any size, and an overflow, within the line search's reach.
        mean = float(np.mean(((expression(some.inputs, constants) - some.target) / scale) ** 2))
        return math.log1p(mean) if math.isfinite(mean) else 1e3

    with np.errstate(all="ignore"):
        options = {"maxfun": MAX_EVALUATIONS, "ftol": 1e-15, "gtol": 1e-10}
        solution = minimize(error, np.ones(expression.constants), method="L-BFGS-B", options=options)
    return tuple(solution.x.tolist())

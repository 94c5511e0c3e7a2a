"""Fit a tree's exponents along with its coefficients, by Levenberg-Marquardt with exact derivatives.

In a relaxed fit, every product may take any power of every positive variable. One descent then tries all the ways of
placing variables in a given shape, which a search over symbols would have to try one by one. The outer coefficients are
solved by least squares at each step. The other parameters are changes from the start, about the variables' geometric
means, so that they have a size near 1 in any units.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from litpolicy.runtime.types import Array
from litpolicy.tasks.symbolic.constants import EXACT_ERROR
from litpolicy.tasks.symbolic.expression import FUNCTIONS

from .log_table import LogTable
from .trees import BRACKET, Factor, Product, Sum, is_plain_coefficient, is_plain_exponent

MAX_STEPS = 24
TOLERANCE = 2e-3  # a descent ends once the squared error falls by less than this share
FIRST_DAMPING = 0.1  # relative to the squared error
RIDGE = 1e-13
# Each takes the argument and the function's value there.
SLOPES: dict[str, Callable[[Array, Array], Any]] = {
    "abs": lambda argument, _: np.sign(argument),
    "exp": lambda _, value: value,
    "log": lambda argument, _: 1 / argument,
    "sin": lambda argument, _: np.cos(argument),
    "cos": lambda argument, _: -np.sin(argument),
    "tan": lambda _, value: 1 + value**2,
    "asin": lambda argument, _: 1 / np.sqrt(1 - argument**2),
}


@dataclass(frozen=True)
class Solution:
    """A model at some parameters. The residuals are weighted, and so are the derivatives: (parameters, points)."""

    parameters: Array
    residuals: Array
    derivatives: Array
    squared_error: float


class TreeModel:
    """A tree as a function of its parameters.

    Args:
        weights: What the residual at each point is multiplied by.
        relaxed: The variables whose powers are all to be fitted. If None, plain numbers stay as they are.

    Attributes:
        products: In the order of `products_in`.
        exponents: The present value of each exponent that is fitted, by the parameter that adds to it.
    """

    def __init__(
        self, tree: Sum, table: LogTable, target: Array, weights: Array, relaxed: Sequence[int] | None
    ) -> None:
        self.table = table
        self.relaxed = relaxed
        self.products: list[ProductNode] = []
        self.exponents: dict[int, float] = {}
        self._start: list[float] = []
        self._wanted = target * weights
        self.terms = [ProductNode(self, product) for product in tree]
        for term in self.terms:
            term.weigh(weights)
        self._linear = np.array([term.first for term in self.terms])
        self._linear_ridge = RIDGE * np.eye(len(tree))
        self._diagonal = np.eye(len(self._start))
        self._damped = self._diagonal.copy()
        self._damped[self._linear, self._linear] = 0

    def add_parameter(self, start: float) -> int:
        """Return the number of a new parameter."""
        self._start.append(start)
        return len(self._start) - 1

    @property
    def size(self) -> int:
        """The number of parameters."""
        return len(self._start)

    def tree(self, parameters: Array, exact: dict[int, float]) -> Sum:
        """Write the parameters into the tree. `exact` has the numbers that some are to give, free of rounding."""
        values = parameters.tolist()
        return tuple(term.product(values, exact) for term in self.terms)

    def fit(self, steps: int = MAX_STEPS) -> Solution | None:
        """Descend from the tree's own numbers. Return None if it is not finite there."""
        best = self._solve(np.array(self._start))
        if best is None or self.size == len(self.terms):
            return best
        damping = FIRST_DAMPING
        curvature = best.derivatives @ best.derivatives.T
        for _ in range(steps):
            ridge = damping * best.squared_error * self._damped + RIDGE * self._diagonal
            step = _solved(curvature + ridge, best.derivatives @ best.residuals)
            tried = self._solve(best.parameters + step)
            if tried is None or tried.squared_error >= best.squared_error:
                damping *= 8
                if damping > 1e4:
                    break
                continue
            is_slow = tried.squared_error > best.squared_error * (1 - TOLERANCE)
            best = tried
            if (is_slow and damping <= FIRST_DAMPING) or best.squared_error < (EXACT_ERROR / 10) ** 2:
                break
            damping /= 4
            curvature = best.derivatives @ best.derivatives.T
        return best

    def _solve(self, parameters: Array) -> Solution | None:
        """Evaluate the terms, and solve for their coefficients."""
        derivatives = np.empty((self.size, self.table.count))
        parameters[self._linear] = 1
        columns = np.array([term.evaluate(parameters, derivatives) for term in self.terms])
        coefficients = _solved(columns @ columns.T + self._linear_ridge, columns @ self._wanted)
        residuals = self._wanted - coefficients @ columns
        squared_error = float(residuals @ residuals)
        if not math.isfinite(squared_error):
            return None
        parameters[self._linear] = coefficients
        for term, coefficient in zip(self.terms, coefficients.tolist(), strict=True):
            derivatives[term.first + 1 : term.end] *= coefficient
        return Solution(parameters, residuals, derivatives, squared_error)


def _solved(matrix: Array, vector: Array) -> Array:
    """Solve a positive definite system, or return NaN. NumPy's own checks would take longer than that."""
    from scipy.linalg.lapack import dposv

    _, solution, failed = dposv(matrix, vector)
    result: Array = solution * math.nan if failed else solution
    return result


class ProductNode:
    """Computes a product and its derivatives. Its parameters and those within it are from `first` to `end`.

    Attributes:
        within: The function of which it is a part of the argument, or None for an outer term.
        has_coefficient: Whether the coefficient is fitted. The parameter `first` then multiplies it.
        variables: Those whose powers are fitted, by the parameters that follow.
        start: Its values before any fit.
    """

    def __init__(
        self, model: TreeModel, product: Product, within: str | None = None, *, is_fixed: bool = False
    ) -> None:
        model.products.append(self)
        self.original = product
        self.within = within
        self.first = model.size
        table = model.table
        rising = [index for index in table.with_zeros if product.powers[index] > 0]
        if model.relaxed is None:
            self.has_coefficient = within is None or not (is_fixed or is_plain_coefficient(product.coefficient))
            self.variables = [
                index for index in table.positive + rising if not is_plain_exponent(product.powers[index])
            ]
        else:
            self.has_coefficient = not is_fixed
            self.variables = [] if is_fixed else [*model.relaxed, *rising]
        if self.has_coefficient:
            model.add_parameter(1.0)
        self._powers = slice(model.size, model.size + len(self.variables))
        model.exponents |= {model.add_parameter(0.0): product.powers[index] for index in self.variables}
        self.factors = [FactorNode(model, factor) for factor in product.factors]
        self.end = model.size
        self._logs = table.centred_logs[self.variables]
        self._mean_logs = table.mean_logs
        self._scale = 1.0
        self._monomial = self.start = table.monomial(product)
        for factor in self.factors:
            self.start = self.start * factor.start

    def weigh(self, weights: Array) -> None:
        """Have an outer term give weighted values, whose largest starts at 1."""
        self._scale = float(1 / np.abs(self.start * weights).max())
        self._monomial = self._monomial * weights * self._scale

    def evaluate(self, parameters: Array, derivatives: Array) -> Array:
        """Return the values, and write their derivatives into this product's rows."""
        if self.first == self.end:
            return self.start
        unit = self._monomial
        if self.variables:
            unit = unit * np.exp(parameters[self._powers] @ self._logs)
        coefficient = parameters[self.first] if self.has_coefficient else 1.0
        for factor in self.factors:
            values = factor.evaluate(parameters, derivatives)
            derivatives[self._powers.stop : factor.first] *= values
            derivatives[factor.first : factor.end] *= unit * coefficient
            unit = unit * values
        if self.has_coefficient:
            derivatives[self.first] = unit
        result: Array = unit * coefficient
        if self.variables:
            np.multiply(self._logs, result, out=derivatives[self._powers])
        return result

    def product(self, parameters: list[float], exact: dict[int, float]) -> Product:
        """Return the product that the parameters stand for."""
        powers = list(self.original.powers)
        log_change = -sum(factor.log_change(parameters) for factor in self.factors)
        for number, index in enumerate(self.variables, self._powers.start):
            powers[index] = exact.get(number, powers[index] + parameters[number])
            log_change -= parameters[number] * self._mean_logs[index]
        coefficient = self.original.coefficient * self._scale * float(np.exp(log_change))
        if self.has_coefficient:
            coefficient = exact.get(self.first, coefficient * parameters[self.first])
        return Product(coefficient, tuple(powers), tuple(factor.factor(parameters, exact) for factor in self.factors))


class FactorNode:
    """Computes a factor and its derivatives. If its exponent is fitted, that is the parameter `first`."""

    def __init__(self, model: TreeModel, factor: Factor) -> None:
        self.original = factor
        self.first = model.size
        function = factor.function
        inner = model.table.values(factor.argument)
        base = FUNCTIONS[function](inner) if function else inner
        self.start: Array = base**factor.exponent
        may_move = model.relaxed is not None or not is_plain_exponent(factor.exponent)
        self.has_exponent = may_move and function != "exp" and bool(base.min() > 0)
        self._mean_log = 0.0
        if self.has_exponent:
            model.exponents[model.add_parameter(0.0)] = factor.exponent
            self._mean_log = float(np.log(base).sum()) / len(base)
        # A bracket's first term stays as it is, since the product outside can do all that it could.
        self.terms = [
            ProductNode(model, term, function, is_fixed=function == BRACKET and not index)
            for index, term in enumerate(factor.argument)
        ]
        self.end = model.size

    def evaluate(self, parameters: Array, derivatives: Array) -> Array:
        """Return the values, and write their derivatives into this factor's rows."""
        if self.first == self.end:
            return self.start
        function, _, exponent = self.original
        inner = self.terms[0].evaluate(parameters, derivatives)
        for term in self.terms[1:]:
            inner = inner + term.evaluate(parameters, derivatives)
        values = base = FUNCTIONS[function](inner) if function else inner
        slope = SLOPES[function](inner, base) if function else 1.0
        if self.has_exponent:
            change = parameters[self.first]
            centred = np.log(base) - self._mean_log
            values = np.exp((exponent + change) * centred + exponent * self._mean_log)
            derivatives[self.first] = centred * values
            slope = (exponent + change) * slope * values / base
        elif exponent != 1:
            values = base**exponent
            slope = exponent * slope * values / (base + (base == 0))  # a root has no slope at 0
        derivatives[self.first + self.has_exponent : self.end] *= slope
        return values

    def log_change(self, parameters: list[float]) -> float:
        """Return the logarithm of what the product's coefficient is to be divided by, for the exponent's change."""
        return parameters[self.first] * self._mean_log if self.has_exponent else 0.0

    def factor(self, parameters: list[float], exact: dict[int, float]) -> Factor:
        """Return the factor that the parameters stand for."""
        function, _, exponent = self.original
        if self.has_exponent:
            exponent = exact.get(self.first, exponent + parameters[self.first])
        return Factor(function, tuple(term.product(parameters, exact) for term in self.terms), exponent)

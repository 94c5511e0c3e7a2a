"""Move fitted numbers to 0 or to plain values, wherever the shorter formula is worth the error that it adds.

This is the optimal brain surgeon of Hassibi and Stork 1993: the curvature at the fit tells what fixing one number costs
when all others make up for it, so nothing is fitted again in between.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from litpolicy.tasks.symbolic.expression import Language
from litpolicy.tasks.symbolic.selection.noise import NATS_PER_SYMBOL, nats_per_constant
from litpolicy.tasks.symbolic.terms import WAVES

from .relaxing import RIDGE, ProductNode, Solution, TreeModel
from .trees import PLAIN_COEFFICIENTS, QUARTER_TURN, Sum

REACH = 3.0  # how far a parameter is expected to move, if the points say nothing of it
FORCED = 1e6  # the nats saved on a number that the language could not state as it is


class SnapChoice(NamedTuple):
    """A value for one number, the setting of its parameter that gives that, and the nats that it saves."""

    parameter: int
    value: float
    setting: float
    saving: float


def snapped(model: TreeModel, solution: Solution, count: float, floor: float, language: Language) -> Sum | None:
    """Return the simpler tree, or None if no number is worth moving.

    The points weigh as much as `count` of them, and their relative error is taken to be at least `floor`.
    """
    squared_error = max(solution.squared_error, floor**2)
    constant = nats_per_constant(math.log(squared_error) / 2, model.table.count)
    choices = [*_exponents(model, solution, constant, language), *_coefficients(model, solution, constant, language)]
    curvature = solution.derivatives @ solution.derivatives.T
    if not choices or not np.isfinite(curvature).all():
        return None
    numbers, _, settings, savings = map(np.array, zip(*choices, strict=True))
    ridge = squared_error / (count * REACH**2) + RIDGE * curvature.diagonal().max()
    covariance = np.linalg.inv(curvature + ridge * np.eye(model.size))
    parameters = solution.parameters.copy()
    is_free = np.ones(model.size, bool)
    exact: dict[int, float] = {}
    while True:
        distances = settings - parameters[numbers]
        added = distances**2 / np.abs(covariance.diagonal()[numbers])
        prices = count / 2 * np.log1p(added / squared_error) / savings  # nats lost for each one saved
        prices = np.where(is_free[numbers] & (prices < 1), prices, np.inf)
        best = int(prices.argmin())
        if prices[best] == np.inf:
            return model.tree(parameters, exact) if exact else None
        number = choices[best].parameter
        exact[number] = float(choices[best].value)
        is_free[number] = False
        response = covariance[number] / covariance[number, number]
        parameters += distances[best] * response
        covariance -= response[:, None] * covariance[number]
        squared_error += added[best]


def _exponents(model: TreeModel, solution: Solution, constant: float, language: Language) -> Iterator[SnapChoice]:
    """List the values that exponents may take. Each saves the nats of a `constant`, and some save symbols too."""
    has_powers = "**" in language.operators
    saving = constant if language.constants and has_powers else FORCED
    for number, start in model.exponents.items():
        exponent = start + solution.parameters[number]
        nearest = {np.floor(exponent), np.ceil(exponent), np.round(2 * exponent) / 2} if has_powers else set()
        for value in sorted(nearest | {0.0, math.copysign(1, exponent)}):
            symbols = 3 if value == 0 else 1 if abs(value) == 1 else -(value % 1)  # whole powers go before roots
            if value >= 0 or "/" in language.operators:
                yield SnapChoice(number, value, value - start, saving + symbols * NATS_PER_SYMBOL)


def _coefficients(model: TreeModel, solution: Solution, constant: float, language: Language) -> Iterator[SnapChoice]:
    for node in model.products:
        unit = node.original.coefficient
        saving = constant if language.constants or node.within is None else FORCED
        if node.has_coefficient and unit and not _has_exponents(node):
            for value, symbols in _plain_coefficients(node, unit * solution.parameters[node.first]).items():
                yield SnapChoice(node.first, value, value / unit, saving + symbols * NATS_PER_SYMBOL)


def _has_exponents(node: ProductNode) -> bool:
    """Whether a coefficient's value depends on exponents that may yet move."""
    return bool(node.variables) or any(factor.has_exponent for factor in node.factors)


def _plain_coefficients(node: ProductNode, coefficient: float) -> dict[float, float]:
    """List the values that need no constant, each with the symbols that it saves. An outer term can only go."""
    if node.within is None:
        return {0.0: 4}
    if node.within in WAVES and node.original.is_number:
        return {np.round(coefficient / QUARTER_TURN) * QUARTER_TURN: 2}
    return {0.0: 4} | {math.copysign(size, coefficient): 2 if size == 1 else 0 for size in PLAIN_COEFFICIENTS}

"""The pieces that a mutation may add to a formula: products of a few variables, and common functions of those."""

import math
import random
from collections.abc import Iterable

import numpy as np

from litpolicy.runtime.types import Array

from .log_table import LogTable
from .trees import BRACKET, Product, Sum, call

POWERS = (1, 1, 1, 1, -1, -1, -1, 2, 2, -2, 0.5)
WHOLE_POWERS = (1, 1, 1, 1, 1, 1, 2, 2, 2, 3, 4, -1)  # for a variable that is not always positive
VARIABLES = (1, 1, 1, 2, 2, 2, 3, 3, 4, 5)  # how many a monomial has
EXPONENTS = (1, 1, -1, -1, -1, 0.5, -0.5, 2, -2, -1.5)
PLAIN_FREQUENCIES = (1, 1, 1, 1, 2, 0.5, math.pi, 2 * math.pi)


class PieceDrawer:
    """Draws pieces at random, with constants on the scale of the columns."""

    def __init__(self, table: LogTable, rng: random.Random) -> None:
        self.table = table
        self.rng = rng

    def piece(self) -> Product:
        """Draw a monomial, a difference or a function, of which the last two may have a monomial before them."""
        kind = self.rng.random()
        if kind < 0.2:
            return self.monomial()
        if kind < 0.35:
            factor = call(BRACKET, self._difference(), self.rng.choice((1, 1, 2, 2, -1)))
        else:
            factor = self.function_of(self.argument())
        return factor if self.rng.random() < 0.7 else factor.times(self.monomial(self.rng.choice((1, 1, 2))))

    def monomial(self, count: int | None = None) -> Product:
        """Draw a product of powers of a few variables."""
        powers = list(self.table.one.powers)
        for index in self.rng.sample(range(len(powers)), min(len(powers), count or self.rng.choice(VARIABLES))):
            powers[index] = float(self.rng.choice(POWERS if index in self.table.positive else WHOLE_POWERS))
        return Product(1.0, tuple(powers))

    def argument(self) -> Sum:
        """Draw a monomial, or the distance of a variable from another or from a number, perhaps squared or scaled."""
        rng = self.rng
        if rng.random() < 0.7:
            return (self.monomial(),)
        difference = self._difference()
        if rng.random() < 0.5:
            return difference
        scale = self.table.one if rng.random() < 0.4 else self.monomial(rng.choice((1, 1, 2)))
        return (scale.times(call(BRACKET, difference, rng.choice((1, 1, 2)))),)

    def function_of(self, argument: Sum) -> Product:
        """Put an argument into one of the shapes that laws often have."""
        rng = self.rng
        kind = rng.choice(("bracket", "bracket", "bracket", "exp", "saturation", "log", "wave", "wave", "bare"))
        if kind == "bare":
            return call(BRACKET, argument, rng.choice(EXPONENTS)) if len(argument) > 1 else call("log", argument)
        if kind == "wave":
            return self._wave(argument)
        scaled = self._sized(argument, rng.choice((-1, 1)) * 10 ** rng.uniform(-0.5, 1))
        if kind == "exp":
            return call("exp", scaled)
        if kind == "saturation":
            exponential = call("exp", scaled).scaled(rng.choice((-1, 1)))
            return call(BRACKET, self._positive((self.table.one, exponential)), rng.choice((1, -1, -1)))
        terms = self._positive((self.table.one, *scaled))
        return call("log", terms) if kind == "log" else call(BRACKET, terms, rng.choice(EXPONENTS))

    def _wave(self, argument: Sum) -> Product:
        rng = self.rng
        frequency = rng.choice(PLAIN_FREQUENCIES)
        if rng.random() < 0.6 and 0.3 < self._largest(argument) * frequency < 100:
            angle = tuple(term.scaled(frequency) for term in argument)
        else:
            angle = self._sized(argument, 10 ** rng.uniform(0, 1.5))
        return call(rng.choice(("sin", "cos")), angle, rng.choice((1, 1, 1, 1, 2, 2, -1)))

    def _difference(self) -> Sum:
        first, second = self._variable(), self._variable()
        if first == second:
            second = self.table.one.number(float(self.rng.choice(self.table.monomial(first))))
        return first, second.scaled(self.rng.choice((-1, -1, -1, 1)))

    def _variable(self) -> Product:
        chosen = self.rng.randrange(self.table.variables)
        return Product(1.0, tuple(float(index == chosen) for index in range(self.table.variables)))

    def _largest(self, terms: Sum) -> float:
        return float(np.abs(self.table.values(terms)).max())

    def _sized(self, terms: Sum, largest: float) -> Sum:
        scale = largest / max(self._largest(terms), 1e-300)
        return (terms[0].scaled(scale),) if len(terms) == 1 else (call(BRACKET, terms).scaled(scale),)

    def _positive(self, terms: Sum) -> Sum:
        return tuple(term.scaled(-1) for term in terms) if self.table.values(terms).max() < 0 else terms


class Library:
    """Pieces with their values, so that all can be tried against a formula's residuals at once.

    Attributes:
        values: (pieces, points), each over its entry in `sizes`.
        logs: The logarithms of the pieces that are positive and have a factor. The other rows are 0.
    """

    def __init__(self, pieces: Iterable[Product], table: LogTable) -> None:
        self.pieces: list[Product] = []
        rows = []
        for piece in pieces:
            values = table.values((piece,))
            if 0 < np.abs(values).max() < math.inf:
                self.pieces.append(piece)
                rows.append(values)
        values = np.array(rows).reshape(len(rows), table.count)
        self.sizes: Array = np.abs(values).max(1)
        self.values: Array = values / self.sizes[:, None]
        has_logs = (self.values.min(1) > 0) & np.array([bool(piece.factors) for piece in self.pieces], bool)
        self.logs: Array = np.where(has_logs[:, None], np.log(self.values), 0)


def best_direction(columns: Array, effect: Array, basis: Array, residuals: Array) -> tuple[int, float]:
    """Find the column that, times `effect`, explains most of the residuals beside an orthonormal basis.

    Returns its index and its coefficient.
    """
    residuals = residuals - basis @ (residuals @ basis)
    products = columns @ (effect[:, None] * np.column_stack([residuals, basis]))
    lengths = np.square(columns) @ np.square(effect)
    new = lengths * (1 + 1e-9) - np.square(products[:, 1:]).sum(1) + 1e-300
    best = int(np.nan_to_num(products[:, 0] ** 2 / new).argmax())
    return best, float(products[best, 0] / new[best])

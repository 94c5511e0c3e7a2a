"""The inputs as logarithms and signs, from which any product of their powers is one matrix product away."""

import numpy as np

from litpolicy.runtime.types import Array
from litpolicy.tasks.symbolic.expression import FUNCTIONS
from litpolicy.tasks.symbolic.points import Points

from .trees import Product, Sum


class LogTable:
    """Computes trees at some points. Its arrays are (variables, points).

    Attributes:
        one: The number 1, as a product over these variables.
        positive: The variables that can take any power.
        with_zeros: Those that are never negative but sometimes 0, and so can take any positive power.
        regression: Turns the logarithms of some values into the powers of the `positive` that come closest to them.
    """

    def __init__(self, points: Points) -> None:
        inputs = np.array(list(points.inputs.values()))
        self.variables, self.count = inputs.shape
        self.one = Product(1.0, (0.0,) * self.variables)
        self.positive: list[int] = np.flatnonzero(inputs.min(1) > 0).tolist()
        self.with_zeros: list[int] = np.flatnonzero(inputs.min(1) == 0).tolist()
        sizes = np.abs(inputs)
        largest = np.maximum(sizes.max(1, keepdims=True), np.finfo(float).tiny)
        self.logs = np.log(np.where(sizes > 0, sizes, largest))  # at a 0, the sign alone decides
        self.mean_logs = self.logs.mean(1)
        self.centred_logs = self.logs - self.mean_logs[:, None]
        self.regression = np.linalg.pinv(self.centred_logs[self.positive].T)
        self._signs = {index: np.sign(row) for index, row in enumerate(inputs) if index not in self.positive}

    def monomial(self, product: Product) -> Array:
        """Compute a product without its factors."""
        values: Array = product.coefficient * np.exp(np.dot(product.powers, self.logs))
        for index, signs in self._signs.items():
            if product.powers[index]:
                values *= signs ** product.powers[index]
        return values

    def values(self, tree: Sum) -> Array:
        """Compute a tree."""
        total = np.zeros(self.count)
        for product in tree:
            values = self.monomial(product)
            for function, argument, exponent in product.factors:
                inner = self.values(argument)
                values *= (FUNCTIONS[function](inner) if function else inner) ** exponent
            total += values
        return total

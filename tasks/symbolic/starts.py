"""Starting values for a term's constants, on the scale of the columns that they meet.

They are drawn so that the argument of a function is near 1, and a summand is near the size of its neighbour. So the C
of exp(C*x) starts near 1e9 where x is in nanoseconds.
"""

import ast
from collections.abc import Mapping

import numpy as np

from litpolicy.runtime.types import Array

from .expression import Expression, is_constant, operation

DECADES = 1.3  # by which a start may differ from its scale, either way
LARGEST_EXPONENT = 3


def starting_values(expression: Expression, inputs: Mapping[str, Array], count: int) -> Array:
    """Draw starts, always the same ones: (constants, count)."""
    drawing = _Drawing(expression.tree, inputs, count)
    drawing.visit(expression.tree, drawing.ones)
    return np.concatenate(list(drawing.drawn.values()), 1).T


class _Drawing:
    """Walks a tree, and draws each C when what it is combined with is known. Values are (count, points)."""

    def __init__(self, tree: ast.expr, inputs: Mapping[str, Array], count: int) -> None:
        self.inputs = inputs
        self.rng = np.random.default_rng(0)
        self.ones = np.ones((count, 1))
        self.drawn: dict[ast.expr, Array] = {}  # each C, from left to right
        self._with_constants: set[ast.expr] = set()
        self._find_constants(tree)

    def _find_constants(self, node: ast.expr) -> None:
        known = len(self.drawn)
        if is_constant(node):
            self.drawn[node] = self.ones
        elif not isinstance(node, ast.Name | ast.Constant):
            for argument in operation(node)[1]:
                self._find_constants(argument)
        if len(self.drawn) > known:
            self._with_constants.add(node)

    def visit(self, node: ast.expr, size: Array) -> Array:
        """Compute a node's values, with constants that bring them near a size."""
        if is_constant(node):
            signs = np.sign(self._uniform(1))
            self.drawn[node] = size * signs * 10 ** self._uniform(DECADES)
            return self.drawn[node]
        if node not in self._with_constants:
            return np.atleast_2d(Expression.of(node).value(self.inputs, ()))
        function, arguments = operation(node)
        if len(arguments) == 1:
            values = [self.visit(arguments[0], size if function is np.negative else self.ones)]
        elif function is np.power:
            values = [self.visit(arguments[0], self.ones), self._exponent(arguments[1])]
        else:
            values = self._both_sides(function, arguments[0], arguments[1], size)
        result: Array = function(*values)
        return result

    def _exponent(self, node: ast.expr) -> Array:
        if not is_constant(node):
            return self.visit(node, self.ones)
        self.drawn[node] = self._uniform(LARGEST_EXPONENT)
        return self.drawn[node]

    def _both_sides(self, function: np.ufunc, left: ast.expr, right: ast.expr, size: Array) -> list[Array]:
        left_is_last = is_constant(left) or right not in self._with_constants
        first, last = (right, left) if left_is_last else (left, right)
        known = self.visit(first, size)
        typical = _typical_size(known)
        if function is np.multiply:
            other = self.visit(last, size / typical)
        elif function is np.divide:
            other = self.visit(last, size * typical if left_is_last else typical / size)
        else:
            other = self.visit(last, typical)
            if is_constant(last):  # half of the shifts lie among the points, as the centre of a peak does
                points = self.rng.integers(known.shape[1], size=self.ones.shape)
                among = np.take_along_axis(known * self.ones, points, 1) * (1 + self._uniform(0.01))
                other[::2] = -among[::2] if function is np.add else among[::2]
        return [other, known] if left_is_last else [known, other]

    def _uniform(self, bound: float) -> Array:
        return self.rng.uniform(-bound, bound, self.ones.shape)


def _typical_size(values: Array) -> Array:
    """Find each start's median magnitude, or the largest where most values are 0."""
    ordered = np.sort(np.abs(values))
    median = ordered[:, ordered.shape[1] // 2, None]
    return np.where(median > 0, median, ordered[:, -1:])

"""Fit the constants of a sum of terms, by variable projection (Golub and Pereyra 1973).

The coefficients are solved by least squares for any value of the other, inner constants. Those are searched by
Levenberg-Marquardt, from the best of many starts. The work is bounded by counts and not by a clock, so that a formula
scores the same on a slow machine and in a resumed run.
"""

import ast
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from litpolicy.runtime.types import Array

from .expression import Expression, is_constant, operation
from .points import Formula, Points
from .terms import Term, total

CACHED_NUMBERS = 1 << 23
OVERFLOW = 1e6  # the error at each point, where a term is not finite
EXACT_ERROR = 1e-12  # relative to the target's spread: only rounding is left
DECADES = 1.3  # by which a start may differ from its scale, either way
LARGEST_EXPONENT = 3


@dataclass(frozen=True)
class Effort:
    """How much work one fit may take."""

    points: int
    starts: int  # that are looked at, for each term
    descents: int  # each from the best of its share of the starts
    iterations: int  # in one descent
    tolerance: float  # a descent ends once the squared error falls by less than this share


QUICK = Effort(points=200, starts=32, descents=1, iterations=5, tolerance=0.02)
THOROUGH = Effort(points=1000, starts=256, descents=4, iterations=40, tolerance=1e-8)


@dataclass(frozen=True)
class FittedSum:
    """Terms with their constants, and the root mean square error over the target's spread."""

    terms: tuple[Term, ...]
    constants: tuple[tuple[float, ...], ...]
    error: float

    @property
    def values(self) -> tuple[float, ...]:
        """All the constants, from left to right."""
        return tuple(value for own in self.constants for value in own)

    @property
    def size(self) -> int:
        """The number of operators, variables and numbers in the sum."""
        return sum(term.expression.size + 1 for term in self.terms) - 1

    @cached_property
    def formula(self) -> Formula:
        """The terms joined into one expression, with their constants."""
        return Formula(total(self.terms), self.values)

    @property
    def texts(self) -> list[str]:
        """The standard spelling of each term."""
        return [term.text for term in self.terms]


@dataclass(frozen=True)
class _Starts:
    """The starts at which a term is finite."""

    constants: Array  # (starts, inner constants)
    columns: Array  # (starts, points): its values with a coefficient of 1


class ConstantFitter:
    """Fits constants on some of the training points."""

    def __init__(self, points: Points, effort: Effort) -> None:
        self.points = points.thinned(effort.points)
        self.effort = effort
        self._spread = self.points.spread
        self._starts = lru_cache(CACHED_NUMBERS // (effort.starts * len(self.points.target)))(self._draw_starts)

    def can_fit(self, term: Term) -> bool:
        """Whether a term is finite at every point, for some constants."""
        return len(self._starts(term).columns) > 0

    def fit(self, terms: Sequence[Term], start: Sequence[tuple[float, ...]] | None = None) -> FittedSum | None:
        """Fit a sum, or return None if it cannot be made finite. With each term's `start`, descend from there alone."""
        if not all(self.can_fit(term) for term in terms if start is None or not term.inner_constants):
            return None
        with np.errstate(all="ignore"):
            if start is not None:
                return self._descend(terms, [_inner(term, own) for term, own in zip(terms, start, strict=True)])
            descents = self.effort.descents if any(term.inner_constants for term in terms) else 1
            best = None
            for descent in range(descents):
                found = self._descend(terms, self._best_start(terms, descent))
                if found is not None and (best is None or found.error < best.error):
                    best = found
                if best is not None and best.error < EXACT_ERROR:
                    break
        return best

    def _draw_starts(self, term: Term) -> _Starts:
        with np.errstate(all="ignore"):
            constants = np.empty((0, 1))
            if term.inner_constants:
                constants = _starting_values(term.expression, self.points.inputs, self.effort.starts)
                constants = constants if term.coefficient is None else np.delete(constants, term.coefficient, 0)
            columns = np.empty((constants.shape[1], len(self.points.target)))
            columns[:] = self._column(term, list(constants[:, :, None]))
        is_finite = np.isfinite(columns).all(1)
        return _Starts(constants.T[is_finite], columns[is_finite])

    def _column(self, term: Term, inner: Sequence[Array]) -> Array:
        constants = list(inner)
        if term.coefficient is not None:
            constants.insert(term.coefficient, np.ones(()))
        return self.points.weighted(term.sign * term.expression.value(self.points.inputs, constants))

    def _best_start(self, terms: Sequence[Term], descent: int) -> list[Array]:
        """Give one term after another the start that best explains what those before it leave."""
        chosen = {index: 0 for index, term in enumerate(terms) if not term.inner_constants}
        for index, term in enumerate(terms):
            if index not in chosen:
                starts = self._starts(term).columns
                among = np.arange(descent % len(starts), len(starts), self.effort.descents)
                earlier = [terms[number] for number in chosen]
                columns = [self._starts(terms[number]).columns[start] for number, start in chosen.items()]
                chosen[index] = among[self._errors_with(term, starts[among], earlier, columns).argmin()]
        return [self._starts(term).constants[chosen[index]] for index, term in enumerate(terms)]

    def _errors_with(self, term: Term, starts: Array, earlier: list[Term], columns: list[Array]) -> Array:
        """Compute the squared error with each of a term's starts, beside the earlier terms."""
        basis, _, wanted = self._system(earlier, columns)
        starts = starts / (self._spread if term.coefficient is None else _largest(starts)[:, None])
        both = np.vstack([wanted, starts])
        orthonormal = np.linalg.qr(basis.T)[0]
        both -= both @ orthonormal @ orthonormal.T
        left, added = both[0], both[1:]
        if term.coefficient is None:
            errors = ((left - added) ** 2).sum(1)
        else:
            errors = left @ left - (added @ left) ** 2 / ((added**2).sum(1) + 1e-20)
        return np.where(np.isfinite(errors), errors, np.inf)

    def _system(self, terms: Sequence[Term], columns: Sequence[Array]) -> tuple[Array, Array, Array]:
        """Return the columns that have a coefficient, scaled to 1, their scales, and what they are to add up to."""
        wanted = self.points.weighted(self.points.target)
        linear = []
        for term, column in zip(terms, columns, strict=True):
            if term.coefficient is None:
                wanted = wanted - column
            else:
                linear.append(column)
        basis = np.array(linear).reshape(len(linear), len(wanted))
        scales = _largest(basis)
        return basis / scales[:, None], scales, wanted / self._spread

    def _solve(self, terms: Sequence[Term], columns: Sequence[Array]) -> tuple[Array, Array] | None:
        """Return the coefficients, and the relative error at each point."""
        basis, scales, wanted = self._system(terms, columns)
        if not math.isfinite(scales.sum() + wanted.sum()):
            return None
        solution = np.linalg.lstsq(basis.T, wanted, rcond=1e-13)[0]
        return solution / scales * self._spread, wanted - solution @ basis

    def _descend(self, terms: Sequence[Term], start: list[Array]) -> FittedSum | None:
        count = len(self.points.target)
        columns = [np.empty(count) for _ in terms]
        known: list[list[float] | None] = [None] * len(terms)

        def solve(inner: Array) -> tuple[Array, Array] | None:
            """Solve at some inner constants. Only the terms whose own have moved are computed again."""
            remaining = inner.tolist()
            for index, term in enumerate(terms):
                own, remaining = remaining[: term.inner_constants], remaining[term.inner_constants :]
                if own != known[index]:
                    columns[index][:] = self._column(term, own) if own else self._starts(term).columns[0]
                    known[index] = own
            return self._solve(terms, columns)

        def errors(inner: Array) -> Array:
            solved = solve(inner)
            return np.full(count, OVERFLOW) if solved is None else solved[1]

        inner = np.concatenate(start)
        if 0 < len(inner) <= count:
            from scipy.optimize import leastsq

            evaluations = self.effort.iterations * (len(inner) + 1)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that it has used up its evaluations
                inner = leastsq(errors, inner, ftol=self.effort.tolerance, xtol=1e-15, maxfev=evaluations, factor=1)[0]
        solved = solve(inner)
        if solved is None:
            return None
        coefficients = iter(solved[0].tolist())
        constants = []
        for term, own in zip(terms, known, strict=True):
            values = list(own or ())
            if term.coefficient is not None:
                values.insert(term.coefficient, next(coefficients))
            constants.append(tuple(values))
        error = math.sqrt(solved[1] @ solved[1] / count)
        return FittedSum(tuple(terms), tuple(constants), error) if math.isfinite(error + solved[0].sum()) else None


def _inner(term: Term, constants: tuple[float, ...]) -> Array:
    return np.array([value for index, value in enumerate(constants) if index != term.coefficient])


def _largest(columns: Array) -> Array:
    """Find each column's largest magnitude, or a tiny number for one of zeros."""
    largest: Array = np.maximum(np.abs(columns).max(1), 1e-300)
    return largest


def _starting_values(expression: Expression, inputs: Mapping[str, Array], count: int) -> Array:
    """Draw starts on the scale of the columns that they meet, always the same ones: (constants, count).

    The argument of a function comes out near 1, and a summand near the size of its neighbour. So the C of exp(C*x)
    starts near 1e9 where x is in nanoseconds.
    """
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

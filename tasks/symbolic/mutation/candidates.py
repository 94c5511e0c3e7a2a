"""From a mutated tree to a candidate: fit it relaxed, snap its numbers, and count what it takes to describe."""

import math
import operator
import random
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from litpolicy.runtime.types import Array
from litpolicy.tasks.symbolic.constants import EXACT_ERROR, THOROUGH, FittedSum
from litpolicy.tasks.symbolic.expression import Expression, Language, parse
from litpolicy.tasks.symbolic.points import Points
from litpolicy.tasks.symbolic.selection.noise import NATS_PER_SYMBOL, nats_of_symbols, nats_per_constant, noise_models
from litpolicy.tasks.symbolic.terms import Term

from .log_table import LogTable
from .pieces import Library, PieceDrawer
from .relaxing import Solution, TreeModel
from .snapping import snapped
from .tidying import tidy
from .trees import Product, Speller, Sum, depth_of, products_in

PIECES = 3000
MAX_PRODUCTS = 12
MAX_DEPTH = 3
MAX_SIZE = 100  # symbols. With the next, this keeps a formula within what `parse_stored` reads.
MAX_FITTED = 24  # constants
MAX_RELAXED = 8  # variables
SNAPPINGS = 3
SETTLING_STEPS = 10
FEWEST_POINTS = 10


@dataclass(frozen=True)
class CandidateTree:
    """A fitted tree.

    Attributes:
        noise: The number of the kind of noise that it was fitted for.
        log_error: The nats that each target takes, given the formula.
        cost: The nats that the formula takes.
    """

    tree: Sum
    noise: int
    log_error: float
    cost: float

    def length(self, count: float, floor: float = -math.inf) -> float:
        """Return the description length, if there were so many points and no `log_error` below a floor."""
        return self.cost + count * max(self.log_error, floor)


class CandidateFitter:
    """Fits trees on the training points, within a language. It keeps nothing of a search, so searches can share it.

    Attributes:
        noises: How many kinds of noise there are to fit for.
        library: Gives the random pieces of a seed.
    """

    def __init__(self, train: Points, language: Language) -> None:
        self.points = train.thinned(THOROUGH.points)
        self.language = language
        self.table = LogTable(self.points)
        self._weights: list[Array] = [
            noise.train.weighted(np.ones(self.table.count)) / (noise.train.spread * math.sqrt(self.table.count))
            for noise in noise_models(self.points, None)
        ]
        self.noises = len(self._weights)
        self._log_scales = [-float(np.log(weights).mean()) for weights in self._weights]
        self._parsed = lru_cache(1 << 14)(self._parse)
        self.library = lru_cache(2)(self._draw_library)  # for a search and its control

    def log_error_of(self, error: float) -> float:
        """Return the least `log_error` that a candidate with this relative error has, under any kind of noise."""
        return math.log(error) + min(self._log_scales)

    def relaxed(self, tree: Sum, noise: int, rng: random.Random) -> TreeModel:
        """Free the powers of the positive variables: of all, or where there are many, of those in use and some more."""
        variables = self.table.positive
        if len(variables) > MAX_RELAXED:
            used = [index for index in variables if any(product.powers[index] for product in products_in(tree))]
            variables = sorted(list(dict.fromkeys(used + rng.sample(variables, MAX_RELAXED)))[:MAX_RELAXED])
        return TreeModel(tree, self.table, self.points.target, self._weights[noise], variables)

    def candidate(
        self, tree: Sum, noise: int, rng: random.Random, floor: float = EXACT_ERROR, worst: float = math.inf
    ) -> CandidateTree | None:
        """Fit a tree, and simplify it as if its relative error were at least `floor`.

        Return None if it is too large or not finite, or if its `log_error` is over `worst`.
        """
        if len(list(products_in(tree))) > MAX_PRODUCTS or depth_of(tree) > MAX_DEPTH:
            return None
        model = self.relaxed(tree, noise, rng)
        solution = model.fit()
        if solution is None or _log_error(solution) + self._log_scales[noise] > worst:
            return None
        # While a shape is wrong, odd exponents mend its errors. Counting fewer points gets rid of them.
        count = self.table.count * min(1, FEWEST_POINTS / self.table.count) ** rng.random()
        for _ in range(SNAPPINGS):
            simpler = snapped(model, solution, count, floor, self.language)
            if simpler is None and model.relaxed is None:
                break
            model = self._settled(tidy(simpler or model.tree(solution.parameters, {})), noise)
            solution = model.fit(SETTLING_STEPS)
            if solution is None:
                return None
        return self._measured(model, solution, noise)

    def as_it_is(self, tree: Sum, noise: int) -> CandidateTree | None:
        """Fit only the numbers of a tree that are not plain."""
        model = self._settled(tree, noise)
        solution = model.fit()
        return None if solution is None else self._measured(model, solution, noise)

    def unsnapped(self, candidate: CandidateTree) -> CandidateTree | None:
        """Fit the powers that the positive variables have in a candidate's outer terms.

        A tiny nudge keeps them from being plain.
        """
        nudges = [1 + 1e-9 * (index in self.table.positive) for index in range(self.table.variables)]
        tree = tuple(term._replace(powers=tuple(map(operator.mul, term.powers, nudges))) for term in candidate.tree)
        return self.as_it_is(tree, candidate.noise)

    def fitted_sum(self, candidate: CandidateTree) -> FittedSum:
        """Write a candidate as the terms of an expression, with any intercept last."""
        spelt = [self._spelt(term) for term in sorted(candidate.tree, key=lambda term: term.is_number)]
        terms = tuple(Term.of(parsed.tree) for one in spelt if (parsed := self._parsed(one.text)))
        error = math.exp(candidate.log_error - self._log_scales[candidate.noise])
        return FittedSum(terms, tuple(tuple(one.constants) for one in spelt), error)

    def _draw_library(self, seed: int) -> Library:
        """Draw pieces, and keep those that the language can state."""
        drawer = PieceDrawer(self.table, random.Random(seed))
        pieces = dict.fromkeys([self.table.one, *(drawer.piece() for _ in range(PIECES))])
        return Library([piece for piece in pieces if self._parsed(self._spelt(piece).text)], self.table)

    def _settled(self, tree: Sum, noise: int) -> TreeModel:
        return TreeModel(tree, self.table, self.points.target, self._weights[noise], None)

    def _measured(self, model: TreeModel, solution: Solution, noise: int) -> CandidateTree | None:
        tree = model.tree(solution.parameters, {})
        spelt = list(map(self._spelt, tree))
        terms = list(filter(None, (self._parsed(one.text) for one in spelt)))
        constants = [value for one in spelt for value in one.constants]
        size = sum(term.size + 1 for term in terms) - 1
        is_too_long = size > MAX_SIZE or len(constants) > min(MAX_FITTED, self.table.count - 1)
        if len(terms) < len(tree) or is_too_long or not math.isfinite(sum(constants)):
            return None
        log_error = _log_error(solution)
        cost = sum(map(nats_of_symbols, terms)) + NATS_PER_SYMBOL * (len(terms) - 1)
        cost += nats_per_constant(log_error, self.table.count) * len(constants)
        return CandidateTree(tree, noise, log_error + self._log_scales[noise], cost)

    def _spelt(self, term: Product) -> Speller:
        return Speller(term, self.language.variables, has_sqrt="sqrt" in self.language.operators)

    def _parse(self, text: str) -> Expression | None:
        """Read an outer term, which has its coefficient in any language."""
        operators = (*self.language.operators, "*")
        expression = parse(text, replace(self.language, operators=operators, constants=True), is_our_own=True)
        return expression if expression and (expression.constants == 1 or self.language.constants) else None


def _log_error(solution: Solution) -> float:
    return math.log(max(solution.squared_error, EXACT_ERROR**2)) / 2

"""Score an answer in a search: each of its terms gets a coefficient, and the sum an intercept."""

import ast
import math
from collections.abc import Sequence
from functools import lru_cache

from .constants import EXACT_ERROR, QUICK, ConstantFitter, Fit
from .expression import CONSTANT, MAX_CHARACTERS, Language, parse
from .fitting import INVALID
from .points import Formula, Points
from .terms import Term, summands, total

MAX_INNER_CONSTANTS = 4
REMEMBERED = 1 << 15
INTERCEPT = Term.of(ast.Name(CONSTANT))


class Scorer:
    """Fits each distinct sum of terms once, quickly, whatever their order and however they are spaced."""

    def __init__(self, language: Language, points: dict[str, Points], length_cost: float) -> None:
        self.language = language
        self.points = points
        self.length_cost = length_cost
        self._count = len(points["train"].target)
        self._fitter = ConstantFitter(points["train"], QUICK)
        self.fit_of = lru_cache(REMEMBERED)(self._fit_of)
        self._fit = lru_cache(REMEMBERED)(self._fitter.fit)
        self._terms_in = lru_cache(REMEMBERED)(self._parsed_terms)

    def merit(self, fit: Fit, error: float | None = None) -> float:
        """Count the digits that a fit gets right, less what it takes to write the formula down.

        In the terms of description length, a symbol is worth about one digit of one point, and a constant one point.
        """
        digits = -math.log10(max(fit.error if error is None else error, EXACT_ERROR))
        return digits - (fit.size + len(fit.values) * max(digits, 0)) / self._count

    def reward(self, answer: str, split: str) -> float:
        """Return the merit on a split less the cost of length, but never less than an invalid answer gets."""
        fit = self.fit_of(answer)
        if fit is None:
            return INVALID
        error = fit.error if split == "train" else formula_of(fit).error(self.points[split])
        return max(INVALID, self.merit(fit, error) - self.length_cost * fit.size)

    def _fit_of(self, answer: str) -> Fit | None:
        """Fit what precedes the closing quote."""
        text, quote, _ = answer.partition('"')
        if not quote or len(text) > MAX_CHARACTERS:
            return None
        parts = [self._terms_in(part) for part in _outer_parts(text)]
        terms = self._usable([term for part in parts for term in part]) if all(parts) else []
        return self._fit((*sorted(terms, key=lambda term: term.text), INTERCEPT)) if terms else None

    def _parsed_terms(self, text: str) -> list[Term]:
        expression = parse(text, self.language)
        return [] if expression is None else [Term.with_coefficient(tree) for tree, _ in summands(expression.tree)]

    def _usable(self, terms: Sequence[Term]) -> list[Term]:
        """Leave out the terms that are not finite, and those whose constants are too many to fit."""
        kept: list[Term] = []
        inner = 0
        for term in terms:
            is_repeat = term == INTERCEPT or (term in kept and not term.inner_constants)
            constants = 1 + len(kept) + inner + term.expression.constants
            has_room = inner + term.inner_constants <= MAX_INNER_CONSTANTS and constants < self._count
            if has_room and not is_repeat and self._fitter.can_fit(term):
                kept.append(term)
                inner += term.inner_constants
        return kept


def _outer_parts(text: str) -> list[str]:
    """Cut a sum at its outer plus signs. Terms recur far more often than sums, so each is parsed only once."""
    parts: list[str] = []
    for piece in text.split(" + "):
        if parts and parts[-1].count("(") > parts[-1].count(")"):
            parts[-1] += f" + {piece}"
        else:
            parts.append(piece)
    return parts


def formula_of(fit: Fit) -> Formula:
    """Join a fit's terms into one formula."""
    return Formula(total(fit.terms), fit.values)

"""Score an answer: read its expression, fit the constants on the training points, and reward accuracy less size."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from .constants import EXACT_ERROR, QUICK, THOROUGH, ConstantFitter, FittedSum
from .expression import MAX_CHARACTERS, Language, parse
from .points import Formula, Points, r2_of
from .terms import INTERCEPT, Term, summands

INVALID = -1.0  # the lowest reward
MAX_INNER_CONSTANTS = 4
REMEMBERED = 1 << 15


class FormulaScorer:
    """Fits and rewards answers. Each distinct formula is fitted once.

    Args:
        language: What an answer may use.
        points: By split. Constants are fitted on `train`.
        length_cost: What each operator, variable and number takes off the reward.
        search: Give each term a coefficient and the sum an intercept, fit quickly, and measure accuracy by `merit`.
            Otherwise an expression is fitted thoroughly as it was written, and measured by R².
    """

    def __init__(self, language: Language, points: dict[str, Points], length_cost: float, *, search: bool) -> None:
        self.language = language
        self.points = points
        self.length_cost = length_cost
        self.search = search
        self._count = len(points["train"].target)
        self._fitter = ConstantFitter(points["train"], QUICK if search else THOROUGH)
        self._fit_text = lru_cache(REMEMBERED)(self._fit_with_coefficients if search else self._fit_as_written)
        self._fit_terms = lru_cache(REMEMBERED)(self._fitter.fit)
        self._terms_in = lru_cache(REMEMBERED)(self._terms_with_coefficients)
        self._held_out_error = lru_cache(REMEMBERED)(lambda fit, split: fit.formula.error(points[split]))

    def fit(self, answer: str) -> FittedSum | None:
        """Fit the expression that precedes an answer's closing quote. Return None if there is no valid one."""
        text, quote, _ = answer.partition('"')
        return self._fit_text(text) if quote and len(text) <= MAX_CHARACTERS else None

    def reward(self, answer: str, split: str) -> float:
        """Return the accuracy on a split less the cost of length, but never less than an invalid answer gets."""
        fit = self.fit(answer)
        if fit is None:
            return INVALID
        error = fit.error if split == "train" else self._held_out_error(fit, split)
        accuracy = self.merit(fit, error) if self.search else r2_of(error)
        return max(INVALID, accuracy - self.length_cost * fit.size)

    def merit(self, fit: FittedSum, error: float | None = None) -> float:
        """Count the digits that a fit gets right, less what it takes to write the formula down.

        In the terms of description length, a symbol is worth about one digit of one point, and a constant one point.
        """
        digits = -math.log10(max(fit.error if error is None else error, EXACT_ERROR))
        return digits - (fit.size + len(fit.values) * max(digits, 0)) / self._count

    def _fit_as_written(self, text: str) -> FittedSum | None:
        """Fit an expression's own constants. The result has one term, the whole, so that it keeps its form."""
        written = parse(text, self.language)
        if written is None:
            return None
        spelling = written.text()
        if spelling != text:  # a checkpoint keeps the standard spelling, so that must be within the limits too
            return self._fit_text(spelling)
        values: tuple[float, ...] = ()
        if written.constants:
            fit = self._fit_terms(tuple(Term.of(tree, sign) for tree, sign in summands(written.tree)))
            if fit is None:
                return None
            values = fit.values
        train = self.points["train"]
        predicted = Formula(written, values).predict(train)
        if not np.isfinite(predicted).all():
            return None
        return FittedSum((Term(spelling, 1, written, None),), (values,), train.error(predicted))

    def _fit_with_coefficients(self, text: str) -> FittedSum | None:
        """Fit a sum's usable terms and an intercept, in an order that does not depend on how they were written."""
        parts = [self._terms_in(part) for part in _outer_parts(text)]
        terms = self._usable([term for part in parts for term in part]) if all(parts) else []
        return self._fit_terms((*sorted(terms, key=lambda term: term.text), INTERCEPT)) if terms else None

    def _terms_with_coefficients(self, text: str) -> list[Term]:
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

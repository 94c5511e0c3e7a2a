"""How well an expression explains a table, with the constants that it has itself."""

from functools import lru_cache

from .constants import THOROUGH, ConstantFitter
from .expression import Expression, Language, parse
from .points import Formula as Formula
from .points import Points as Points
from .terms import Term, summands

INVALID = -1.0
EXACT = 1 - 1e-12  # an R² that only rounding keeps from 1


class Fitter:
    """Turns answers into formulas, and remembers each expression's fit."""

    def __init__(self, language: Language, points: dict[str, Points], length_cost: float) -> None:
        self.language = language
        self.points = points
        self.length_cost = length_cost
        self._constants = ConstantFitter(points["train"], THOROUGH)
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
        return self._fitted(expression) if expression.constants else Formula(expression, ())

    def _fitted(self, expression: Expression) -> Formula | None:
        fit = self._constants.fit([Term.of(tree, sign) for tree, sign in summands(expression.tree)])
        return None if fit is None else Formula(expression, fit.values)

"""A search's front of accuracy against complexity. Training points nominate, and validation points choose."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from litpolicy.runtime.types import Json

from .constants import EXACT_ERROR, THOROUGH, ConstantFitter, FittedSum
from .expression import parse_stored
from .points import Formula, Points
from .scoring import FormulaScorer
from .terms import Term, simpler_sums

MAX_DIGITS = 15
MAX_SIMPLIFICATIONS = 4
PATIENCE_PER_SYMBOL = 100  # samples: the longer an exact formula, the likelier a shorter one


@dataclass(frozen=True)
class FrontEntry:
    """A formula whose fit's error is that on all the training points."""

    fit: FittedSum
    val_error: float


class Front:
    """The best formulas so far.

    Attributes:
        entries: Smallest first. Each has more merit than the one before, and no higher validation error.
        samples: How many answers have been looked at.
    """

    def __init__(self, scorer: FormulaScorer) -> None:
        self.scorer = scorer
        self.entries: list[FrontEntry] = []
        self.samples = 0
        self._best_since = 0  # the count of samples when the most accurate formula was found
        self._records: dict[int, float] = {}  # the highest merit at each size, of the answers that were refined
        self._train = scorer.points["train"]
        self._val = scorer.points.get("val", self._train)
        self._fitter = ConstantFitter(self._train, THOROUGH)
        self._rounded = lru_cache(256)(self._round)

    @property
    def is_solved(self) -> bool:
        """Whether only rounding is left, on training and validation points, and no shorter form has come up of late."""
        if not self.entries or max(self.entries[-1].fit.error, self.entries[-1].val_error) > EXACT_ERROR:
            return False
        return self.samples - self._best_since >= PATIENCE_PER_SYMBOL * self.entries[-1].fit.size

    def formulas(self) -> list[Formula]:
        """List the front, most accurate first, with no more digits in the constants than the points bear out."""
        return [self._rounded(entry.fit) for entry in reversed(self.entries)]

    def best(self) -> Formula | None:
        """Return the most accurate formula, with its constants rounded."""
        return self._rounded(self.entries[-1].fit) if self.entries else None

    def add(self, answers: list[str]) -> None:
        """Refine each answer that has more merit than all of its size or less before it, and choose again."""
        self.samples += len(answers)
        merit = self.scorer.merit
        fits = set(filter(None, map(self.scorer.fit, answers)))
        found: list[FittedSum] = []
        for fit in sorted(fits, key=lambda fit: (fit.size, fit.error, fit.texts)):
            if all(merit(fit) > record for size, record in self._records.items() if size <= fit.size):
                self._records[fit.size] = merit(fit)
                found += self._refined(fit)
        before = self.entries[-1:]
        self._choose(found)
        if self.entries[-1:] != before:
            self._best_since = self.samples
            self._simplify_the_best()

    def _simplify_the_best(self) -> None:
        """Try other spellings of the most accurate formula, for as long as one of them takes its place."""
        for _ in range(MAX_SIMPLIFICATIONS):
            best = self.entries[-1]
            others = dict.fromkeys(self.scorer.fit(f'{text}"') for text in simpler_sums(best.fit.terms))
            self._choose(fit for rough in others if rough is not None for fit in self._refined(rough))
            if self.entries[-1] == best:
                return

    def _refined(self, rough: FittedSum) -> Iterator[FittedSum]:
        """Fit thoroughly, and then again and again without the term that is missed least."""
        fit = self._fitter.fit(rough.terms, rough.constants)
        while fit is not None:
            yield fit
            shorter = []
            for index in range(len(fit.terms)) if len(fit.terms) > 1 else ():
                terms = fit.terms[:index] + fit.terms[index + 1 :]
                shorter.append(self._fitter.fit(terms, fit.constants[:index] + fit.constants[index + 1 :]))
            fit = max(filter(None, shorter), key=self.scorer.merit, default=None)

    def _choose(self, fits: Iterable[FittedSum]) -> None:
        candidates = list(self.entries)
        for fit in fits:
            errors = [max(fit.formula.error(points), EXACT_ERROR) for points in (self._train, self._val)]
            if max(errors) < math.inf:
                candidates.append(FrontEntry(FittedSum(fit.terms, fit.constants, errors[0]), errors[1]))
        self.entries = []
        for entry in sorted(candidates, key=_rank):
            if not self.entries or self._improves(entry, self.entries[-1]):
                self.entries.append(entry)

    def _improves(self, larger: FrontEntry, smaller: FrontEntry) -> bool:
        has_more_merit = self.scorer.merit(larger.fit) > self.scorer.merit(smaller.fit)
        return has_more_merit and larger.val_error <= smaller.val_error

    def _round(self, fit: FittedSum) -> Formula:
        expression = fit.formula.expression
        points = self._fitter.points
        constants = list(fit.values)
        allowed = max(EXACT_ERROR, fit.formula.error(points) * (1 + 0.2 / len(points.target)))
        for index, value in enumerate(fit.values):
            for digits in range(1, MAX_DIGITS + 1):
                constants[index] = float(f"{value:.{digits}g}")
                if Formula(expression, tuple(constants)).error(points) <= allowed:
                    break
                constants[index] = value
        return Formula(expression, tuple(constants))

    def state_dict(self) -> Json:
        """Return what a checkpoint keeps."""
        fits = [entry.fit for entry in self.entries]
        formulas = [{"terms": fit.texts, "constants": [list(own) for own in fit.constants]} for fit in fits]
        counts = {"samples": self.samples, "best_since": self._best_since}
        return {"formulas": formulas, "records": dict(self._records), **counts}

    def load_state_dict(self, stored: Json, *, is_same_table: bool) -> None:
        """Go on from a checkpoint's front. On another table, its formulas are fitted and chosen again."""
        fits = []
        for formula in stored["formulas"]:
            terms = _stored_terms(formula["terms"], self._train)
            constants = tuple(map(tuple, formula["constants"]))
            if terms:
                fits.append(FittedSum(terms, constants, 0.0) if is_same_table else self._fitter.fit(terms))
        self.entries = []
        self._choose(filter(None, fits))
        self._records = dict(stored["records"]) if is_same_table else {}
        self.samples = stored["samples"]
        self._best_since = stored["best_since"]


def _stored_terms(texts: list[str], points: Points) -> tuple[Term, ...]:
    """Parse a stored formula's terms. There are none if it needs a variable that the points lack."""
    expressions = [parse_stored(text, points.inputs) for text in texts]
    trees = [expression.tree for expression in expressions if expression is not None]
    return tuple(map(Term.of, trees)) if len(trees) == len(texts) else ()


def _rank(entry: FrontEntry) -> tuple[int, float, int, list[str]]:
    return entry.fit.size, entry.val_error, len(entry.fit.values), entry.fit.texts

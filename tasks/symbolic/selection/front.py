"""A search's front of accuracy against complexity. Training points nominate, and description length chooses."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from litpolicy.runtime.types import Json
from litpolicy.tasks.symbolic.constants import EXACT_ERROR, FittedSum
from litpolicy.tasks.symbolic.expression import parse_stored
from litpolicy.tasks.symbolic.points import Formula, Points
from litpolicy.tasks.symbolic.scoring import FormulaScorer
from litpolicy.tasks.symbolic.terms import INTERCEPT, Term, simpler_sums

from .noise import NoiseModel, noise_models

MAX_SIMPLIFICATIONS = 4
LEAST_GAIN = 1.0  # nats: with less, the best formula has only been found again
NEAR_MISS = 10.0  # nats that a formula may yet gain from a thorough fit
PATIENCE_PER_SYMBOL = 100  # samples: the longer an exact formula, the likelier a shorter one


@dataclass(frozen=True)
class FrontEntry:
    """A formula with its description length, under the kind of noise that makes that shortest."""

    fit: FittedSum
    length: float
    noise: NoiseModel

    @property
    def is_constant(self) -> bool:
        """Whether the formula is one number."""
        return self.fit.terms == (INTERCEPT,)


class Front:
    """The best formulas so far.

    Attributes:
        entries: Smallest first, from a constant on. Each describes the points in fewer nats than the one before.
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
        self._noises = noise_models(self._train, scorer.points.get("val"))
        self._rounded = lru_cache(256)(lambda entry: entry.noise.rounded(entry.fit.formula))

    @property
    def is_solved(self) -> bool:
        """Whether only rounding is left, on training and validation points, and no shorter form has come up of late."""
        if not self.entries:
            return False
        best = self.entries[-1].fit
        is_exact = all(best.formula.error(points) <= EXACT_ERROR for points in (self._train, self._val))
        return is_exact and self.stale_samples >= PATIENCE_PER_SYMBOL * best.size

    @property
    def stale_samples(self) -> int:
        """How many answers have been looked at since the most accurate formula was found."""
        return self.samples - self._best_since

    @property
    def has_found_a_formula(self) -> bool:
        """Whether any formula describes the points better than a constant."""
        return bool(self.entries) and not self.entries[-1].is_constant

    def formulas(self) -> list[Formula]:
        """List the front, most accurate first, with no more digits in the constants than the points bear out."""
        return [self._rounded(entry) for entry in reversed(self.entries)]

    def standard_errors(self) -> list[list[float | None]]:
        """List those of the constants of each of `formulas`."""
        return [entry.noise.standard_errors(entry.fit.formula) for entry in reversed(self.entries)]

    def best(self) -> Formula | None:
        """Return the most accurate formula, with its constants rounded."""
        return self._rounded(self.entries[-1]) if self.entries else None

    def add(self, answers: list[str], mutants: Iterable[FittedSum] = ()) -> None:
        """Refine each answer that has more merit than all of its size or less before it, and choose again.

        `mutants` are fitted formulas that count as no samples, and need no pruning.
        """
        self.samples += len(answers)
        merit = self.scorer.merit
        fits = set(filter(None, map(self.scorer.fit, answers)))
        found = [] if self.entries else self._constants()
        for fit in sorted(fits, key=lambda fit: (fit.size, fit.error, fit.texts)):
            if all(merit(fit) > record for size, record in self._records.items() if size <= fit.size):
                self._records[fit.size] = merit(fit)
                found += self._refined(fit)
        for mutant in filter(self._is_promising, mutants):
            found += filter(None, (noise.fit(mutant.terms, mutant.constants) for noise in self._noises))
        before = self.entries[-1].length if self.entries else math.inf
        self._choose(found)
        if self.entries and self.entries[-1].length < before - LEAST_GAIN:
            self._best_since = self.samples
            self._simplify_the_best()

    def _is_promising(self, fit: FittedSum) -> bool:
        length = self._entry(fit).length
        return all(length < entry.length + NEAR_MISS for entry in self.entries if entry.fit.size <= fit.size)

    def _constants(self) -> list[FittedSum]:
        """Fit a constant, which every formula has to beat."""
        return list(filter(None, (noise.fit([INTERCEPT]) for noise in self._noises)))

    def _simplify_the_best(self) -> None:
        """Try other spellings of the most accurate formula, for as long as one of them takes its place."""
        for _ in range(MAX_SIMPLIFICATIONS):
            best = self.entries[-1]
            others = dict.fromkeys(self.scorer.fit(f'{text}"') for text in simpler_sums(best.fit.terms))
            self._choose(fit for rough in others if rough is not None for fit in self._refined(rough))
            if self.entries[-1] == best:
                return

    def _refined(self, rough: FittedSum) -> Iterator[FittedSum]:
        for noise in self._noises:
            yield from self._pruned(rough, noise)

    def _pruned(self, rough: FittedSum, noise: NoiseModel) -> Iterator[FittedSum]:
        """Fit thoroughly, and then again and again without the term that is missed least."""
        fit = noise.fit(rough.terms, rough.constants)
        while fit is not None:
            yield fit
            shorter = []
            for index in range(len(fit.terms)) if len(fit.terms) > 1 else ():
                terms = fit.terms[:index] + fit.terms[index + 1 :]
                shorter.append(noise.fit(terms, fit.constants[:index] + fit.constants[index + 1 :]))
            fit = max(filter(None, shorter), key=self.scorer.merit, default=None)

    def _choose(self, fits: Iterable[FittedSum]) -> None:
        candidates = [*self.entries, *(entry for entry in map(self._entry, fits) if entry.length < math.inf)]
        self.entries = []
        for entry in sorted(candidates, key=_rank):
            if not self.entries or (entry.length < self.entries[-1].length and self._beats_the_constant(entry)):
                self.entries.append(entry)

    def _entry(self, fit: FittedSum) -> FrontEntry:
        measured = FittedSum(fit.terms, fit.constants, fit.formula.error(self._train))
        entries = (FrontEntry(measured, noise.description_length(fit.formula), noise) for noise in self._noises)
        return min(entries, key=lambda entry: entry.length)

    def _beats_the_constant(self, entry: FrontEntry) -> bool:
        first = self.entries[0]
        return not first.is_constant or entry.noise.beats(entry.fit.formula, first.fit.formula)

    def state_dict(self) -> Json:
        """Return what a checkpoint keeps."""
        fits = [entry.fit for entry in self.entries]
        formulas = [{"terms": fit.texts, "constants": [list(own) for own in fit.constants]} for fit in fits]
        counts = {"samples": self.samples, "best_since": self._best_since}
        return {"formulas": formulas, "records": dict(self._records), **counts}

    def load_state_dict(self, stored: Json, *, is_same_table: bool) -> None:
        """Go on from a checkpoint's front. On another table, its formulas are fitted and chosen again."""
        fits = [] if is_same_table or not stored["formulas"] else self._constants()
        for formula in stored["formulas"]:
            terms = _stored_terms(formula["terms"], self._train)
            constants = tuple(map(tuple, formula["constants"]))
            if terms and is_same_table:
                fits.append(FittedSum(terms, constants, 0.0))
            elif terms:
                fits += filter(None, (noise.fit(terms) for noise in self._noises))
        if is_same_table:
            self.entries = list(map(self._entry, fits))
            self._records = dict(stored["records"])
        else:
            self.entries = []
            self._records = {}
            self._choose(fits)
        self.samples = stored["samples"]
        self._best_since = stored["best_since"]


def _stored_terms(texts: list[str], points: Points) -> tuple[Term, ...]:
    """Parse a stored formula's terms. There are none if it needs a variable that the points lack."""
    expressions = [parse_stored(text, points.inputs) for text in texts]
    trees = [expression.tree for expression in expressions if expression is not None]
    return tuple(map(Term.of, trees)) if len(trees) == len(texts) else ()


def _rank(entry: FrontEntry) -> tuple[int, float, int, list[str]]:
    return entry.fit.size, entry.length, len(entry.fit.values), entry.fit.texts

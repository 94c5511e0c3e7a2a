"""A front that mutations feed as well as answers, and that can tell when only noise is left to fit."""

from threadpoolctl import threadpool_limits

from litpolicy.runtime.seeds import derive_seed, run_seed
from litpolicy.runtime.types import Json
from litpolicy.tasks.symbolic.constants import FittedSum
from litpolicy.tasks.symbolic.scoring import FormulaScorer
from litpolicy.tasks.symbolic.selection.front import Front

from .candidates import CandidateFitter
from .population import Population

NEWCOMERS = 16  # of each update's answers
# Mutations without a better formula, before a search stops at the noise floor.
PATIENCE = 2000
PATIENCE_IF_NOTHING_FITS = 8000
PATIENCE_PER_SQUARED_SYMBOL = 20
SYMBOLS_PER_CONSTANT = 3
AGREEING_ROUNDS = 3
DOUBT = 5  # how many times as long a search waits, if fewer rounds agree


class EvolvingFront(Front):
    """After each update's answers, makes so many `mutations`."""

    def __init__(self, scorer: FormulaScorer, fitter: CandidateFitter, mutations: int) -> None:
        super().__init__(scorer)
        self.mutations = mutations
        self._population = Population(fitter)
        self._stale_mutations = 0

    @property
    def is_at_the_noise_floor(self) -> bool:
        """Whether the most accurate formula leaves only noise, and mutations have long found no better one.

        A long formula with many constants may only mimic a shorter one, and a poor fit may have missed it altogether.
        A law is found again and again, whereas each round mimics it in another way.
        """
        if not self.entries:
            return False
        best = self.entries[-1]
        symbols = best.fit.size + SYMBOLS_PER_CONSTANT * len(best.fit.values)
        patience = PATIENCE + PATIENCE_PER_SQUARED_SYMBOL * symbols**2 + PATIENCE_IF_NOTHING_FITS * best.fit.error
        if self._population.agreeing_rounds < AGREEING_ROUNDS:
            patience *= DOUBT
        return self._stale_mutations >= patience and best.noise.leaves_only_noise(best.fit.formula)

    def advance(self, answers: list[str]) -> None:
        """Add some answers, and what comes of mutating the best of them along with earlier formulas."""
        with threadpool_limits(1):  # the matrices are tiny, and their sums must not depend on the number of cores
            self.add(answers, self._mutants(answers))
        self._stale_mutations = self._stale_mutations + self.mutations if self.stale_samples else 0

    def state_dict(self) -> Json:
        """Return what a checkpoint keeps."""
        evolution = {"population": self._population.state_dict(), "stale_mutations": self._stale_mutations}
        return super().state_dict() | (evolution if self.mutations else {})

    def load_state_dict(self, stored: Json, *, is_same_table: bool) -> None:
        """Go on from a checkpoint. On another table, the mutations start again."""
        super().load_state_dict(stored, is_same_table=is_same_table)
        if self.mutations and is_same_table and "population" in stored:
            self._population.load_state_dict(stored["population"])
            self._stale_mutations = stored["stale_mutations"]

    def _mutants(self, answers: list[str]) -> list[FittedSum]:
        if not self.mutations:
            return []
        fits = dict.fromkeys(filter(None, map(self.scorer.fit, answers)))
        newcomers = sorted(fits, key=self.scorer.merit, reverse=True)[:NEWCOMERS]
        best = [entry.fit for entry in self.entries]
        return self._population.evolve(newcomers, best, self.mutations, derive_seed(run_seed(), self.samples))

"""The formulas that are worth mutating, and the loop that mutates them."""

import math
import random
from collections import Counter
from collections.abc import Sequence

import numpy as np

from litpolicy.runtime.types import Json
from litpolicy.tasks.symbolic.constants import EXACT_ERROR, FittedSum

from .candidates import CandidateFitter, CandidateTree
from .moves import Mutator
from .trees import Sum, plain_lists, stored_tree, tree_of

# Members are compared as if there were only so many points. Few favour small formulas, which have room to grow.
FEW_POINTS = 4
MANY_POINTS = 100
KEPT = 100  # of the best members, at each of several such counts
TIRING = 4.0  # nats, times the square root of how often a member has been mutated
OTHER_NOISE = 0.2  # how often a mutation is fitted for a kind of noise that is drawn at random
MOST_LOST = 1.0  # nats at each point: a mutation that loses more is not worth simplifying
CLEAR_GAIN = 3.0  # nats
PATIENCE = 400  # mutations without a clear gain, after which the shortest rounds end
LONG_ROUND = 4  # every so many rounds go on from the best formulas so far
GOOD_ENOUGH = 3e-3  # a relative error. On exact points, a wrong shape can gain digits for ever by growing.


class Population:
    """Keeps the best candidate of each shape, and starts a new round from nothing whenever it is stuck.

    A wrong shape can fit well enough to crowd out the way to the right one, so many short rounds find more than one
    long round. Every second round has twice the patience, every fourth four times, and so on (after Luby et al. 1993).

    Attributes:
        agreeing_rounds: How many rounds have gone from nothing to about the shortest description of all.
    """

    def __init__(self, fitter: CandidateFitter) -> None:
        self.fitter = fitter
        self.members: dict[str, CandidateTree] = {}
        self._tries: Counter[str] = Counter()  # by shape
        self.agreeing_rounds = 0
        self._record = math.inf  # the shortest description of any finished round
        self._round = 0
        self._stale = 0  # mutations since the round's last clear gain

    def evolve(
        self, newcomers: Sequence[FittedSum], best: Sequence[FittedSum], mutations: int, seed: int
    ) -> list[FittedSum]:
        """Take in some formulas, and mutate. Return those that have become the best at their cost.

        Each also comes with fitted powers, in case the validation points speak against its plain ones. `best` has
        the best formulas of all rounds.
        """
        rng = random.Random(seed)
        before = self._pareto_front()
        with np.errstate(all="ignore"):
            if not self.members or self._stale >= PATIENCE * (self._round & -self._round):
                self._end_the_round()
                self._start_a_round(best, rng)
            floor = self.fitter.log_error_of(self._least_error)
            shortest = self._shortest(floor)
            self._take_in(newcomers, rng)
            for _ in range(mutations if self.members else 0):
                self._admit(self._child(self._parent(floor, rng), floor, rng))
            self._stale = 0 if self._shortest(floor) < shortest - CLEAR_GAIN else self._stale + mutations
            self._thin_out()
            found = [member for member in self._pareto_front() if member not in before]
            found += filter(None, [self.fitter.unsnapped(member) for member in found])
        return list(map(self.fitter.fitted_sum, found))

    def state_dict(self) -> Json:
        """Return what a checkpoint keeps."""
        members = {
            shape: [plain_lists(member.tree), member.noise, member.log_error, member.cost, self._tries[shape]]
            for shape, member in self.members.items()
        }
        counts = {"round": self._round, "stale": self._stale, "agreeing_rounds": self.agreeing_rounds}
        return {"members": members, "record": self._record, **counts}

    def load_state_dict(self, stored: Json) -> None:
        """Go on from a checkpoint's members, which were fitted on the same table."""
        for shape, (tree, noise, log_error, cost, tries) in stored["members"].items():
            self.members[shape] = CandidateTree(stored_tree(tree), noise, log_error, cost)
            self._tries[shape] = tries
        self.agreeing_rounds = stored["agreeing_rounds"]
        self._record = stored["record"]
        self._round = stored["round"]
        self._stale = stored["stale"]

    @property
    def _least_error(self) -> float:
        """The relative error below which this round sees no gain."""
        return GOOD_ENOUGH if self._round % LONG_ROUND else EXACT_ERROR

    def _end_the_round(self) -> None:
        shortest = self._shortest()
        if shortest < self._record - CLEAR_GAIN:
            self.agreeing_rounds = 0
        self._record = min(self._record, shortest)
        if self._round % LONG_ROUND and shortest < self._record + CLEAR_GAIN:
            self.agreeing_rounds += 1
        self.members.clear()
        self._tries.clear()

    def _start_a_round(self, best: Sequence[FittedSum], rng: random.Random) -> None:
        """Begin with a constant, and with the power law that relaxing it gives."""
        self._round += 1
        constant = (self.fitter.table.one,)
        for noise in range(self.fitter.noises):
            self._admit(self.fitter.as_it_is(constant, noise))
            self._admit(self.fitter.candidate(constant, noise, rng))
        if not self._round % LONG_ROUND:
            self._take_in(best, rng)

    def _take_in(self, fits: Sequence[FittedSum], rng: random.Random) -> None:
        for fit in fits:
            tree = tree_of(fit.formula, self.fitter.language.variables)
            self._admit(self.fitter.candidate(tree, rng.randrange(self.fitter.noises), rng))

    def _parent(self, floor: float, rng: random.Random) -> CandidateTree:
        """Choose the shortest description of a random number of points, passing over those that were tried often."""
        count = FEW_POINTS * (MANY_POINTS / FEW_POINTS) ** rng.random()
        members, tries = self.members, self._tries
        shape = min(members, key=lambda key: members[key].length(count, floor) + TIRING * tries[key] ** 0.5)
        self._tries[shape] += 1
        return self.members[shape]

    def _child(self, parent: CandidateTree, floor: float, rng: random.Random) -> CandidateTree | None:
        noise = rng.randrange(self.fitter.noises) if rng.random() < OTHER_NOISE else parent.noise
        tree = Mutator(self.fitter, self.fitter.library(self._round), noise, rng).mutated(parent.tree)
        worst = max(parent.log_error, floor) + MOST_LOST
        return self.fitter.candidate(tree, noise, rng, self._least_error, worst) if tree else None

    def _admit(self, candidate: CandidateTree | None) -> None:
        if candidate is None:
            return
        shape = _shape(candidate.tree)
        count = self.fitter.table.count
        gain = self.members[shape].length(count) - candidate.length(count) if shape in self.members else math.inf
        if gain > 0:
            self.members[shape] = candidate
        if gain > CLEAR_GAIN:
            self._tries[shape] = 0

    def _shortest(self, floor: float = -math.inf) -> float:
        count = self.fitter.table.count
        return min((member.length(count, floor) for member in self.members.values()), default=math.inf)

    def _thin_out(self) -> None:
        kept = set()
        for count in (FEW_POINTS, math.sqrt(FEW_POINTS * MANY_POINTS), MANY_POINTS, self.fitter.table.count):
            lengths = {shape: member.length(count) for shape, member in self.members.items()}
            kept.update(sorted(lengths, key=lengths.__getitem__)[:KEPT])
        self.members = {shape: member for shape, member in self.members.items() if shape in kept}

    def _pareto_front(self) -> list[CandidateTree]:
        """List the members that describe the points in fewer nats than all cheaper ones.

        The points count twice, since those of validation may yet bear out a formula that falls just short.
        """
        count = 2 * self.fitter.table.count
        front: list[CandidateTree] = []
        for member in sorted(self.members.values(), key=lambda member: member.cost):
            if not front or member.length(count) < front[-1].length(count):
                front.append(member)
        return front


def _shape(tree: Sum) -> str:
    """Write a tree without its numbers and variables."""
    terms = ("".join(sorted(f"{one.function}({_shape(one.argument)})" for one in term.factors)) for term in tree)
    return "+".join(sorted(terms))

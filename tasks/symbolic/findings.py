"""The best formulas among a run's answers: how they are chosen, stored, exported and put into words."""

import ast
import math
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from litpolicy.runtime.types import Array, Json, Metrics
from litpolicy.tasks.outcome import Outcome

from .constants import THOROUGH, ConstantFitter, Effort, FittedSum
from .expression import parse_stored
from .mutation.candidates import CandidateFitter
from .mutation.evolving import EvolvingFront
from .points import EXACT_R2, Formula, r2_of, variables_of
from .reporting import wording
from .reporting.export import described, plot_fit, plot_front, write_expressions
from .scoring import INVALID, FormulaScorer
from .selection.front import Front
from .terms import INTERCEPT, Term

REPEAT_SLOTS = 1 << 17  # sums that share a slot share their count of repeats, which bounds a checkpoint


class Findings(ABC):
    """Keeps the best formulas of the answers that it has seen. `names` are those of the inputs, then the target's."""

    def __init__(self, scorer: FormulaScorer, names: list[str]) -> None:
        self.scorer = scorer
        self.names = names
        self._r2 = lru_cache(256)(self._measure_r2)

    @abstractmethod
    def observe(self, split: str, answers: list[str]) -> Metrics:
        """Take in some answers, and score the best formula so far on their split."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Write the best formulas and their plots, if there are any."""

    @abstractmethod
    def state_dict(self) -> Json:
        """Return what a checkpoint keeps."""

    def reward(self, answer: str, split: str) -> float:
        """Score an answer on a split's points."""
        return self.scorer.reward(answer, split)

    def is_solved(self) -> bool:
        """Whether there is nothing left to find."""
        return False

    def baselines(self) -> dict[str, Metrics]:
        """Score on the test points what the best formula is to be compared with."""
        return {}

    def headline(self, outcome: Outcome) -> str:
        """Say how well the best formula fits."""
        return outcome.change(wording.HEADLINE_METRIC, "the best expression's R²")

    def remarks(self, outcome: Outcome) -> list[str]:
        """Return lines to show below the results."""
        return []

    def _measure_r2(self, formula: Formula, split: str) -> float:
        r2 = formula.r2(self.scorer.points[split])
        return INVALID if r2 is None else r2

    def _metrics(self, split: str, answers: list[str], best: Formula | None) -> Metrics:
        valid = sum(self.scorer.fit(answer) is not None for answer in answers)
        r2 = INVALID if best is None else self._r2(best, split)
        metrics = {"valid_fraction": valid / len(answers), "best_r2": r2}
        return metrics if split == "train" else metrics | {"exact": float(r2 >= EXACT_R2)}


class SampledFindings(Findings):
    """Without a search: expressions as the model wrote them, chosen by their size and their training R².

    Of a checkpoint's `state`, the expressions are kept that are valid on these points.
    """

    def __init__(self, scorer: FormulaScorer, names: list[str], state: Json) -> None:
        super().__init__(scorer, names)
        self._training_front = self._fits(f'{text}"' for text in state.get("found", ()))
        self._test_front: list[FittedSum] = []  # the same after a test, with that test's own samples

    def observe(self, split: str, answers: list[str]) -> Metrics:
        """Score the expression that fits the training points best, of these answers and those of training."""
        front = _pareto_front([*self._training_front, *self._fits(answers)])
        if split == "train":
            self._training_front = front
            self._test_front = []
        elif split == "test":
            self._test_front = front
        return self._metrics(split, answers, front[-1].formula if front else None)

    def export(self, folder: Path) -> None:
        """Write the best expressions, and a plot of the one that fits best."""
        formulas = [fit.formula for fit in reversed(self._test_front or self._training_front)]
        if not formulas:
            return
        points = self.scorer.points
        write_expressions(folder, [described(formula, points) for formula in formulas], self.names, {})
        rounded = tuple(float(f"{value:.4g}") for value in formulas[0].constants)
        plot_fit(formulas[0], points, self.names, formulas[0].expression.text(rounded), folder / "fit.png")

    def state_dict(self) -> Json:
        """Return the texts of the best expressions that training has sampled."""
        return {"found": [text for fit in self._training_front for text in fit.texts]}

    def _fits(self, answers: Iterable[str]) -> list[FittedSum]:
        return list(filter(None, map(self.scorer.fit, answers)))


def _pareto_front(fits: Iterable[FittedSum]) -> list[FittedSum]:
    """Keep the expressions that no other beats in both size and training R², smallest first. The last fits best."""

    def r2(fit: FittedSum) -> float:
        return min(r2_of(fit.error), EXACT_R2)  # rounding must not favour a longer form of the same thing

    kept: list[FittedSum] = []
    for fit in sorted(set(fits), key=lambda fit: (fit.size, -r2(fit), fit.texts)):
        if not kept or r2(fit) > r2(kept[-1]):
            kept.append(fit)
    return kept


class SearchFindings(Findings):
    """In a search: the front of the answers of training, and that of the control's.

    Args:
        table: The fingerprint of the points.
        repeat_cost: An answer whose sum earlier updates sampled n times earns this × log(1 + n) less in training.
        state: What a checkpoint has kept. If that was of another table, its formulas are fitted again.
        mutations: How many are made after each update, for each front.
    """

    def __init__(
        self, scorer: FormulaScorer, names: list[str], table: int, repeat_cost: float, state: Json, mutations: int = 0
    ) -> None:
        super().__init__(scorer, names)
        self.table = table
        self.repeat_cost = repeat_cost
        fitter = CandidateFitter(scorer.points["train"], scorer.language)
        self.front = EvolvingFront(scorer, fitter, mutations)
        self.control = EvolvingFront(scorer, fitter, mutations)
        is_same_table = state.get("table") == table
        self._repeats: Counter[int] = Counter(state.get("repeats") if is_same_table else None)
        for name, front in {"front": self.front, "control": self.control}.items():
            if name in state:
                front.load_state_dict(state[name], is_same_table=is_same_table)
        self._written = lru_cache(256)(
            partial(wording.written, names=variables_of(names[:-1]), points=scorer.points["train"])
        )

    def reward(self, answer: str, split: str) -> float:
        """Score an answer. In training, a sum that earlier updates have sampled is worth less."""
        reward = self.scorer.reward(answer, split)
        fit = self.scorer.fit(answer)
        if split != "train" or fit is None:
            return reward
        lowest = min(reward, INVALID / 2)  # or the policy would flee to invalid answers
        return max(lowest, reward - self.repeat_cost * math.log1p(self._repeats[_repeat_slot(fit)]))

    def observe(self, split: str, answers: list[str]) -> Metrics:
        """Add the answers of `train` or `control` to their front, and score the most accurate formula on a split."""
        if split == "control":
            self.control.advance(answers)
            return {}
        front: Front = self.front
        if split == "train":
            self.front.advance(answers)
            if self.repeat_cost:
                self._repeats.update(map(_repeat_slot, filter(None, map(self.scorer.fit, answers))))
        elif not front.samples:  # an untrained model has only these answers to show
            front = Front(self.scorer)
            front.add(answers)
        best = front.best()
        return self._metrics(split, answers, best) | {"size": float(best.expression.size if best else 0)}

    def is_solved(self) -> bool:
        """Whether the most accurate formula leaves only rounding or noise, and no better one has come up of late."""
        return self.front.is_solved or self.front.is_at_the_noise_floor

    def baselines(self) -> dict[str, Metrics]:
        """Score a linear fit on the test points, and the control's most accurate formula."""
        if "test" not in self.scorer.points:
            return {}
        formulas = {"linear_fit": self._linear_fit(), "no_training": self.control.best()}
        return {
            name: {"best_r2": self._r2(formula, "test"), "size": formula.expression.size}
            for name, formula in formulas.items()
            if formula is not None
        }

    def headline(self, outcome: Outcome) -> str:
        """State the most accurate formula, and how it stands beside the baselines."""
        best = self.front.best()
        if best is None:
            return super().headline(outcome)
        if not self.front.has_found_a_formula:
            return wording.nothing_found(self.names[-1], self.front.samples)
        return wording.search_headline(outcome, self.names[-1], self._written(best).text)

    def remarks(self, outcome: Outcome) -> list[str]:
        """List the front, and the constants of its most accurate formula."""
        if not self.front.has_found_a_formula:
            return []
        entries = self._entries()
        lines = wording.front_lines(entries, self.names[-1], self.front.samples, outcome.split)
        return [*lines, wording.constants_line(entries[0]["constants"])]

    def export(self, folder: Path) -> None:
        """Write the front, its plot, and a plot of the most accurate formula."""
        best = self.front.best()
        if best is None:
            return
        entries = self._entries()
        baselines = self.baselines()
        write_expressions(folder, entries, self.names, baselines)
        title = f"{self.names[-1]} = {entries[0]['formula']}"
        plot_fit(best, self.scorer.points, self.names, title, folder / "fit.png")
        plot_front(entries, baselines, folder / "front.png")

    def state_dict(self) -> Json:
        """Return both fronts. `chosen` is all that `predict` needs, since it may not have the table."""
        best = self.front.best()
        chosen = best and {"text": best.expression.text(), "constants": list(best.constants), "names": self.names}
        fronts = {"front": self.front.state_dict(), "control": self.control.state_dict()}
        return {"table": self.table, **fronts, "repeats": dict(self._repeats), "chosen": chosen}

    def _linear_fit(self) -> Formula | None:
        train = self.scorer.points["train"]
        terms = [Term.with_coefficient(ast.Name(variable)) for variable in train.inputs]
        on_all_points = Effort(len(train.target), 1, 1, THOROUGH.iterations, THOROUGH.tolerance)
        fit = ConstantFitter(train, on_all_points).fit([*terms, INTERCEPT])
        return fit.formula if fit else None

    def _entries(self) -> list[Json]:
        """Describe the front, most accurate first."""
        entries = []
        for formula, errors in zip(self.front.formulas(), self.front.standard_errors(), strict=True):
            texts = self._written(formula)
            pairs = zip(formula.constants, errors, strict=True)
            constants = [{"value": value, "standard_error": error} for value, error in pairs]
            scores = described(formula, self.scorer.points)
            entries.append({"formula": texts.text, "latex": texts.latex, **scores, "constants": constants})
        return entries


def _repeat_slot(fit: FittedSum) -> int:
    return zlib.crc32(" + ".join(fit.texts).encode()) % REPEAT_SLOTS


class ChosenFormula:
    """A search's most accurate formula, read from `chosen` in its state.

    Attributes:
        columns: The column of each variable that it uses.
    """

    def __init__(self, stored: Json) -> None:
        names = variables_of(stored["names"][:-1])
        expression = parse_stored(stored["text"], names)
        assert expression is not None
        used = {node.id for node in ast.walk(expression.tree) if isinstance(node, ast.Name)}
        self.columns = {variable: name for variable, name in names.items() if variable in used}
        self._formula = Formula(expression, tuple(stored["constants"]))

    def __call__(self, inputs: Mapping[str, Array], rows: int) -> Array:
        """Compute one value for each row, NaN where it has none."""
        return np.broadcast_to(self._formula.expression(inputs, self._formula.constants), rows)

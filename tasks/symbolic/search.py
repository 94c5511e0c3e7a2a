"""A search for a table's formula: its front, its baselines, and what it exports."""

import ast
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

import numpy as np

from litpolicy.runtime.types import Array, Json, Metrics

from .constants import THOROUGH, ConstantFitter, Effort
from .expression import parse_stored
from .findings import described, review_metrics, write_expressions
from .fitting import INVALID
from .front import Front
from .plots import plot_fit, plot_front
from .points import Formula
from .repeats import Repeats
from .scoring import INTERCEPT, Scorer, formula_of
from .terms import Term
from .writing import Written, written


class Search:
    """Keeps the front of the answers that were sampled in training.

    Args:
        names: Those of the inputs, and last of the target.
        table: Identifies the points.
    """

    def __init__(self, scorer: Scorer, names: list[str], table: int, repeat_cost: float) -> None:
        self.scorer = scorer
        self.names = names
        self.table = table
        self.repeat_cost = repeat_cost
        self.repeats = Repeats()
        self.front = Front(scorer)
        self.control = Front(scorer)
        self.written = lru_cache(256)(self._written)

    def reward(self, answer: str, split: str) -> float:
        """Score an answer. In training, a sum that earlier updates have sampled is worth less."""
        reward = self.scorer.reward(answer, split)
        fit = self.scorer.fit_of(answer)
        if split != "train" or fit is None:
            return reward
        lowest = min(reward, INVALID / 2)  # or the policy would flee to invalid answers
        return max(lowest, reward - self.repeat_cost * self.repeats.staleness(fit))

    def review(self, split: str, answers: list[str]) -> Metrics:
        """Add training answers to the front, and score its most accurate formula on a split."""
        if split == "control":
            self.control.add(answers)
            return {}
        front = self.front
        if split == "train":
            front.add(answers)
            if self.repeat_cost:
                self.repeats.add(filter(None, map(self.scorer.fit_of, answers)))
        elif not front.samples:  # an untrained model has only these answers to show
            front = Front(self.scorer)
            front.add(answers)
        best = front.best()
        valid = sum(self.scorer.fit_of(answer) is not None for answer in answers)
        metrics = review_metrics(split, valid / len(answers), best.r2(self.scorer.points[split]) if best else None)
        return metrics | {"size": float(best.expression.size if best else 0)}

    def baselines(self) -> dict[str, Metrics]:
        """Score a linear fit on the test points, and the control's most accurate formula."""
        test = self.scorer.points.get("test")
        scores = {}
        for name, formula in {"linear_fit": self._linear_fit(), "no_training": self.control.best()}.items():
            if formula is not None and test is not None:
                r2 = formula.r2(test)
                scores[name] = {"best_r2": INVALID if r2 is None else r2, "size": formula.expression.size}
        return scores

    def _linear_fit(self) -> Formula | None:
        train = self.scorer.points["train"]
        terms = [Term.with_coefficient(ast.Name(variable)) for variable in train.inputs]
        on_all_points = Effort(len(train.target), 1, 1, THOROUGH.iterations, THOROUGH.tolerance)
        fit = ConstantFitter(train, on_all_points).fit([*terms, INTERCEPT])
        return formula_of(fit) if fit else None

    def _written(self, formula: Formula) -> Written:
        train = self.scorer.points["train"]
        return written(formula, dict(zip(train.inputs, self.names, strict=False)), train)

    def entries(self) -> list[Json]:
        """Describe the front, most accurate first."""
        entries = []
        for formula in self.front.formulas():
            texts = self.written(formula)
            entries.append({"formula": texts.text, "latex": texts.latex, **described(formula, self.scorer.points)})
        return entries

    def export(self, folder: Path) -> None:
        """Write the front, its plot, and a plot of the most accurate formula."""
        best = self.front.best()
        if best is None:
            return
        entries = self.entries()
        baselines = self.baselines()
        write_expressions(folder, entries, self.names, baselines)
        title = f"{self.names[-1]} = {entries[0]['formula']}"
        plot_fit(best, self.scorer.points, self.names, title, folder / "fit.png")
        plot_front(entries, baselines, folder / "front.png")

    def stored(self) -> Json:
        """Return what a checkpoint keeps. `chosen` is all that `predict` needs, since it may not have the table."""
        best = self.front.best()
        chosen = best and {"text": best.expression.text(), "constants": list(best.constants), "names": self.names}
        fronts = {"front": self.front.stored(), "control": self.control.stored()}
        return {"table": self.table, **fronts, "repeats": dict(self.repeats.counts), "chosen": chosen}

    def restore(self, stored: Json) -> None:
        """Take that up."""
        self.repeats = Repeats(stored.get("repeats") if stored.get("table") == self.table else None)
        for name, front in {"front": self.front, "control": self.control}.items():
            if name in stored:
                front.restore(stored[name], is_same_table=stored["table"] == self.table)


class Chosen:
    """The formula that a checkpoint has chosen.

    Attributes:
        columns: The name of each variable that it uses.
    """

    def __init__(self, stored: Json) -> None:
        names = {f"x_{number}": name for number, name in enumerate(stored["names"][:-1], 1)}
        expression = parse_stored(stored["text"], names)
        assert expression is not None
        used = {node.id for node in ast.walk(expression.tree) if isinstance(node, ast.Name)}
        self.columns = {variable: name for variable, name in names.items() if variable in used}
        self._formula = Formula(expression, tuple(stored["constants"]))

    def __call__(self, inputs: Mapping[str, Array], rows: int) -> Array:
        """Compute one value for each row, NaN where it has none."""
        return np.broadcast_to(self._formula.expression(inputs, self._formula.constants), rows)

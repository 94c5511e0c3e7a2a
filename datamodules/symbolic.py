"""`SymbolicData`: find the formula behind a table."""

import math
import random
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from litpolicy.errors import listing, require
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.formats import VERSIONS, write_json
from litpolicy.runtime.messages import log
from litpolicy.runtime.seeds import derive_seed
from litpolicy.tasks.rewards import Reward
from litpolicy.tasks.symbolic import findings
from litpolicy.tasks.symbolic.expression import BINARY, FUNCTIONS, Language
from litpolicy.tasks.symbolic.fitting import EXACT, INVALID, Fitter, Points
from litpolicy.tasks.symbolic.problems import NGUYEN, random_expression

from .readers.cache import digest
from .readers.points import nguyen_points, table_points
from .text.base import Converted, TextRows
from .text.sources import RowSource

DEFAULT_OPERATORS = ("+", "-", "*", "/", "**", "sin", "cos", "exp", "log")
HELD_OUT_ROWS = 16
MAX_EXAMPLE_SIZE = 15
MAX_ATTEMPTS = 1000


class SymbolicData(TextRows):
    """Every row has the same prompt. What is held out are points of the table, on which answers are scored.

    For a warm start with SFT, each row also has a random valid expression as its completion.

    Args:
        path: A CSV, Parquet or Feather table of inputs and a target. Unset: a Nguyen problem.
        nguyen: Which of the twelve, where there is no path.
        target: The column to explain. Unset: y or target.
        inputs: The columns that become x_1, x_2 and so on. Unset: all the others.
        operators: Any of + - * / ** abs sqrt exp log sin cos tan asin. Unset: + - * / ** sin cos exp log.
        constants: Whether an expression may hold C, each of which is fitted on the training points.
        system_prompt: Goes before the prompt.
        length_cost: What each operator, variable and number takes off the reward.
        rows: The rows of an epoch: random expressions for SFT, or copies of the prompt.
        val_fraction: The share of the table that selects the best weights, unless it has that split.
        test_fraction: The share of the table that is scored once, unless it has that split.
        batch_size: Rows in one process's batch.
        seed: Seeds the points, the splits and the order. Unset: the order follows the run's seed, and the rest is
            always the same.
    """

    metric_names = ("valid_fraction", "best_r2")
    stop_strings = ('"',)

    def __init__(
        self,
        path: str | None = None,
        *,
        nguyen: int = 1,
        target: str | None = None,
        inputs: list[str] | None = None,
        operators: list[str] | None = None,
        constants: bool = False,
        system_prompt: str | None = None,
        length_cost: float = 0.001,
        rows: int = 2048,
        val_fraction: float = 0.2,
        test_fraction: float = 0.2,
        batch_size: int = 32,
        seed: int | None = None,
    ) -> None:
        shares = {"val_fraction": val_fraction, "test_fraction": test_fraction}
        super().__init__(path, max_length=None, cut=False, max_rows=None, batch_size=batch_size, seed=seed, **shares)
        self.save_hyperparameters(logger=False)
        self.operators = tuple(operators or DEFAULT_OPERATORS)
        self.split_seed = seed or 0
        unknown = [name for name in self.operators if name not in (*BINARY, *FUNCTIONS)]
        require(not unknown, f"data.operators has no {listing(unknown)}. There are: {' '.join([*BINARY, *FUNCTIONS])}.")
        require(nguyen in NGUYEN, f"data.nguyen must be from 1 to {len(NGUYEN)}, not {nguyen}.")
        require(path or not (target or inputs), "data.target and data.inputs name columns of data.path: set that too.")
        require(rows >= 1 and 0 <= length_cost < math.inf, "data.rows must be at least 1, and data.length_cost 0.")
        self._found: list[str] = []  # the best expressions sampled in training
        self._tested: list[str] = []  # the same after a test, with that test's own samples

    @cached_property
    def _table(self) -> tuple[dict[str, Points], list[str]]:
        keys = self.hparams
        fractions = {"val": self.val_fraction, "test": self.test_fraction}
        if self.path is not None:
            points, names = table_points(self.path, keys["inputs"], keys["target"], fractions, self.split_seed)
            inputs = listing(f"x_{number} = {name}" for number, name in enumerate(names[:-1], 1))
            sizes = ", ".join(f"{split} {len(part.target):,}" for split, part in points.items())
            log.info(f"Table: {names[-1]} from {inputs}. Points: {sizes}.")
            return points, names
        self.warnings.add(f"data.path is not set, so the points are generated from Nguyen-{keys['nguyen']}.")
        return nguyen_points(keys["nguyen"], fractions, self.split_seed)

    @cached_property
    def _fitter(self) -> Fitter:
        points = self._table[0]
        language = Language(tuple(points["train"].inputs), self.operators, self.hparams["constants"])
        return Fitter(language, points, self.hparams["length_cost"])

    def source(self) -> RowSource:
        """A row's `points` says which points score its answers, and its `table` which table they are from."""
        points = self._fitter.points
        language = self._fitter.language
        table = digest(b"".join(v.tobytes() for part in points.values() for v in (*part.inputs.values(), part.target)))
        # Validity is judged without fitting, which would take minutes over all the rows.
        unfitted = Fitter(Language(language.variables, language.operators, constants=False), points, 0)

        def usable(text: str) -> bool:
            found = unfitted.expression_in(text.replace("C", "1") + '"')
            return found is not None and unfitted.size(found) <= MAX_EXAMPLE_SIZE

        def rows() -> Iterator[tuple[str, dict[str, Any], str | None]]:
            for split in points:
                rng = random.Random(derive_seed(self.split_seed, "expressions", split))
                for number in range(self.hparams["rows"] if split == "train" else HELD_OUT_ROWS):
                    tries = (random_expression(language, rng) for _ in range(MAX_ATTEMPTS))
                    text = next(filter(usable, tries), language.variables[0])
                    yield f"{split} row {number}", {"id": number, "text": text, "points": split, "table": table}, split

        return RowSource((table, self.split_seed), rows)

    def convert(self, row: dict[str, Any]) -> Converted:
        """The completion closes the JSON object that the prompt opens."""
        columns = {name: row[name] for name in ("points", "table")}
        example = Example(self.prompt_format().prompt, row["text"] + '"}', columns=columns)
        return Converted(example, f"{row['points']} {row['id']}")

    def rewards(self) -> list[Reward]:
        """See `r2`."""
        return [self.r2]

    def r2(self, completions: list[str], points: list[str]) -> list[float]:
        """The reward: R² clipped to [−1, 1], less the cost of length, and −1 for anything invalid."""
        return list(map(self._fitter.reward, map(self._fitter.expression_in, completions), points))

    def review(self, split: str, answers: Sequence[Answer]) -> dict[str, float]:
        """`best_r2` is the split's R² of the expression that fits the training points best, of these and all before."""
        texts = [self._fitter.expression_in(answer.plain_text) for answer in answers]
        best = findings.front([*self._found, *filter(None, texts)], self._fitter)
        if split == "train":
            self._found = best
            self._tested = []
        elif split == "test":
            self._tested = best
        r2 = self._fitter.r2(best[-1], split) if best else None
        metrics = {"valid_fraction": sum(map(bool, texts)) / len(texts), "best_r2": INVALID if r2 is None else r2}
        return metrics if split == "train" else metrics | {"exact": float(metrics["best_r2"] >= EXACT)}

    def export(self, folder: Path) -> None:
        """The best expressions, and a plot of the one that fits best."""
        if (best := self._tested or self._found) and (formula := self._fitter.formula(best[-1])):
            points, names = self._table
            facts = {"variables": dict(zip(points["train"].inputs, names, strict=False)), "target": names[-1]}
            found = {"expressions": findings.listed(best, self._fitter)}
            write_json(folder / "expressions.json", {"format_version": VERSIONS["export"], **facts, **found})
            findings.plot(formula, points, names, folder / "fit.png")

    def prompt_format(self) -> Example:
        """The prompt itself, which holds none of the table."""
        return Example("\n\n".join(filter(None, (self.hparams["system_prompt"], self._fitter.language.prompt))))

    def state_dict(self) -> dict[str, Any]:
        """What has been found is part of a checkpoint."""
        return {"found": list(self._found)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """On another table, only what is still valid there is kept."""
        self._found = list(filter(None, (self._fitter.expression_in(f'{text}"') for text in state_dict["found"])))

"""`SymbolicData`: find the formula behind a table."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from litpolicy.errors import listing, require
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.formats import VERSIONS, write_json
from litpolicy.runtime.messages import log
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Json, Metrics
from litpolicy.tasks.outcome import Outcome
from litpolicy.tasks.rewards import Reward
from litpolicy.tasks.rewards.signature import answer_texts
from litpolicy.tasks.symbolic import findings, wording
from litpolicy.tasks.symbolic.expression import BINARY, FUNCTIONS, Language
from litpolicy.tasks.symbolic.fitting import EXACT, INVALID, Fitter, Points
from litpolicy.tasks.symbolic.problems import NGUYEN, nguyen_points, random_expression

from .account import Account
from .readers.cache import digest
from .readers.points import choose_columns, table_points
from .readers.sources import require_one_path
from .readers.tables import read_table
from .text.base import OTHER_TEXT, Converted, TextRows
from .text.paths import Source
from .text.sources import RowSource

DEFAULT_OPERATORS = ("+", "-", "*", "/", "**", "sin", "cos", "exp", "log")
HELD_OUT_ROWS = 16
MAX_EXAMPLE_SIZE = 15
MAX_ATTEMPTS = 1000


@dataclass(frozen=True)
class _Regression:
    """The points to explain, by split, and the names of the inputs followed by that of the target."""

    points: dict[str, Points]
    names: list[str]
    account: Account | None = None  # of a table


class SymbolicData(TextRows):
    """Every row has the same prompt. What is held out are points of the table, on which answers are scored.

    For a warm start with SFT, each row also has a random valid expression as its completion.

    Args:
        path: A table of inputs and a target. Unset: a Nguyen problem.
        nguyen: Which of the twelve, where there is no path.
        target: The column to explain. Unset: y or target, or the last of a table without a header.
        inputs: The columns that become x_1, x_2 and so on. Unset: all the others that hold numbers.
        encoding: The encoding of text files, such as cp1250. Unset: it is detected.
        decimal: The decimal mark of text tables, a point or a comma. Unset: the one that the file's numbers show.
        operators: Any of + - * / ** abs sqrt exp log sin cos tan asin. Unset: + - * / ** sin cos exp log.
        constants: Whether an expression may hold C, each of which is fitted on the training points.
        system_prompt: Goes before the prompt.
        length_cost: What each operator, variable and number takes off the reward.
        rows: The rows of an epoch: random expressions for SFT, or copies of the prompt.
        val_fraction: The share of the table that selects the best weights, unless it has that split.
        test_fraction: The share of the table that is scored once, unless it has that split.
        max_val_rows: Validate on at most this many of the 16 held-out rows of text. It does not limit the points.
        max_test_rows: The same for the test.
        batch_size: Rows in one process's batch.
        seed: Seeds the points, the splits and the order. Unset: the order follows the run's seed, and the rest is
            always the same.
    """

    metric_names = ("valid_fraction", "best_r2")
    headline_metric = wording.HEADLINE_METRIC
    stop_strings = ('"',)

    def __init__(
        self,
        path: str | None = None,
        *,
        nguyen: int = 1,
        target: str | None = None,
        inputs: list[str] | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        operators: list[str] | None = None,
        constants: bool = False,
        system_prompt: str | None = None,
        length_cost: float = 0.001,
        rows: int = 2048,
        val_fraction: float = 0.2,
        test_fraction: float = 0.2,
        max_val_rows: int | None = None,
        max_test_rows: int | None = None,
        batch_size: int = 32,
        seed: int | None = None,
    ) -> None:
        require_one_path(path)
        super().__init__(
            path,
            max_length=None,
            cut=False,
            max_rows=None,
            batch_size=batch_size,
            val_fraction=val_fraction,
            test_fraction=test_fraction,
            seed=seed,
            encoding=encoding,
            max_val_rows=max_val_rows,
            max_test_rows=max_test_rows,
            score_all=False,
        )
        self.remember_arguments()
        self.file_options = replace(self.file_options, decimal=decimal)
        self.nguyen = nguyen
        self.target = target
        self.inputs = inputs
        self.operators = tuple(operators or DEFAULT_OPERATORS)
        self.constants = constants
        self.system_prompt = system_prompt
        self.length_cost = length_cost
        self.rows_per_epoch = rows
        self.split_seed = seed or 0
        known = [*BINARY, *FUNCTIONS]
        unknown = [name for name in self.operators if name not in known]
        require(not unknown, f"data.operators has no {listing(unknown)}. There are: {' '.join(known)}.")
        require(nguyen in NGUYEN, f"data.nguyen must be from 1 to {len(NGUYEN)}, not {nguyen}.")
        require(path or not (target or inputs), "data.target and data.inputs name columns of data.path: set that too.")
        require(rows >= 1 and 0 <= length_cost < math.inf, "data.rows must be at least 1, and data.length_cost 0.")
        self._training_front: list[str] = []  # the best expressions sampled in training
        self._test_front: list[str] = []  # the same after a test, with that test's own samples

    # The points

    @cached_property
    def fitter(self) -> Fitter:
        """Fits and scores expressions. It holds the language and the points of each split."""
        points = self._regression.points
        language = Language(tuple(points["train"].inputs), self.operators, self.constants)
        return Fitter(language, points, self.length_cost)

    @cached_property
    def _regression(self) -> _Regression:
        fractions = {"val": self.val_fraction, "test": self.test_fraction}
        if self.path is None:
            self.warnings.add(f"data.path is not set, so the points are generated from Nguyen-{self.nguyen}.")
            points = nguyen_points(self.nguyen, fractions, self.split_seed)
            return _Regression(points, [*points["train"].inputs, "y"])
        table = read_table(self.path, self.file_options)
        names = choose_columns(table, self.inputs, self.target, OTHER_TEXT, self.warnings)
        points = table_points(table, names, fractions, self.split_seed)
        inputs = listing(f"x_{number} = {name}" for number, name in enumerate(names[:-1], 1))
        sizes = ", ".join(f"{split} {len(part.target):,}" for split, part in points.items())
        log.info(f"Table: {names[-1]} from {inputs}. Points: {sizes}.")
        used = sum(len(part.target) for part in points.values())
        unread = [name for name in table.frame.columns if name not in (*names, "split")]
        return _Regression(points, names, Account(len(table.frame), used, unread=unread))

    def account(self) -> Account | None:
        """Tell what became of the table's points. The rows of text, and a Nguyen problem's points, are not input."""
        return self._regression.account

    def scoring_note(self, split: str) -> str | None:
        """Say how many of the table's points are scored. It is always split, since constants are fitted on a part."""
        account = self.account()
        if account is None:
            return None
        count = len(self._regression.points[split].target)
        return (
            f"Scoring {count:,} of the {account.read:,} points of {self.path}: its {split} split. Expressions are "
            f"fitted and chosen on its training points, so to score more, raise data.{split}_fraction."
        )

    # The rows

    def raw_rows(self, source: Source | None) -> RowSource:
        """Generate the rows. A row's `points` names the split that scores its answers, and its `table` their hash."""
        arrays = [array for part in self.fitter.points.values() for array in (*part.inputs.values(), part.target)]
        table = digest(b"".join(array.tobytes() for array in arrays))
        return RowSource((table, self.split_seed), lambda: self._random_rows(table))

    def _random_rows(self, table: int) -> Iterator[tuple[str, Json, str | None]]:
        language = self.fitter.language
        # Validity is judged with each C as 1, since fitting would take minutes over all the rows.
        unfitted = Fitter(replace(language, constants=False), self.fitter.points, 0)
        for split in self.fitter.points:
            rng = random.Random(derive_seed(self.split_seed, "expressions", split))
            for number in range(self.rows_per_epoch if split == "train" else HELD_OUT_ROWS):
                text = _valid_expression(language, unfitted, rng)
                yield f"{split} row {number}", {"id": number, "text": text, "points": split, "table": table}, split

    def convert(self, row: Json) -> Converted:
        """Turn an expression into a demonstration, whose completion closes the JSON object that the prompt opens."""
        columns = {"points": row["points"], "table": row["table"]}
        example = Example(self.prompt_format().prompt, row["text"] + '"}', columns=columns)
        return Converted(example, f"{row['points']} {row['id']}")

    def prompt_format(self) -> Example:
        """Return the prompt itself, which holds none of the table."""
        prompt = self.fitter.language.prompt
        return Example(f"{self.system_prompt}\n\n{prompt}" if self.system_prompt else prompt)

    # Scoring

    def rewards(self) -> list[Reward]:
        """Reward answers by `r2`."""
        return [self.r2]

    def r2(self, completions: list[str], points: list[str], final_answers: list[str] | None = None) -> list[float]:
        """Score each answer by R² clipped to [−1, 1], less the cost of length. Anything invalid gets −1."""
        return [
            self.fitter.reward(self.fitter.expression_in(text), split)
            for text, split in zip(answer_texts(completions, final_answers), points, strict=True)
        ]

    def review(self, split: str, answers: Sequence[Answer]) -> Metrics:
        """Add the answers to the best expressions so far.

        `best_r2` is the split's R² of the expression that fits the training points best, of these and all before.
        """
        texts = [self.fitter.expression_in(answer.final_answer) for answer in answers]
        valid = [text for text in texts if text]
        front = findings.pareto_front([*self._training_front, *valid], self.fitter)
        if split == "train":
            self._training_front = front
            self._test_front = []
        elif split == "test":
            self._test_front = front
        r2 = self.fitter.r2(front[-1], split) if front else None
        metrics = {"valid_fraction": len(valid) / len(texts), "best_r2": INVALID if r2 is None else r2}
        if split != "train":
            metrics["exact"] = float(metrics["best_r2"] >= EXACT)
        return metrics

    # The results

    def headline(self, outcome: Outcome) -> str:
        """Say how well the best expression fits."""
        return wording.headline(outcome) or super().headline(outcome)

    def export(self, folder: Path) -> None:
        """Write the best expressions, and a plot of the one that fits best."""
        front = self._test_front or self._training_front
        formula = self.fitter.formula(front[-1]) if front else None
        if formula is None:
            return
        points = self._regression.points
        names = self._regression.names
        content = {
            "format_version": VERSIONS["export"],
            "variables": dict(zip(points["train"].inputs, names[:-1], strict=True)),
            "target": names[-1],
            "expressions": findings.describe_front(front, self.fitter),
        }
        write_json(folder / "expressions.json", content)
        findings.plot(formula, points, names, folder / "fit.png")

    def state_dict(self) -> Json:
        """Store the best expressions so far."""
        return {"found": list(self._training_front)}

    def load_state_dict(self, state_dict: Json) -> None:
        """Restore the best expressions. On another table, only those that are still valid there are kept."""
        texts = [self.fitter.expression_in(f'{text}"') for text in state_dict["found"]]
        self._training_front = [text for text in texts if text]


def _valid_expression(language: Language, unfitted: Fitter, rng: random.Random) -> str:
    """Draw expressions until one is small and is finite on the training points, or else settle for a variable."""
    for _ in range(MAX_ATTEMPTS):
        text = random_expression(language, rng)
        found = unfitted.expression_in(text.replace("C", "1") + '"')
        if found is not None and unfitted.size(found) <= MAX_EXAMPLE_SIZE:
            return text
    return language.variables[0]

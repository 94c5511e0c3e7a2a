"""The formula task as a run meets it: its rows and prompt, and the search that observes the answers."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from litpolicy.data.text.sources import PlacedRow, RowSource
from litpolicy.data.text.stored import Converted
from litpolicy.errors import UsageError, listing, require
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.rewards.signature import Reward, answer_texts
from litpolicy.runtime.messages import counted
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Json, Metrics
from litpolicy.tasks.outcome import Outcome

from .expression import BINARY, CONSTANT, FUNCTIONS, Language
from .findings import ChosenFormula, Findings, SampledFindings, SearchFindings
from .grammar import SYMBOLS, lark_grammar, random_expression
from .problems import PointSource, RegressionProblem, input_columns
from .reporting.wording import HEADLINE_METRIC
from .scoring import FormulaScorer

DEFAULT_OPERATORS = ("+", "-", "*", "/", "**", "sin", "cos", "exp", "log")
HELD_OUT_ROWS = 16
MIN_SEARCH_POINTS = 4  # one more than a line and its intercept could pass through
MAX_EXAMPLE_SIZE = 15
MAX_ATTEMPTS = 1000  # to draw one valid example


@dataclass(frozen=True)
class FormulaSettings:
    """What an answer may be, and how it is scored. `SymbolicData` documents the keys."""

    operators: tuple[str, ...] = DEFAULT_OPERATORS
    constants: bool = False
    grammar: bool = False
    search: bool = False
    control: bool = False
    repeat_cost: float = 0.0
    mutations: int = 0
    system_prompt: str | None = None
    length_cost: float = 0.001
    rows: int = 2048

    def __post_init__(self) -> None:
        known = [*BINARY, *FUNCTIONS]
        unknown = [name for name in self.operators if name not in known]
        require(not unknown, f"data.operators has no {listing(unknown)}. There are: {' '.join(known)}.")
        require(
            self.rows >= 1 and 0 <= self.length_cost < math.inf, "data.rows must be at least 1, and data.length_cost 0."
        )
        require(0 <= self.repeat_cost < math.inf, "data.repeat_cost must be at least 0.")
        require(self.mutations >= 0, "data.mutations must be at least 0.")


class FormulaTask:
    """The points to explain, and the rows of text that ask for their formula. The points are read when first needed."""

    def __init__(self, source: PointSource, settings: FormulaSettings) -> None:
        self.source = source
        self.settings = settings
        if (settings.control or settings.repeat_cost or settings.mutations) and not settings.search:
            source.options.warnings.add(
                "data.control, data.repeat_cost and data.mutations have no effect without data.search."
            )

    @cached_property
    def problem(self) -> RegressionProblem:
        """The points of each split, their names, and the account of the table."""
        problem = self.source.read()
        count = len(problem.points["train"].target)
        require(
            count >= MIN_SEARCH_POINTS or not self.settings.search,
            f"{self.source.path} leaves {counted(count, 'training row')}: too few to fit.",
        )
        return problem

    @cached_property
    def language(self) -> Language:
        """The variables, operators and constants that an answer may use."""
        return Language(tuple(self.problem.points["train"].inputs), self.settings.operators, self.settings.constants)

    @cached_property
    def scorer(self) -> FormulaScorer:
        """Fits and rewards answers."""
        return FormulaScorer(self.language, self.problem.points, self.settings.length_cost, search=self.settings.search)

    def raw_rows(self) -> RowSource:
        """Generate the rows. A row's `points` names the split that scores its answers, and its `table` their hash."""
        return RowSource((self.problem.fingerprint, self.source.seed), self._random_rows)

    def convert(self, row: Json) -> Converted:
        """Turn an expression into a demonstration, whose completion closes the JSON object that the prompt opens."""
        columns = {"points": row["points"], "table": row["table"]}
        example = Example(self.prompt_format().prompt, row["text"] + '"}', columns=columns)
        return Converted(example, f"{row['points']} {row['id']}")

    def prompt_format(self) -> Example:
        """Return the prompt of every row, which holds none of the table."""
        system = self.settings.system_prompt
        return Example(f"{system}\n\n{self.language.prompt}" if system else self.language.prompt)

    def grammar(self) -> Json | None:
        """Return the grammar of the valid expressions, if it is asked for."""
        if not self.settings.grammar:
            return None
        return {"lark": lark_grammar(self.language, has_coefficients=self.settings.search)}

    def scoring_note(self, split: str) -> str | None:
        """Say how many of the table's points are scored. It is always split, since constants are fitted on a part."""
        account = self.problem.account
        if account is None:
            return None
        count = len(self.problem.points[split].target)
        return (
            f"Scoring {count:,} of the {account.read:,} points of {self.source.path}: its {split} split. Expressions "
            f"are fitted and chosen on its training points, so to score more, raise data.{split}_fraction."
        )

    def _random_rows(self) -> Iterator[PlacedRow]:
        # Validity is judged with each C as 1, since fitting would take minutes over all the rows.
        unfitted = FormulaScorer(replace(self.language, constants=False), self.problem.points, 0, search=False)
        table = self.problem.fingerprint
        for split in self.problem.points:
            rng = random.Random(derive_seed(self.source.seed, "expressions", split))
            for number in range(self.settings.rows if split == "train" else HELD_OUT_ROWS):
                text = self._valid_expression(unfitted, rng)
                yield f"{split} row {number}", {"id": number, "text": text, "points": split, "table": table}, split

    def _valid_expression(self, unfitted: FormulaScorer, rng: random.Random) -> str:
        """Draw expressions until one is small and is finite on the training points, or else settle for a variable."""
        for _ in range(MAX_ATTEMPTS):
            text = random_expression(self.language, rng)
            fit = unfitted.fit(text.replace(CONSTANT, "1") + '"')
            if fit is not None and fit.size <= MAX_EXAMPLE_SIZE:
                return text
        return self.language.variables[0]


class FormulaSearch:
    """Rewards a run's answers, observes them, and keeps the best formulas, whether or not `data.search` is on.

    Building it, loading a state and `predictions` read no training points.

    Attributes:
        symbols: The tokens of the model `scratch`, each with its starting odds.
        has_control: Whether the starting weights are to answer as often as the trained ones, for `observe`.
        predicts_alone: Whether `predict` is to write `predictions`, in place of the model's answers.
    """

    symbols: Mapping[str, float] = SYMBOLS

    def __init__(self, task: FormulaTask) -> None:
        self.task = task
        self.has_control = task.settings.search and task.settings.control
        self.predicts_alone = task.settings.search
        self._found: Findings | Json = {}  # a checkpoint's state stays as it is until the points are needed

    def rewards(self) -> list[Reward]:
        """Reward answers by `r2`, or with `data.search` by `merit`."""
        return [self.merit if self.task.settings.search else self.r2]

    def r2(self, completions: list[str], points: list[str], final_answers: list[str] | None = None) -> list[float]:
        """Score each answer by R² clipped to [−1, 1], less the cost of length. Anything invalid gets −1."""
        return self._rewards(answer_texts(completions, final_answers), points)

    def merit(self, completions: list[str], points: list[str], final_answers: list[str] | None = None) -> list[float]:
        """Score each answer by the digits that it gets right, less the costs of size and repeats."""
        return self._rewards(answer_texts(completions, final_answers), points)

    def observe(self, split: str, answers: Sequence[Answer]) -> Metrics:
        """Take in the finished answers of all processes, and score the best formula so far on their split.

        The split is `control` for answers of the starting weights.
        """
        return self._findings().observe(split, [answer.final_answer for answer in answers])

    def is_solved(self) -> bool:
        """Whether training has nothing left to find, and is to stop."""
        return self._findings().is_solved()

    def baselines(self) -> dict[str, Metrics]:
        """Score any baselines on the test points."""
        return self._findings().baselines()

    def headline(self, outcome: Outcome) -> str | None:
        """Say how well the best formula fits. Return None if the results hold no R²."""
        return self._findings().headline(outcome) if HEADLINE_METRIC in outcome.scores else None

    def remarks(self, outcome: Outcome) -> list[str]:
        """Return lines to show below the results."""
        return self._findings().remarks(outcome)

    def export(self, folder: Path) -> None:
        """Write the best formulas and their plots."""
        self._findings().export(folder)

    def state_dict(self) -> Json:
        """Return what a checkpoint keeps of the best formulas."""
        return self._findings().state_dict()

    def load_state_dict(self, state: Json) -> None:
        """Go on from a checkpoint's formulas, in place of any others."""
        self._found = state

    def predictions(self) -> pd.DataFrame:
        """Evaluate the chosen formula on every row of the table, which needs no target. `row` counts from 0."""
        state = self._found if isinstance(self._found, dict) else self._found.state_dict()
        if not state.get("chosen"):
            raise UsageError("There is no formula to evaluate. Give the config of a search that has found one.")
        source = self.task.source
        require(source.path, "Name the rows to evaluate the formula on, with --data.path.")
        formula = ChosenFormula(state["chosen"])
        table, is_total = source.read_rows()
        values = np.full(len(table.frame), np.nan)
        inputs = input_columns(table.without(is_total), formula.columns, state["chosen"]["names"])
        values[~is_total] = formula(inputs, int((~is_total).sum()))
        undefined = np.flatnonzero(np.isnan(values))
        if len(undefined):
            source.options.warnings.add(
                f"The formula has no finite value for {counted(len(undefined), 'row')}, the first at "
                f"{table.where(undefined[0])}. Those predictions are empty."
            )
        return pd.DataFrame({"row": np.arange(len(values)), "prediction": values})

    def _rewards(self, answers: list[str], splits: list[str]) -> list[float]:
        findings = self._findings()
        return [findings.reward(answer, split) for answer, split in zip(answers, splits, strict=True)]

    def _findings(self) -> Findings:
        if isinstance(self._found, dict):
            scorer, problem, settings = self.task.scorer, self.task.problem, self.task.settings
            self._found = (
                SearchFindings(
                    scorer, problem.headers, problem.fingerprint, settings.repeat_cost, self._found, settings.mutations
                )
                if settings.search
                else SampledFindings(scorer, problem.names, self._found)
            )
        return self._found

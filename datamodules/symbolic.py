"""`SymbolicData`: find the formula behind a table."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd

from litpolicy.data.account import Account, Entry
from litpolicy.data.cache import digest
from litpolicy.data.readers.sources import require_one_path
from litpolicy.data.readers.tables import TOTALS_REASON, Table, read_table, total_rows
from litpolicy.data.text.paths import Source
from litpolicy.data.text.sources import RowSource
from litpolicy.errors import UsageError, listing, require
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.rewards.signature import Reward, answer_texts
from litpolicy.runtime.messages import counted, log
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Array, Json, Metrics
from litpolicy.tasks.outcome import Outcome
from litpolicy.tasks.symbolic import wording
from litpolicy.tasks.symbolic.expression import BINARY, FUNCTIONS, Language
from litpolicy.tasks.symbolic.findings import Findings
from litpolicy.tasks.symbolic.fitting import Fitter
from litpolicy.tasks.symbolic.grammar import SYMBOLS, lark_grammar
from litpolicy.tasks.symbolic.points import Points
from litpolicy.tasks.symbolic.problems import NGUYEN, nguyen_points, valid_expression
from litpolicy.tasks.symbolic.reading import choose_columns, headers, input_columns, table_points
from litpolicy.tasks.symbolic.scoring import Scorer
from litpolicy.tasks.symbolic.search import Chosen, Search

from .loader import Loader
from .text_rows import OTHER_TEXT, Converted, TextRows

DEFAULT_OPERATORS = ("+", "-", "*", "/", "**", "sin", "cos", "exp", "log")
HELD_OUT_ROWS = 16
MIN_SEARCH_POINTS = 4  # one more than a line and its intercept could pass through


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
        keep_totals: Take every row as a point, even one that looks like the total or the average of others.
        encoding: The encoding of text files, such as cp1250. Unset: it is detected.
        decimal: The decimal mark of text tables, a point or a comma. Unset: the one that the file's numbers show.
        operators: Any of + - * / ** abs sqrt exp log sin cos tan asin. Unset: + - * / ** sin cos exp log.
        constants: Whether an expression may hold C, each of which is fitted on the training points.
        grammar: Hold answers to a grammar of valid expressions.
        search: Search for the table's formula: fit a coefficient to each term, reward digits of accuracy, choose the
            front on the validation points, and have `predict` evaluate its best formula.
        control: In a search, draw as many samples again from the untrained model, as a baseline.
        repeat_cost: In a search, an answer that earlier updates sampled n times earns this × log(1 + n) less, which
            keeps the policy trying new ones.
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
    compared_metrics = ("best_r2", "size")
    stop_strings = ('"',)
    symbols = SYMBOLS

    holds_out_prompts = False

    def __init__(
        self,
        path: str | None = None,
        *,
        nguyen: int = 1,
        target: str | None = None,
        inputs: list[str] | None = None,
        keep_totals: bool = False,
        encoding: str | None = None,
        decimal: str | None = None,
        operators: list[str] | None = None,
        constants: bool = False,
        grammar: bool = False,
        search: bool = False,
        control: bool = False,
        repeat_cost: float = 0.0,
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
        self.keep_totals = keep_totals
        self.operators = tuple(operators or DEFAULT_OPERATORS)
        self.constants = constants
        self.has_grammar = grammar
        self.is_search = search
        self.predicts_alone = search
        self.has_control = control and search
        self.repeat_cost = repeat_cost
        self.system_prompt = system_prompt
        self.length_cost = length_cost
        self.rows_per_epoch = rows
        known = [*BINARY, *FUNCTIONS]
        unknown = [name for name in self.operators if name not in known]
        require(not unknown, f"data.operators has no {listing(unknown)}. There are: {' '.join(known)}.")
        require(nguyen in NGUYEN, f"data.nguyen must be from 1 to {len(NGUYEN)}, not {nguyen}.")
        require(path or not (target or inputs), "data.target and data.inputs name columns of data.path: set that too.")
        require(rows >= 1 and 0 <= length_cost < math.inf, "data.rows must be at least 1, and data.length_cost 0.")
        require(0 <= repeat_cost < math.inf, "data.repeat_cost must be at least 0.")
        if (control or repeat_cost) and not search:
            self.warnings.add("data.control and data.repeat_cost have no effect without data.search.")
        self._restored: Json = {}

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
        whole = read_table(self.path, self.file_options)
        is_total = self._total_rows(whole)
        table = whole.without(is_total)
        names = choose_columns(table, self.inputs, self.target, OTHER_TEXT, self.warnings)
        points = table_points(table, names, fractions, self.split_seed)
        inputs = listing(f"x_{number} = {name}" for number, name in enumerate(names[:-1], 1))
        sizes = ", ".join(f"{split} {len(part.target):,}" for split, part in points.items())
        log.info(f"Table: {names[-1]} from {inputs}. Points: {sizes}.")
        if self.is_search:
            count = len(points["train"].target)
            require(count >= MIN_SEARCH_POINTS, f"{self.path} leaves {counted(count, 'training row')}: too few to fit.")
        used = sum(len(part.target) for part in points.values())
        unread = [name for name in table.frame.columns if name not in (*names, "split")]
        shown = headers(table, names) if self.is_search else names
        remedy = "If they are points, set data.keep_totals."
        totals = Entry(int(is_total.sum()), TOTALS_REASON, whole.where(is_total.argmax()), remedy)
        return _Regression(points, shown, Account(len(whole.frame), used, [totals], unread=unread))

    def _total_rows(self, table: Table) -> Array:
        return np.zeros(len(table.frame), bool) if self.keep_totals else total_rows(table)

    @cached_property
    def _table_hash(self) -> int:
        arrays = [array for part in self.fitter.points.values() for array in (*part.inputs.values(), part.target)]
        return digest(b"".join(array.tobytes() for array in arrays))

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
        table = self._table_hash
        return RowSource((table, self.split_seed), lambda: self._random_rows(table))

    def _random_rows(self, table: int) -> Iterator[tuple[str, Json, str | None]]:
        language = self.fitter.language
        # Validity is judged with each C as 1, since fitting would take minutes over all the rows.
        unfitted = Fitter(replace(language, constants=False), self.fitter.points, 0)
        for split in self.fitter.points:
            rng = random.Random(derive_seed(self.split_seed, "expressions", split))
            for number in range(self.rows_per_epoch if split == "train" else HELD_OUT_ROWS):
                text = valid_expression(language, unfitted, rng)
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
        """Reward answers by `r2`, or in a search by `merit`."""
        return [self.merit if self.is_search else self.r2]

    def grammar(self) -> Json | None:
        """Return the grammar of the valid expressions, if it is asked for."""
        return (
            {"lark": lark_grammar(self.fitter.language, has_coefficients=self.is_search)} if self.has_grammar else None
        )

    @cached_property
    def _findings(self) -> Findings | Search:
        """The best answers so far."""
        fitter = self.fitter
        names = self._regression.names
        findings: Findings | Search = Findings(fitter, names)
        if self.is_search:
            scorer = Scorer(fitter.language, fitter.points, self.length_cost)
            findings = Search(scorer, names, self._table_hash, self.repeat_cost)
        findings.restore(self._restored)
        return findings

    def r2(self, completions: list[str], points: list[str], final_answers: list[str] | None = None) -> list[float]:
        """Score each answer by R² clipped to [−1, 1], less the cost of length. Anything invalid gets −1."""
        texts = answer_texts(completions, final_answers)
        fitter = self.fitter
        return [fitter.reward(fitter.expression_in(text), split) for text, split in zip(texts, points, strict=True)]

    def merit(self, completions: list[str], points: list[str], final_answers: list[str] | None = None) -> list[float]:
        """Score each answer of a search by the digits that it gets right, less the costs of size and repeats."""
        assert isinstance(self._findings, Search)
        return list(map(self._findings.reward, answer_texts(completions, final_answers), points))

    def review(self, split: str, answers: Sequence[Answer]) -> Metrics:
        """Add the answers to the best expressions so far. `best_r2` is the split's R² of the very best."""
        return self._findings.review(split, [answer.final_answer for answer in answers])

    def is_solved(self) -> bool:
        """Whether a search has found a formula that leaves only rounding."""
        return isinstance(self._findings, Search) and self._findings.front.is_solved

    def baselines(self) -> dict[str, Metrics]:
        """Score a search's linear fit and its control."""
        return self._findings.baselines() if isinstance(self._findings, Search) else {}

    # The results

    def headline(self, outcome: Outcome) -> str:
        """Say how well the best expression fits."""
        front = self._front()
        if front and wording.HEADLINE_METRIC in outcome.scores:
            return wording.search_headline(outcome, self._regression.names[-1], front[0])
        return wording.headline(outcome) or super().headline(outcome)

    def remarks(self, outcome: Outcome) -> list[str]:
        """List a search's front."""
        front = self._front()
        if not front or not isinstance(self._findings, Search):
            return []
        return wording.front_lines(front, self._regression.names[-1], self._findings.front.samples, outcome.split)

    def _front(self) -> list[Json]:
        return self._findings.entries() if isinstance(self._findings, Search) else []

    def export(self, folder: Path) -> None:
        """Write the best expressions, and their plots."""
        self._findings.export(folder)

    def state_dict(self) -> Json:
        """Store the best expressions so far."""
        return self._findings.stored()

    def load_state_dict(self, state_dict: Json) -> None:
        """Keep those until they are needed, since `predict` has no points to score them on."""
        self._restored = state_dict
        vars(self).pop("_findings", None)

    # A search's predictions

    def predict_dataloader(self) -> Loader:
        """Load the rows of text, or for a search one item: it predicts its whole table at once."""
        return (
            Loader(1, partial(self.batch, "predict"), 1, self.trainer, None)
            if self.is_search
            else super().predict_dataloader()
        )

    def predictions(self) -> pd.DataFrame:
        """Evaluate the chosen formula on every row of the table, which needs no target."""
        stored = self._findings.stored() if "_findings" in vars(self) else self._restored
        if not stored.get("chosen"):
            raise UsageError("There is no formula to evaluate. Give the config of a search that has found one.")
        require(self.path, "Name the rows to evaluate the formula on, with --data.path.")
        formula = Chosen(stored["chosen"])
        table = read_table(str(self.path), self.file_options)
        is_total = self._total_rows(table)
        values = np.full(len(table.frame), np.nan)
        values[~is_total] = formula(input_columns(table.without(is_total), formula.columns), int((~is_total).sum()))
        undefined = np.flatnonzero(np.isnan(values))
        if len(undefined):
            self.warnings.add(
                f"The formula has no finite value for {counted(len(undefined), 'row')}, the first at "
                f"{table.where(undefined[0])}. Those predictions are empty."
            )
        return pd.DataFrame({"row": np.arange(len(values)), "prediction": values})

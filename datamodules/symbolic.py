"""`SymbolicData`: find the formula behind a table."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from litpolicy.data.account import Account
from litpolicy.data.readers.sources import require_one_path
from litpolicy.data.text.paths import Source
from litpolicy.data.text.stored import Reading, SourceRows
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.rewards.signature import Reward
from litpolicy.runtime.types import Json
from litpolicy.tasks.outcome import Outcome
from litpolicy.tasks.symbolic.problems import PointSource
from litpolicy.tasks.symbolic.reporting.wording import HEADLINE_METRIC
from litpolicy.tasks.symbolic.task import DEFAULT_OPERATORS, FormulaSearch, FormulaSettings, FormulaTask

from .loader import Loader
from .text_rows import TextRows


class SymbolicData(TextRows):
    """Every row has the same prompt. What is held out are points of the table, on which answers are scored.

    For a warm start with SFT, each row also has a random valid expression as its completion.

    Args:
        path: A table of inputs and a target. Unset: a Nguyen problem.
        nguyen: Which of the twelve, where there is no path.
        target: The column to explain. Unset: y or target, or the last of a table without a header.
        inputs: The columns that become x_1, x_2 and so on. Unset: all the others that hold numbers.
        errors: The column of the target's measurement errors, which weight the fit. auto is one with a name such as
            y_err, y_std or sigma_y, for a target y. null: none.
        keep_totals: Take every row as a point, even one that looks like the total or the average of others.
        encoding: The encoding of text files, such as cp1250. Unset: it is detected.
        decimal: The decimal mark of text tables, a point or a comma. Unset: the one that the file's numbers show.
        operators: Any of + - * / ** abs sqrt exp log sin cos tan asin. Unset: + - * / ** sin cos exp log.
        constants: Whether an expression may hold C, each of which is fitted on the training points.
        grammar: Hold answers to a grammar of valid expressions.
        search: Search for the table's formula: fit a coefficient to each term, reward digits of accuracy, choose the
            front by description length, and have `predict` evaluate its best formula.
        control: In a search, draw as many samples again from the untrained model, as a baseline.
        repeat_cost: In a search, an answer that earlier updates sampled n times earns this × log(1 + n) less, which
            keeps the policy trying new ones. It never takes a reward below -0.5.
        mutations: In a search, how many changes to the best formulas are fitted after each update. They start from a
            constant and from the policy's best answers. With any, the search also stops once only noise is left.
        system_prompt: Goes before the prompt.
        length_cost: What each operator, variable and number takes off the reward.
        rows: The rows of an epoch: random expressions for SFT, or copies of the prompt.
        val_fraction: The share of the data that selects the best weights, unless it has that split.
        test_fraction: The share of the data that is scored once, unless it has that split.
        max_val_rows: Validate on at most this many of the 16 held-out rows of text. It does not limit the points.
        max_test_rows: Test on at most this many of the 16 held-out rows of text.
        batch_size: Rows in one process's batch.
        seed: Seeds the points, the splits and the order. Unset: the order follows the run's seed, and the rest is
            always the same.
    """

    metric_names = ("valid_fraction", "best_r2")
    headline_metric = HEADLINE_METRIC
    compared_metrics = ("best_r2", "size")
    stop_strings = ('"',)

    def __init__(
        self,
        path: str | None = None,
        *,
        nguyen: int = 1,
        target: str | None = None,
        inputs: list[str] | None = None,
        errors: str | None = "auto",
        keep_totals: bool = False,
        encoding: str | None = None,
        decimal: str | None = None,
        operators: list[str] | None = None,
        constants: bool = False,
        grammar: bool = False,
        search: bool = False,
        control: bool = False,
        repeat_cost: float = 0.0,
        mutations: int = 0,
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
        source = PointSource(
            self.path,
            nguyen=nguyen,
            target=target,
            inputs=inputs,
            errors=errors,
            keep_totals=keep_totals,
            val_fraction=val_fraction,
            test_fraction=test_fraction,
            seed=seed or 0,
            options=replace(self.file_options, decimal=decimal),
        )
        settings = FormulaSettings(
            operators=tuple(operators or DEFAULT_OPERATORS),
            constants=constants,
            grammar=grammar,
            search=search,
            control=control,
            repeat_cost=repeat_cost,
            mutations=mutations,
            system_prompt=system_prompt,
            length_cost=length_cost,
            rows=rows,
        )
        self.task = FormulaTask(source, settings)
        self.search = FormulaSearch(self.task)

    def source_rows(self, source: Source | None, reading: Reading) -> SourceRows:
        """Generate demonstrations that each hold a random expression."""
        return SourceRows(self.task.raw_rows(), self.task.convert)

    def prompt_format(self) -> Example:
        """Return the prompt itself, which holds none of the table."""
        return self.task.prompt_format()

    def grammar(self) -> Json | None:
        """Return the grammar of the valid expressions, if it is asked for."""
        return self.task.grammar()

    def account(self) -> Account | None:
        """Tell what became of the table's points. The rows of text, and a Nguyen problem's points, are not input."""
        return self.task.problem.account

    def scoring_note(self, split: str) -> str | None:
        """Say how many of the table's points are scored."""
        return self.task.scoring_note(split)

    def rewards(self) -> list[Reward]:
        """Reward answers by `r2`, or in a search by `merit`."""
        return self.search.rewards()

    def search_task(self) -> FormulaSearch:
        """Return what observes the answers, and keeps the best formulas."""
        return self.search

    def headline(self, outcome: Outcome) -> str:
        """Say how well the best expression fits."""
        return self.search.headline(outcome) or super().headline(outcome)

    def remarks(self, outcome: Outcome) -> list[str]:
        """List a search's front."""
        return self.search.remarks(outcome)

    def export(self, folder: Path) -> None:
        """Write the best expressions, and their plots."""
        self.search.export(folder)

    def state_dict(self) -> Json:
        """Store the best expressions so far."""
        return self.search.state_dict()

    def load_state_dict(self, state_dict: Json) -> None:
        """Go on from a checkpoint's best expressions."""
        self.search.load_state_dict(state_dict)

    def predict_dataloader(self) -> Loader:
        """Load the rows of text, or for a search one item: it predicts its whole table at once."""
        if self.search.predicts_alone:
            return Loader(1, partial(self.batch, "predict"), 1, self.trainer, None)
        return super().predict_dataloader()

"""`TraderData`: graded trading trajectories as demonstrations."""

from collections.abc import Callable
from functools import lru_cache

from litpolicy.data.text.paths import DataPath, Source
from litpolicy.data.text.splits.text_splits import TextSplits
from litpolicy.data.text.stored import Reading, SourceRows
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.rewards.signature import Reward
from litpolicy.runtime.types import Metrics
from litpolicy.tasks.trader.task import METRICS, ROLES, TraderTask

from .text_rows import TextRows


class TraderData(TextRows):
    """Steps of graded episodes. The model learns to answer a state with a thought and an action.

    Args:
        path: JSON Lines with state, signals, action and final_grade; or any other source that TextData takes.
            Unset: generated trajectories of a rule-based trader.
        encoding: The encoding of text files, such as cp1250. Unset: it is detected.
        system_prompt: Replaces the instruction.
        min_grade: Steps of episodes graded lower are dropped. A missing grade counts as 0.
        decimals: The prompt's numbers are rounded to this many places. Unset: 2, and states that this would erase are
            refused.
        max_length: The most tokens in a row. A longer one is dropped and counted, so no answer is ever cut.
        max_rows: Use at most this many steps, drawn at random.
        generated_episodes: The size of the generated data, in episodes of ten steps.
        val_fraction: The share of steps, in whole episodes, that selects the best weights.
        test_fraction: The share of steps, in whole episodes, that is scored once.
        max_val_rows: Validate on a fixed sample of at most this many rows. Unset: on the whole split.
        max_test_rows: Test on a fixed sample of at most this many rows. Unset: on the whole split.
        score_all: Whether test and validate score every row of path, unsplit, even those that were trained on. Unset:
            if the file is named after their split, they score every row that was not.
        batch_size: Rows in one process's batch.
        seed: Seeds the generated data and the order, and draws other splits. Unset: the run's seed, which moves no
            episode to another split.
    """

    metric_names = METRICS
    headline_metric = "direction_accuracy"
    column_roles = tuple(ROLES)

    def __init__(
        self,
        path: DataPath = None,
        *,
        encoding: str | None = None,
        system_prompt: str | None = None,
        min_grade: float = 0.5,
        decimals: int | None = None,
        max_length: int = 512,
        max_rows: int | None = 10_000,
        generated_episodes: int = 150,
        val_fraction: float = 0.03,
        test_fraction: float = 0.1,
        max_val_rows: int | None = None,
        max_test_rows: int | None = None,
        score_all: bool | None = None,
        batch_size: int = 8,
        seed: int | None = None,
    ) -> None:
        super().__init__(
            path,
            max_length=max_length,
            cut=False,
            max_rows=max_rows,
            batch_size=batch_size,
            val_fraction=val_fraction,
            test_fraction=test_fraction,
            seed=seed,
            encoding=encoding,
            max_val_rows=max_val_rows,
            max_test_rows=max_test_rows,
            score_all=score_all,
        )
        self.remember_arguments()
        self.task = TraderTask(system_prompt, min_grade, decimals, generated_episodes, self.seed)

    def source_rows(self, source: Source | None, reading: Reading) -> SourceRows:
        """Find a source's steps, or else generated ones. Each becomes a demonstration."""
        return SourceRows(self.task.raw_rows(source, self.file_options), self.task.convert)

    def prompt_format(self) -> Example:
        """Return a prompt that shows the JSON's shape."""
        return self.task.prompt_format()

    def check_for_training(self) -> None:
        """Check that the default rounding leaves something of the states."""
        super().check_for_training()
        self.task.check_rounding(self.sources, self.file_options)

    def rewards(self) -> list[Reward]:
        """Reward an answer for parsing, and for having the logged direction."""
        return self.task.rewards()

    def score(self, example: Example, answer: Answer) -> Metrics:
        """Check an answer's form and direction."""
        return _scorer(self.task, self.text_splits)(example, answer)


@lru_cache(1)
def _scorer(task: TraderTask, splits: TextSplits) -> Callable[[Example, Answer], Metrics]:
    return task.scorer(splits.all_examples)

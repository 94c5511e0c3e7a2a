"""`SQLData` and `SQLAgentData`: questions about SQLite databases, each with its gold query."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from litpolicy.data.text.paths import DataPath, Source
from litpolicy.data.text.splits.text_splits import TextSplits
from litpolicy.data.text.stored import Reading, SourceRows
from litpolicy.errors import require
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.rewards.signature import Reward
from litpolicy.runtime.types import Metrics
from litpolicy.tasks.prompts import OTHER_TEXT
from litpolicy.tasks.sql.databases import SHOP
from litpolicy.tasks.sql.prompt import SchemaStyle
from litpolicy.tasks.sql.task import ROLES, SQLAgentTask, SQLSettings, SQLTask

from .text_rows import TextRows


class SQLData(TextRows):
    """Text to SQL. The reward runs an answer, and compares its rows with those of the question's gold query.

    Args:
        path: Rows of question and sql, or Spider's or BIRD's; any source that TextData takes. Unset: generated
            questions about a generated shop.
        database: A SQLite file, a folder of them chosen by each row's db_id, or `shop` for the generated one.
        encoding: The encoding of text files, such as cp1250. Unset: it is detected.
        system_prompt: Replaces the instruction.
        schema_style: The schema has one line for each table, or the full CREATE statements.
        query_seconds: The time limit of one query.
        drop_empty: Leave out the questions whose gold query returns no rows, which a wrong query can match. If one is
            kept, an empty result must have the gold query's columns, and read all that it reads.
        max_length: The most tokens in a row. A longer one is dropped and counted. Unset: the model's limit, up to
            4,096.
        max_rows: Use at most this many rows, drawn at random.
        val_fraction: The share of the data that selects the best weights, unless it has that split.
        test_fraction: The share of the data that is scored once, unless it has that split.
        max_val_rows: Validate on a fixed sample of at most this many rows. Unset: on the whole split.
        max_test_rows: Test on a fixed sample of at most this many rows. Unset: on the whole split.
        score_all: Whether test and validate score every row of path, unsplit, even those that were trained on. Unset:
            if the file is named after their split, they score every row that was not.
        batch_size: Rows in one process's batch.
        seed: Seeds the splits and the order. Unset: the order follows the run's seed, and the splits are always the
            same, so that no run is tested on what its warm start was trained on.
    """

    metric_names = (SQLTask.metric,)
    headline_metric = SQLTask.metric
    column_roles = tuple(ROLES)

    def __init__(
        self,
        path: DataPath = None,
        *,
        database: str | None = None,
        encoding: str | None = None,
        system_prompt: str | None = None,
        schema_style: SchemaStyle = "compact",
        query_seconds: float = 2.0,
        drop_empty: bool = True,
        max_length: int | None = None,
        max_rows: int | None = None,
        val_fraction: float = 0.1,
        test_fraction: float = 0.2,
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
        require(
            self.path is None or database,
            f"Set data.database to the SQLite file that {self.path} asks about. {OTHER_TEXT}",
        )
        require(self.path or database in (None, SHOP), f"Set data.path to the questions about {database}.")
        self.task = SQLTask(SQLSettings(database or SHOP, system_prompt, schema_style, query_seconds, drop_empty))

    def source_rows(self, source: Source | None, reading: Reading) -> SourceRows:
        """Find a source's questions, or else the shop's. Each becomes a demonstration."""
        return SourceRows(self.task.raw_rows(source, self.file_options), self.task.convert)

    def prompt_format(self) -> Example:
        """Return a prompt with placeholders."""
        return self.task.prompt_format()

    def environment_factory(self) -> Callable[[], object] | None:
        """Return what makes an episode's environment, if the task has one."""
        return self.task.environment_factory()

    def rewards(self) -> list[Reward]:
        """Return the task's rewards."""
        return self.task.rewards()

    def score(self, example: Example, answer: Answer) -> Metrics:
        """Check whether an answer is exactly right, overall and under the row's task name."""
        return _scorer(self.task, self.text_splits)(example, answer)

    def with_local_columns(self, example: Example) -> Example | None:
        """Add the path of a question's database."""
        return self.task.with_database(example)


@lru_cache(1)
def _scorer(task: SQLTask, splits: TextSplits) -> Callable[[Example, Answer], Metrics]:
    return task.scorer(splits.all_examples)


class SQLAgentData(SQLData):
    """The model lists the tables, runs queries, and answers with the values. The prompt holds only the question.

    Args:
        path: Rows of question and sql, or Spider's or BIRD's; any source that TextData takes. Unset: generated
            questions about a generated shop.
        max_answer_rows: A question whose gold query returns more rows is dropped and counted.
        use_tools: Without them the model must answer from memory, which is the baseline for the agent.
    """

    metric_names = (SQLAgentTask.metric,)
    headline_metric = SQLAgentTask.metric
    max_turns = 5

    def __init__(
        self, path: DataPath = None, *, max_answer_rows: int = 5, use_tools: bool = True, **settings: Any
    ) -> None:
        super().__init__(path, **settings)
        self.task = SQLAgentTask(self.task.settings, max_answer_rows=max_answer_rows, use_tools=use_tools)

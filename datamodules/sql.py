"""`SQLData`: questions about SQLite databases, each with its gold query."""

import math
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from litpolicy.errors import listing, require
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.tasks.rewards import Reward, completion_text
from litpolicy.tasks.sql import prompt, sandbox, shop
from litpolicy.tasks.sql.reward import Grader, bare_sql

from .readers.databases import SHOP, chosen_id, find_databases
from .text.base import OTHER_TEXT, Converted, TextRows
from .text.sources import RowSource, find_rows, generated_rows

MAX_TASKS = 20  # with more task names than this, none gets a metric of its own


class SQLData(TextRows):
    """Text to SQL. The reward runs an answer, and compares its rows with those of the question's gold query.

    Args:
        path: Rows of question and sql, or Spider's or BIRD's; any source that TextData takes. Unset: generated
            questions about a generated shop.
        database: A SQLite file, a folder of them chosen by each row's db_id, or `shop` for the generated one.
        system_prompt: Replaces the instruction.
        schema_style: The prompt shows one line for each table, or the full CREATE statements.
        query_seconds: The time limit of one query.
        max_length: The most tokens in a row. A longer one is dropped and counted. Unset: the model's limit, up to
            4,096.
        max_rows: Use at most this many rows, drawn at random.
        val_fraction: The share of questions that selects the best weights, unless the data has that split.
        test_fraction: The share of questions that is scored once, unless the data has that split.
        batch_size: Questions in one process's batch.
        seed: Seeds the splits and the order. Unset: the order follows the run's seed, and the splits are always the
            same, so that no run is tested on what its warm start was trained on.
    """

    metric_names = ("execution_accuracy",)

    def __init__(
        self,
        path: str | None = None,
        *,
        database: str | None = None,
        system_prompt: str | None = None,
        schema_style: prompt.SchemaStyle = "compact",
        query_seconds: float = 2.0,
        max_length: int | None = None,
        max_rows: int | None = None,
        val_fraction: float = 0.1,
        test_fraction: float = 0.2,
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
        )
        self.save_hyperparameters(logger=False)
        require(0 < query_seconds < math.inf, "data.query_seconds must be above 0.")
        require(path is None or database, f"Set data.database to the SQLite file that {path} asks about. {OTHER_TEXT}")
        require(path or database in (None, SHOP), f"Set data.path to the questions about {database}.")
        self.database = database or SHOP
        self.schema_style = schema_style
        self.split_seed = seed or 0
        self.instruction = prompt.INSTRUCTION if system_prompt is None else system_prompt
        self._grader = Grader(query_seconds)
        self._schemas = dict[Path, str]()

    def source(self) -> RowSource:
        """The rows depend on the databases too: on their schemas, and on which gold queries run."""
        if len(self._databases) == 1:
            self._schema(*self._databases.values())
        files = [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in self._databases.values()]
        if self.path is not None:
            found = find_rows(self.path, None, ("question", "sql", "query"), self.warnings)
            return RowSource((found.key, files), found.rows)
        self.warnings.add("data.path is not set, so the shop database and its questions are generated.")
        return generated_rows(files, shop.questions)

    def convert(self, row: dict[str, Any]) -> Converted:
        """A question without a gold query can still be answered by `predict`."""
        require("question" in row, f"a row needs question and sql, but it has: {listing(row)}. {OTHER_TEXT}")
        db_id = chosen_id(row.get("db_id") if Path(self.database).expanduser().is_dir() else None, self._databases)
        database = self._databases[db_id]
        question, evidence = (str(row.get(name) or "").strip() for name in ("question", "evidence"))
        if not question:
            return Converted(None, "", "they have no question")
        asked = prompt.messages(self.instruction, self._schema(database), question, evidence)
        group = repr((db_id, question.lower().split()))
        # Spider's `sql` is a parse tree, and its text is in `query`.
        gold = next((bare_sql(row[name]) for name in ("sql", "query") if isinstance(row.get(name), str)), "")
        if not gold:
            return Converted(Example(asked), group, "they have no gold query in sql or query")
        columns = {**row, "question": question, "sql": gold, "db_id": db_id}
        columns["task_name"] = str(row.get("task_name") or row.get("difficulty") or "")
        example = Example(asked, [{"role": "assistant", "content": gold}], columns=columns)
        try:
            sandbox.run(database, gold, self._grader.seconds)
        except sandbox.QueryError as error:
            kind = re.sub(r"^near .*: |: .*", "", str(error), flags=re.DOTALL)  # one warning for each kind
            return Converted(example, group, f"their gold query fails ({kind})")
        return Converted(example, group)

    def rewards(self) -> list[Reward]:
        """See `execution`."""
        return [self.execution]

    def execution(self, completions: list[Any], sql: list[str], database: list[str]) -> list[float]:
        """The reward: 1 for the gold query's rows, 0 for an error, and at most 0.5 for anything between."""
        return list(map(self._grader.grade, map(completion_text, completions), sql, database))

    def score(self, example: Example, answer: Answer) -> dict[str, float]:
        """Whether the rows are exactly right, overall and under the row's task name."""
        columns = example.columns
        right = float(self._grader.grade(answer.plain_text, columns["sql"], columns["database"]) == 1)
        by_task = {f"execution_accuracy/{columns['task_name']}": right} if columns["task_name"] in self._tasks else {}
        return {"execution_accuracy": right, **by_task}

    def prompt_format(self) -> Example:
        """Without the schema, which may be private."""
        shape = (
            "{table}({column}, {column} -> {table it refers to})" if self.schema_style == "compact" else "{CREATE …}"
        )
        return Example(prompt.messages(self.instruction, shape, "{question}"))

    def _example(self, row: int) -> Example | None:
        """The file's path is added only here, so that a run still resumes after its data has moved."""
        example = super()._example(row)
        if example is not None and "db_id" in example.columns:
            example.columns["database"] = str(self._databases[example.columns["db_id"]])
        return example

    @cached_property
    def _databases(self) -> dict[str, Path]:
        return find_databases(self.database)

    @cached_property
    def _tasks(self) -> set[str]:
        held_out = (self.examples(split, list(range(self.size(split)))) for split in ("val", "test"))
        names = {example.columns["task_name"] for examples in held_out for example in examples if example}
        return {name for name in names if re.fullmatch(r"[\w .-]{1,40}", name)} if len(names) <= MAX_TASKS else set()

    def _schema(self, database: Path) -> str:
        if database not in self._schemas:
            self._schemas[database] = prompt.schema_text(sandbox.tables(database), self.schema_style)
        return self._schemas[database]

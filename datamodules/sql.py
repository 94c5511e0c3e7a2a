"""`SQLData`: questions about SQLite databases, each with its gold query."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from litpolicy.data.text.paths import DataPath, Source
from litpolicy.data.text.prompts import Prompt
from litpolicy.data.text.sources import RowSource, find_rows, generated_rows, with_roles_as_names
from litpolicy.errors import listing, require
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example, Messages
from litpolicy.rollouts.rewards.signature import Reward, answer_texts
from litpolicy.runtime.types import Json, Metrics
from litpolicy.tasks.sql import prompt, sandbox, shop
from litpolicy.tasks.sql.databases import SHOP, chosen_id, find_databases
from litpolicy.tasks.sql.reward import Grader, bare_sql

from .text_rows import OTHER_TEXT, Converted, TextRows

MAX_TASKS = 20  # with more task names than this, none gets a metric of its own
_EMPTY = "their gold query returns no rows"
_REMEDIES = {  # by the way in which a gold query fails
    "it is over the time limit": "Raise data.query_seconds.",
    **dict.fromkeys(("no such table", "no such column"), "Check that data.database is what they ask about."),
}


class _ShownSchema(NamedTuple):
    """A database's schema as the prompt shows it, and what the account of the input says of that."""

    text: str
    remarks: tuple[str, ...]


class SQLData(TextRows):
    """Text to SQL. The reward runs an answer, and compares its rows with those of the question's gold query.

    Args:
        path: Rows of question and sql, or Spider's or BIRD's; any source that TextData takes. Unset: generated
            questions about a generated shop.
        database: A SQLite file, a folder of them chosen by each row's db_id, or `shop` for the generated one.
        encoding: The encoding of text files, such as cp1250. Unset: it is detected.
        system_prompt: Replaces the instruction.
        schema_style: The prompt shows one line for each table, or the full CREATE statements.
        query_seconds: The time limit of one query.
        drop_empty: Leave out the questions whose gold query returns no rows, which a wrong query can match.
        max_length: The most tokens in a row. A longer one is dropped and counted. Unset: the model's limit, up to
            4,096.
        max_rows: Use at most this many rows, drawn at random.
        val_fraction: The share of questions that selects the best weights, unless the data has that split.
        test_fraction: The share of questions that is scored once, unless the data has that split.
        max_val_rows: Validate on a fixed sample of at most this many rows. Unset: on the whole split.
        max_test_rows: The same for the test.
        score_all: Whether test and validate score every row of path, unsplit. Unset: they do if the file is named
            after their split.
        batch_size: Questions in one process's batch.
        seed: Seeds the splits and the order. Unset: the order follows the run's seed, and the splits are always the
            same, so that no run is tested on what its warm start was trained on.
    """

    metric_names = ("execution_accuracy",)
    headline_metric = "execution_accuracy"
    column_roles = ("question", "sql", "db_id", "evidence", "task_name")

    def __init__(
        self,
        path: DataPath = None,
        *,
        database: str | None = None,
        encoding: str | None = None,
        system_prompt: str | None = None,
        schema_style: prompt.SchemaStyle = "compact",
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
        require(0 < query_seconds < math.inf, "data.query_seconds must be above 0.")
        require(
            self.path is None or database,
            f"Set data.database to the SQLite file that {self.path} asks about. {OTHER_TEXT}",
        )
        require(self.path or database in (None, SHOP), f"Set data.path to the questions about {database}.")
        self.database = database or SHOP
        self.schema_style = schema_style
        self.drop_empty = drop_empty
        self.instruction = prompt.INSTRUCTION if system_prompt is None else system_prompt
        self._grader = Grader(query_seconds)
        self._schemas: dict[Path, _ShownSchema] = {}

    def raw_rows(self, source: Source | None) -> RowSource:
        """Find the questions. Their key covers the databases, which decide the prompts and which gold queries run."""
        databases = list(self._databases.values())
        if len(databases) == 1:
            self._schema(databases[0])  # so that a damaged file is not blamed on the first row
        files = [(file, sandbox.file_state(file)) for file in databases]
        if source is not None:
            found = find_rows(source, ("question", "sql", "query"), self.file_options)
            return with_roles_as_names(RowSource((found.key, files), found.rows), source.columns)
        self.warnings.add("data.path is not set, so the shop database and its questions are generated.")
        return generated_rows(files, self._generated_questions)

    def _generated_questions(self) -> Iterator[dict[str, str]]:
        """Yield the shop's questions."""
        return shop.questions()

    def _database_id(self, row: Json) -> str:
        """Find which database a row asks about."""
        return chosen_id(row.get("db_id") if self._is_folder else None, self._databases)

    def convert(self, row: Json) -> Converted:
        """Turn a question into a demonstration. It is the same prompt however its database is shown."""
        converted = self._demonstration(row)
        return replace(converted, prompt=Prompt([str(row.get("question") or "")], self._database_id(row)))

    def _demonstration(self, row: Json) -> Converted:
        """Read a question. One without a gold query can still be answered by `predict`."""
        require("question" in row, f"a row needs question and sql, but it has: {listing(row)}. {OTHER_TEXT}")
        db_id = self._database_id(row)
        database = self._databases[db_id]
        question = str(row.get("question") or "").strip()
        evidence = str(row.get("evidence") or "").strip()
        if not question:
            return Converted(None, "", "they have no question")
        schema = self._schema(database)
        messages = prompt.messages(self.instruction, schema.text, question, evidence)
        group = repr((db_id, question.lower().split()))
        gold = _gold_query(row)
        if not gold:
            return Converted(Example(messages), group, "they have no gold query in sql or query")

        task_name = str(row.get("task_name") or row.get("difficulty") or "")
        columns = {**row, "question": question, "sql": gold, "db_id": db_id, "task_name": task_name}
        example = Example(messages, [{"role": "assistant", "content": gold}], columns=columns)
        try:
            result = sandbox.run(database, gold, self._grader.seconds)
        except sandbox.QueryError as error:
            kind = re.sub(r"^near .*: |: .*", "", str(error), flags=re.DOTALL)  # one count for each kind
            return Converted(example, group, f"their gold query fails ({kind})", _REMEDIES.get(kind, ""))
        read = [
            "question",
            "evidence",
            "task_name",
            "difficulty",
            "sql" if isinstance(row.get("sql"), str) else "query",
        ]
        read += ["db_id"] if self._is_folder else []
        if result.rows:
            return Converted(example, group, remarks=schema.remarks, read=read)
        if self.drop_empty:
            return Converted(example, group, _EMPTY, "Check data.database, or set data.drop_empty to false.")
        remark = f"{_EMPTY}, which a wrong query can match; data.drop_empty leaves them out"
        return Converted(example, group, remarks=(remark, *schema.remarks), read=read)

    def rewards(self) -> list[Reward]:
        """Reward answers by `execution`."""
        return [self.execution]

    def execution(
        self,
        completions: list[str | Messages],
        sql: list[str],
        database: list[str],
        final_answers: list[str] | None = None,
    ) -> list[float]:
        """Run each answer: 1 for the gold query's rows, 0 for an error, and at most 0.5 for anything between."""
        return [
            self._grader.grade(text, gold, file)
            for text, gold, file in zip(answer_texts(completions, final_answers), sql, database, strict=True)
        ]

    def score(self, example: Example, answer: Answer) -> Metrics:
        """Check whether the rows are exactly right, overall and under the row's task name."""
        columns = example.columns
        right = float(self._grader.grade(answer.final_answer, columns["sql"], columns["database"]) == 1)
        return self._by_task("execution_accuracy", example, right)

    def _by_task(self, name: str, example: Example, value: float) -> Metrics:
        """Give a value under a metric's name, and again under the row's task name."""
        task = example.columns["task_name"]
        return {name: value} | ({f"{name}/{task}": value} if task in self._task_names else {})

    def prompt_format(self) -> Example:
        """Return a prompt with placeholders, and without the schema, which may be private."""
        if self.schema_style == "compact":
            schema = "{table}({column}, {column} -> {table it refers to})"
        else:
            schema = "{CREATE …}"
        return Example(prompt.messages(self.instruction, schema, "{question}"))

    def split_anew(self) -> None:
        """Forget the held-out rows' task names too."""
        super().split_anew()
        vars(self).pop("_task_names", None)

    def _example(self, row: int) -> Example | None:
        """Add the database's path to a row. It is not stored, so that a run still resumes after its data has moved."""
        example = super()._example(row)
        if example is not None and "db_id" in example.columns:
            example.columns["database"] = str(self._databases[example.columns["db_id"]])
        return example

    @cached_property
    def _is_folder(self) -> bool:
        return Path(self.database).expanduser().is_dir()

    @cached_property
    def _databases(self) -> dict[str, Path]:
        return find_databases(self.database)

    @cached_property
    def _task_names(self) -> set[str]:
        """The task names of the held-out rows that get a metric of their own."""
        names: set[str] = set()
        for split in ("val", "test"):
            examples = self.examples(split, list(range(self.size(split))))
            names.update(example.columns["task_name"] for example in examples if example)
        if len(names) > MAX_TASKS:
            return set()
        return {name for name in names if re.fullmatch(r"[\w .-]{1,40}", name)}

    def _schema(self, database: Path) -> _ShownSchema:
        if database not in self._schemas:
            schema = sandbox.schema(database)
            left_out = listing(schema["unreadable"], 5)
            remarks = (f"their prompt leaves out {left_out}, which SQLite cannot read",) if left_out else ()
            self._schemas[database] = _ShownSchema(prompt.schema_text(schema["tables"], self.schema_style), remarks)
        return self._schemas[database]


def _gold_query(row: Json) -> str:
    """Find a row's gold query, or "". Spider's `sql` is a parse tree, and its text is in `query`."""
    for name in ("sql", "query"):
        if isinstance(row.get(name), str):
            return bare_sql(row[name])
    return ""

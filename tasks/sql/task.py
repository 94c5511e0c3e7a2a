"""The two SQL tasks as a run meets them: how a row becomes an example, and how answers are rewarded and scored."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from litpolicy.data.readers.files import FileOptions
from litpolicy.data.roles import RoleFinder
from litpolicy.data.text.columns.renaming import with_roles_as_names
from litpolicy.data.text.paths import Source
from litpolicy.data.text.prompts import Prompt
from litpolicy.data.text.sources import RowSource, find_rows, generated_rows
from litpolicy.data.text.stored import Converted
from litpolicy.errors import UsageError, listing, require
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.agents.tools import methods_of, schemas_of
from litpolicy.rollouts.rewards.signature import Reward, answer_texts
from litpolicy.runtime.types import Json, Messages, Metrics
from litpolicy.tasks.prompts import OTHER_TEXT, chat_prompt

from . import agent, prompt, sandbox, shop
from .databases import SHOP, Databases
from .reward import GOLD_PATIENCE, Grader, bare_sql
from .ties import orders_its_result

ROLES = {
    "question": ("question",),
    "sql": ("sql", "query"),
    "db_id": ("db_id",),
    "evidence": ("evidence",),
    "task_name": ("task_name", "difficulty"),
}
MAX_TASK_NAMES = 20  # with more than this, none gets a metric of its own
_FINDER = RoleFinder(ROLES)
_EMPTY = "their gold query returns no rows"
_REMEDIES = {  # by the way in which a gold query fails
    "it is over the time limit": "Raise data.query_seconds.",
    **dict.fromkeys(("no such table", "no such column"), "Check that data.database is what they ask about."),
}


@dataclass(frozen=True)
class SQLSettings:
    """The databases, and how questions about them are put and graded. `SQLData` documents the keys."""

    database: str = SHOP
    system_prompt: str | None = None
    schema_style: prompt.SchemaStyle = "compact"
    query_seconds: float = 2.0
    drop_empty: bool = True

    def __post_init__(self) -> None:
        require(0 < self.query_seconds < math.inf, "data.query_seconds must be above 0.")


@dataclass(frozen=True)
class Question:
    """What a row asks. A part that it lacks is empty.

    Attributes:
        db_id: The key of its database.
        read: The columns that the parts were taken from.
    """

    text: str
    evidence: str
    gold: str
    task_name: str
    db_id: str
    read: list[str]

    @classmethod
    def of(cls, row: Json, databases: Databases) -> "Question":
        """Read a row. Spider's `sql` is a parse tree, so the gold query is taken from a column that holds text."""
        unfit = {name for name in ROLES["sql"] if not isinstance(row.get(name), str)}
        unfit |= {name for name in ROLES["task_name"] if not row.get(name)}
        unfit |= set() if databases.is_folder else {"db_id"}
        columns = _FINDER.find(name for name in row if name not in unfit)
        if "question" not in columns:
            raise UsageError(f"a row needs question and sql, but it has: {listing(row)}. {OTHER_TEXT}")
        cells = {role: row[name] for role, name in columns.items()}
        return cls(
            text=str(cells["question"] or "").strip(),
            evidence=str(cells.get("evidence") or "").strip(),
            gold=bare_sql(cells.get("sql", "")),
            task_name=str(cells.get("task_name", "")),
            db_id=databases.key_of(cells.get("db_id")),
            read=list(columns.values()),
        )


class SQLTask:
    """Text to SQL. The prompt shows the schema, and the answer is a query. No file is opened until one is needed."""

    metric = "execution_accuracy"
    default_instruction = prompt.INSTRUCTION

    def __init__(self, settings: SQLSettings) -> None:
        self.settings = settings
        self.instruction = self.default_instruction if settings.system_prompt is None else settings.system_prompt
        self.databases = Databases(settings.database, settings.schema_style)
        self.grader = Grader(settings.query_seconds)

    def raw_rows(self, source: Source | None, options: FileOptions) -> RowSource:
        """Find a source's questions, or else the shop's.

        Their key covers the databases, which decide the prompts and which gold queries run.
        """
        files = list(self.databases.files.values())
        if len(files) == 1:
            self.databases.schema(files[0])  # so that a damaged file is not blamed on the first row
        states = [(file, sandbox.file_state(file)) for file in files]
        if source is not None:
            found = find_rows(source, (*ROLES["question"], *ROLES["sql"]), options)
            return with_roles_as_names(RowSource((found.key, states), found.rows), source.columns)
        options.warnings.add("data.path is not set, so the shop database and its questions are generated.")
        return generated_rows(states, self._generated_questions)

    def convert(self, row: Json) -> Converted:
        """Turn a question into a demonstration. One without a gold query can still be answered by `predict`."""
        question = Question.of(row, self.databases)
        converted = (
            self._demonstration(question, row) if question.text else Converted(None, "", "they have no question")
        )
        return replace(converted, prompt=Prompt([question.text], question.db_id))  # however the database is shown

    def with_database(self, example: Example | None) -> Example | None:
        """Add the column `database`, a path. It is not stored, so that a run still resumes after its data has moved."""
        if example is None or "db_id" not in example.columns:
            return example
        file = self.databases.files[example.columns["db_id"]]
        return replace(example, columns=example.columns | {"database": str(file)})

    def prompt_format(self) -> Example:
        """Return a prompt with placeholders, and without the schema, which may be private."""
        schema = prompt.PLACEHOLDERS[self.settings.schema_style]
        return Example(prompt.messages(self.instruction, schema, "{question}"))

    def environment_factory(self) -> Callable[[], object] | None:
        """Return what makes an episode's environment, if the task has one."""
        return None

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
            self.grader.grade(text, gold, file)
            for text, gold, file in zip(answer_texts(completions, final_answers), sql, database, strict=True)
        ]

    def scorer(self, examples_of: Callable[[str], Iterable[Example | None]]) -> Callable[[Example, Answer], Metrics]:
        """Make the function that tells whether an answer is exactly right, overall and under its row's task name.

        `examples_of` gives the examples of a split. The held-out ones decide which task names get a metric.
        """
        names = {example.columns["task_name"] for split in ("val", "test") for example in examples_of(split) if example}
        scored = {name for name in names if re.fullmatch(r"[\w .-]{1,40}", name) and len(names) <= MAX_TASK_NAMES}

        def score(example: Example, answer: Answer) -> Metrics:
            right = float(self._is_exact(answer.final_answer, example.columns))
            name = example.columns["task_name"]
            return {self.metric: right} | ({f"{self.metric}/{name}": right} if name in scored else {})

        return score

    def _is_exact(self, answer: str, columns: Json) -> bool:
        return self.grader.grade(answer, columns["sql"], columns["database"]) == 1

    def _generated_questions(self) -> Iterator[dict[str, str]]:
        return shop.questions()

    def _demonstration(self, question: Question, row: Json) -> Converted:
        """Build a question's example, and run its gold query to see whether it can be used."""
        file = self.databases.files[question.db_id]
        schema = self.databases.schema(file)
        messages = prompt.messages(self.instruction, schema.text, question.text, question.evidence)
        group = repr((question.db_id, question.text.lower().split()))
        if not question.gold:
            return Converted(Example(messages), group, "they have no gold query in sql or query")

        roles = {"question": question.text, "sql": question.gold, "db_id": question.db_id}
        columns = {**row, **roles, "task_name": question.task_name}
        example = Example(messages, [{"role": "assistant", "content": question.gold}], columns=columns)
        try:
            result = sandbox.run(file, question.gold, self.settings.query_seconds)
        except sandbox.QueryError as error:
            kind = re.sub(r"^near .*: |: .*", "", str(error), flags=re.DOTALL)  # one count for each kind
            return Converted(example, group, f"their gold query fails ({kind})", _REMEDIES.get(kind, ""))
        if result.rows:
            return Converted(example, group, remarks=schema.remarks, read=question.read)
        if self.settings.drop_empty:
            return Converted(example, group, _EMPTY, "Check data.database, or set data.drop_empty to false.")
        remark = f"{_EMPTY}, which a wrong query can match; data.drop_empty leaves them out"
        return Converted(example, group, remarks=(remark, *schema.remarks), read=question.read)


class SQLAgentTask(SQLTask):
    """The prompt holds only the question. The model queries the database with tools, and answers with the values.

    Args:
        max_answer_rows: A question whose gold query returns more rows cannot be used.
        use_tools: Without them the model must answer from memory.
    """

    metric = "answer_accuracy"
    default_instruction = agent.INSTRUCTION

    def __init__(self, settings: SQLSettings, *, max_answer_rows: int = 5, use_tools: bool = True) -> None:
        super().__init__(settings)
        require(max_answer_rows >= 1, "data.max_answer_rows must be at least 1.")
        self.max_answer_rows = max_answer_rows
        self.use_tools = use_tools

    def prompt_format(self) -> Example:
        """Return a prompt with a placeholder."""
        return Example(chat_prompt(self.instruction, "{question}"), tools=self._tools)

    def environment_factory(self) -> Callable[[], object] | None:
        """Give each episode a view of its question's database."""
        if not self.use_tools:
            return None
        return partial(agent.Database, self._schema_text, self.settings.query_seconds, self.max_answer_rows)

    def rewards(self) -> list[Reward]:
        """Reward the answer, and the best query on the way to it. Each is worth half."""
        return [self.answer, self.best_query] if self.use_tools else [self.answer]

    def answer(self, final_answers: list[str], result: list[str], sql: list[str], database: list[str]) -> list[float]:
        """Reward an answer that has the gold query's rows."""
        worth = 0.5 if self.use_tools else 1.0
        return [worth * self._has_rows(*row) for row in zip(final_answers, result, sql, database, strict=True)]

    def best_query(self, environments: list[agent.Database], sql: list[str], database: list[str]) -> list[float]:
        """Grade each episode's queries as `execution` grades an answer, so that a near miss earns something."""
        return [
            0.5 * max((self.grader.grade(query, gold, file) for query in played.queries), default=0.0)
            for played, gold, file in zip(environments, sql, database, strict=True)
        ]

    def _is_exact(self, answer: str, columns: Json) -> bool:
        return self._has_rows(answer, columns["result"], columns["sql"], columns["database"])

    def _has_rows(self, answer: str, result: str, sql: str, database: str) -> bool:
        is_ordered = orders_its_result(sql)
        if agent.is_right(answer, result, ordered=is_ordered):
            return True
        return is_ordered and agent.fills_ties(answer, self.grader.ties(sql, database))

    def _generated_questions(self) -> Iterator[dict[str, str]]:
        """Yield those of the shop's questions that have a short answer."""
        (file,) = self.databases.files.values()
        return (row for row in shop.questions() if len(self._gold_rows(file, row["sql"])) <= self.max_answer_rows)

    def _demonstration(self, question: Question, row: Json) -> Converted:
        """Build an episode that looks at the tables, runs the gold query, and gives its result."""
        converted = super()._demonstration(question, row)
        assert converted.example is not None
        columns = converted.example.columns or {"db_id": question.db_id}
        request = "\n".join(filter(None, (question.text, question.evidence)))
        example = Example(chat_prompt(self.instruction, request), tools=self._tools, columns=columns)
        if converted.problem:
            return replace(converted, example=example)
        file = self.databases.files[question.db_id]
        rows = self._gold_rows(file, question.gold)
        if len(rows) > self.max_answer_rows:
            too_long = f"their answer has more than data.max_answer_rows={self.max_answer_rows} rows"
            remedy = "Raise that, and model.max_new_tokens with it."
            return replace(converted, example=example, problem=too_long, remedy=remedy)
        result = agent.rows_text(rows)
        turns = agent.demonstration(self._schema_text(file), question.gold, result)
        example = replace(
            example, completion=turns if self.use_tools else turns[-1:], columns=columns | {"result": result}
        )
        return replace(converted, example=example)

    def _gold_rows(self, file: Path, sql: str) -> list[sandbox.Row]:
        return sandbox.run(file, sql, GOLD_PATIENCE * self.settings.query_seconds).rows

    def _schema_text(self, file: Path) -> str:
        return self.databases.schema(file).text

    @cached_property
    def _tools(self) -> list[Json] | None:
        factory = self.environment_factory()
        return None if factory is None else schemas_of(methods_of(factory()))

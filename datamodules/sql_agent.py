"""`SQLAgentData`: questions that a model answers by querying a database which it is not shown."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from litpolicy.data.text.paths import DataPath
from litpolicy.errors import require
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.agents.tools import methods_of, schemas_of
from litpolicy.rollouts.rewards.signature import Reward
from litpolicy.runtime.types import Json, Messages, Metrics
from litpolicy.tasks.sql import agent, sandbox
from litpolicy.tasks.sql.reward import GOLD_PATIENCE
from litpolicy.tasks.sql.ties import orders_its_result

from .sql import SQLData
from .text_rows import Converted


class SQLAgentData(SQLData):
    """The model lists the tables, runs queries, and answers with the values. The prompt holds only the question.

    Args:
        path: Rows of question and sql, or Spider's or BIRD's; any source that TextData takes. Unset: generated
            questions about a generated shop.
        schema_style: The `tables` tool shows one line for each table, or the full CREATE statements.
        max_answer_rows: A question whose gold query returns more rows is dropped and counted.
        use_tools: Without them the model must answer from memory, which is the baseline for the agent.
    """

    metric_names = ("answer_accuracy",)
    headline_metric = "answer_accuracy"
    max_turns = 5

    def __init__(
        self, path: DataPath = None, *, max_answer_rows: int = 5, use_tools: bool = True, **settings: Any
    ) -> None:
        super().__init__(path, **settings)
        require(max_answer_rows >= 1, "data.max_answer_rows must be at least 1.")
        self.max_answer_rows = max_answer_rows
        self.use_tools = use_tools
        if settings.get("system_prompt") is None:
            self.instruction = agent.INSTRUCTION

    def convert(self, row: Json) -> Converted:
        """Turn a question into an episode that demonstrates its answer."""
        converted = super().convert(row)
        if converted.example is None:
            return converted
        db_id = self._database_id(row)
        columns = converted.example.columns or {"db_id": db_id}
        example = Example(self._prompt(row), tools=self._tools, columns=columns)
        if converted.problem:
            return replace(converted, example=example)
        rows = self._gold_rows(self._databases[db_id], columns["sql"])
        if len(rows) > self.max_answer_rows:
            too_long = f"their answer has more than data.max_answer_rows={self.max_answer_rows} rows"
            remedy = "Raise that, and model.max_new_tokens with it."
            return replace(converted, example=example, problem=too_long, remedy=remedy)
        result = agent.rows_text(rows)
        turns = agent.demonstration(self._schema_text(self._databases[db_id]), columns["sql"], result)
        example = replace(
            example, completion=turns if self.use_tools else turns[-1:], columns=columns | {"result": result}
        )
        return replace(converted, example=example)

    def environment_factory(self) -> Callable[[], object] | None:
        """Give each episode a view of its question's database."""
        if not self.use_tools:
            return None
        return partial(agent.Database, self._schema_text, self._grader.seconds, self.max_answer_rows)

    def rewards(self) -> list[Reward]:
        """Reward the answer, and the best query on the way to it. Each is worth half."""
        return [self.answer, self.best_query] if self.use_tools else [self.answer]

    def answer(self, final_answers: list[str], result: list[str], sql: list[str], database: list[str]) -> list[float]:
        """Reward an answer that has the gold query's rows."""
        worth = 0.5 if self.use_tools else 1.0
        return [worth * self._is_right(*row) for row in zip(final_answers, result, sql, database, strict=True)]

    def best_query(self, environments: list[agent.Database], sql: list[str], database: list[str]) -> list[float]:
        """Grade each episode's queries as `SQLData` grades an answer, so that a near miss earns something."""
        return [
            0.5 * max((self._grader.grade(query, gold, file) for query in played.queries), default=0.0)
            for played, gold, file in zip(environments, sql, database, strict=True)
        ]

    def score(self, example: Example, answer: Answer) -> Metrics:
        """Check whether the answer is exactly right, overall and under the row's task name."""
        columns = example.columns
        right = self._is_right(answer.final_answer, columns["result"], columns["sql"], columns["database"])
        return self._by_task("answer_accuracy", example, float(right))

    def prompt_format(self) -> Example:
        """Return a prompt with a placeholder."""
        return Example(self._prompt({"question": "{question}"}), tools=self._tools)

    def _is_right(self, answer: str, result: str, sql: str, database: str) -> bool:
        is_ordered = orders_its_result(sql)
        if agent.is_right(answer, result, ordered=is_ordered):
            return True
        return is_ordered and agent.fills_ties(answer, self._grader.ties(sql, database))

    def _generated_questions(self) -> Iterator[dict[str, str]]:
        """Yield those of the shop's questions that have a short answer."""
        (database,) = self._databases.values()
        for row in super()._generated_questions():
            if len(self._gold_rows(database, row["sql"])) <= self.max_answer_rows:
                yield row

    def _prompt(self, row: Json) -> Messages:
        request = "\n".join(filter(None, (str(row.get(name) or "").strip() for name in ("question", "evidence"))))
        system = [{"role": "system", "content": self.instruction}] if self.instruction else []
        return [*system, {"role": "user", "content": request}]

    def _gold_rows(self, database: Path, sql: str) -> list[sandbox.Row]:
        return sandbox.run(database, sql, GOLD_PATIENCE * self._grader.seconds).rows

    def _schema_text(self, database: Path) -> str:
        return self._schema(database).text

    @cached_property
    def _tools(self) -> list[Json] | None:
        factory = self.environment_factory()
        return None if factory is None else schemas_of(methods_of(factory()))

"""`SQLAgentData`: questions that a model answers by querying a database which it is not shown."""

from typing import Any

from litpolicy.data.text.paths import DataPath
from litpolicy.tasks.sql.task import SQLAgentTask

from .sql import SQLData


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

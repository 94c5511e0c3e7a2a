"""The reward that has a model grade each answer."""

import asyncio
import math
import os
from collections.abc import Callable, Sequence
from contextlib import aclosing
from typing import Any

from litpolicy.errors import UsageError, brief, require
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.rewards.runner import Completion
from litpolicy.runtime.machine.connection import Address, Connection
from litpolicy.runtime.messages import log
from litpolicy.runtime.storage.redaction import remember_texts
from litpolicy.runtime.time_limits import in_a_thread
from litpolicy.runtime.types import Json
from litpolicy.tasks.rewards.math_answers import ANSWER_COLUMNS

from .asking import TOKEN_COUNTS, Questioner
from .grading import JudgeVerdict, Rubric, case_of, own_answer

KEY_VARIABLE = "JUDGE_API_KEY"
DEFAULT_OPTIONS = {"temperature": 0, "max_completion_tokens": 1024}
WIDEST_SCALE = 100
MOST_AT_ONCE = 1024
FAILURES_OF_AN_UNFIT_JUDGE = 32  # before any score
_TRIAL = {"prompt": "Say hello.", "answer": "Hello."}


class Judge:
    """A reward from 0 to 1, which a model behind an OpenAI-compatible API gives by a rubric.

    Making one sends a trial request, so that a wrong address, model or key is found before any training.

    Args:
        base_url: The API's address, such as `http://127.0.0.1:8000/v1`. One without a path gets `/v1`.
        model: The judge's name on that server.
        rubric: What makes an answer good, in your own words.
        scale: The lowest and the highest score that the judge may give, which become the rewards 0 and 1.
        reference_column: The column with a good answer to show the judge. Unset: the first that a row has of `answer`,
            `final_answer`, `solution`, `ground_truth`, `reference` and `target`, or else its completion. `false`: none.
        concurrency: The most requests in flight from each process.
        timeout: The seconds after which a request is given up and sent again.
        key_variable: The environment variable that holds the key. Unset: `JUDGE_API_KEY`, if the server needs one.
        options: Further fields of each request, which has `temperature: 0` and `max_completion_tokens: 1024` unless
            they are given here. `null` removes a field.
    """

    def __init__(
        self,
        base_url: str,
        model: str,
        rubric: str,
        scale: Sequence[int] = (0, 10),
        reference_column: str | bool | None = None,
        concurrency: int = 16,
        timeout: float = 120.0,
        key_variable: str | None = None,
        options: Json | None = None,
    ) -> None:
        for name, text in {"base_url": base_url, "model": model, "rubric": rubric}.items():
            require(isinstance(text, str) and text.strip(), f"Judge: {name} must be a text that is not empty.")
        is_a_pair = isinstance(scale, list | tuple) and [type(end) for end in scale] == [int, int]
        require(
            is_a_pair and 0 < scale[1] - scale[0] <= WIDEST_SCALE,
            f"Judge: scale must be two rising whole numbers at most {WIDEST_SCALE} apart, such as [1, 5].",
        )
        require(
            reference_column is None or reference_column is False or isinstance(reference_column, str),
            "Judge: reference_column must be a column's name, or false.",
        )
        require(
            type(concurrency) is int and 1 <= concurrency <= MOST_AT_ONCE,
            f"Judge: concurrency must be a whole number from 1 to {MOST_AT_ONCE:,}.",
        )
        require(type(timeout) in (int, float) and 0 < timeout < math.inf, "Judge: timeout must be seconds above 0.")
        require(
            key_variable is None or os.environ.get(str(key_variable), "").strip(),  # it may be the key, so is not shown
            "Judge: key_variable must name an environment variable that is set, and must not be the key itself.",
        )
        require(
            options is None or (isinstance(options, dict) and not {"model", "messages", "stream"} & options.keys()),
            "Judge: options must be a mapping, without model, messages and stream.",
        )
        self._key_variable = key_variable or KEY_VARIABLE
        self._address = Address.parse(base_url, "Judge: base_url", self._key_variable, as_api_root=True)
        require(not self._address.login, f"Judge: base_url must hold no login. A key goes in {self._key_variable}.")
        remember_texts(os.environ.get(self._key_variable, ""), "secret")
        self._rubric = Rubric(rubric, *scale)
        self._settings: Json = {"model": model, **DEFAULT_OPTIONS, **(options or {})}
        self._reference_column = reference_column
        self._concurrency = concurrency
        self._timeout = timeout
        self._slots: tuple[asyncio.AbstractEventLoop, asyncio.Semaphore] | None = None
        self._has_scored = False
        self._failures = 0
        if isinstance(reference_column, str):
            self.litpolicy_needs_one_of = {reference_column}
        in_a_thread(lambda: asyncio.run(self._try_out())).result()  # this thread may have a loop, as in a notebook

    async def __call__(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        final_answers: Sequence[str] | None = None,
        log_metric: Callable[[str, float], None] | None = None,
        log_extra: Callable[[str, Sequence[object]], None] | None = None,
        mark_ungraded: Callable[[int], None] | None = None,
        row_completions: Sequence[Completion] | None = None,
        reward_name: str = "Judge",
        reward_timeout: float = 300.0,
        **columns: Any,
    ) -> list[float | None]:
        """Return each answer's reward, or None where the judge gave no score."""
        cases = []
        for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            source = row_completions[row] if row_completions else None
            reference = self._reference(columns, row, source.example if source else None)
            is_episode = source is not None and source.answer.episode is not None
            final_answer = final_answers[row] if final_answers and not is_episode else None
            cases.append(case_of(prompt, completion, final_answer, reference))
        async with aclosing(self._connect()) as connection:
            questioner = Questioner(connection, self._rubric, self._settings, reward_timeout)
            verdicts = await self._verdicts(questioner, cases)
        failures = [verdict.reason for verdict in verdicts if verdict.reward is None]
        for place, verdict in enumerate(verdicts):
            if verdict.reward is None and not verdict.is_rejected and mark_ungraded is not None:
                mark_ungraded(place)
        if log_extra is not None:
            log_extra(f"{reward_name}/reason", [verdict.reason for verdict in verdicts])
        if log_metric is not None and cases:
            totals = {name: questioner.usage[name] for name in ("requests", *TOKEN_COUNTS)}
            for name, total in (totals | {"failures": len(failures)}).items():
                log_metric(f"{reward_name}/{name}", total / len(cases))  # so no split of the batch changes their mean
        self._has_scored |= len(failures) < len(cases)
        if failures:
            self._report(failures, reward_name)
        return [verdict.reward for verdict in verdicts]

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_slots": None}

    def _connect(self) -> Connection:
        return Connection(self._address, self._timeout, self._key_variable)

    async def _try_out(self) -> None:
        async with aclosing(self._connect()) as connection:
            await Questioner(connection, self._rubric, self._settings, self._timeout, is_trial=True).verdict(_TRIAL)

    def _reference(self, columns: Json, row: int, example: Example | None) -> object:
        if self._reference_column is False:
            return None
        names = [self._reference_column] if isinstance(self._reference_column, str) else ANSWER_COLUMNS
        for cell in (columns[name][row] for name in names if name in columns):
            if cell not in (None, "", []) and not (isinstance(cell, float) and math.isnan(cell)):
                return cell
        return None if self._reference_column else own_answer(example)

    async def _verdicts(self, questioner: Questioner, cases: Sequence[Json]) -> list[JudgeVerdict]:
        """Grade all the cases. Calls on one loop share the slots, and a request keeps its slot while it pauses."""
        loop = asyncio.get_running_loop()
        if self._slots is None or self._slots[0] is not loop:
            self._slots = loop, asyncio.Semaphore(self._concurrency)
        slots = self._slots[1]

        async def graded(case: Json) -> JudgeVerdict:
            async with slots:
                return await questioner.verdict(case)

        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(graded(case)) for case in cases]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    def _report(self, failures: Sequence[str], name: str) -> None:
        """Warn of the first answer without a score, and stop if the judge has never given one."""
        first = brief(failures[0], 300)
        if not self._failures:
            log.warning(f"Warning: {name} gave an answer no score, as logged/{name}/failures counts. {first}")
        self._failures += len(failures)
        if not self._has_scored and self._failures >= FAILURES_OF_AN_UNFIT_JUDGE:
            raise UsageError(f"{name} has scored none of its first {self._failures} answers. {first}")

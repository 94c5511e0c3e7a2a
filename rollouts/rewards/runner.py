"""Call all the rewards on a batch of answers."""

import copy
import inspect
import os
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import pairwise

from litpolicy.errors import UsageError, summarise
from litpolicy.lm.pictures.messages import (
    PICTURE_COLUMNS,
    picture_columns,
    pictures_of,
    prompt_for_users,
    with_images,
    with_marks_changed,
)
from litpolicy.lm.pictures.picture import Picture, defused
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.user_code.guard import restoring_the_process, safe_account, what_happened
from litpolicy.runtime.time_limits import TimedCall, TimeLimitError, in_a_thread, in_this_thread, on_the_loop
from litpolicy.runtime.types import Json, Messages, Metrics

from .models import ClassifierReward, ModelReward
from .signature import NamedReward

# Before each further try of an answer. These seconds are waited only while the reward fails on every answer.
RETRY_PAUSES = (0.0, 0.5, 2.0)
OPEN_PICTURES = 16  # of a row, that are decoded once for all its answers
HANGS_OF_AN_OUTAGE = 5  # answers that each time out on their own, before any has succeeded
UNGRADED = "ungraded"  # the count of answers that a grader failed on through no fault of theirs


@dataclass
class RewardResult:
    """What the rewards make of one answer."""

    total: float | None = None  # the weighted sum; None if no reward applies, or if one failed
    parts: Metrics = field(default_factory=dict)  # by name, where they apply
    metrics: Metrics = field(default_factory=dict)  # from `log_metric`, for the call that it was in
    extras: dict[str, str] = field(default_factory=dict)  # from `log_extra`
    failure: str | None = None  # why a reward failed on it
    missing: set[str] = field(default_factory=set)  # rewards that apply to its prompt, but gave it no number
    ungraded: set[str] = field(default_factory=set)  # graders that gave it no number, through no fault of its own
    counts: Metrics = field(default_factory=dict)  # what did not fit into a reward model, or was not graded
    has_failed: bool = False  # whether `total` stands in for that of a failure; see failures.py


@dataclass(frozen=True)
class Completion:
    """An answer, and what it answers."""

    example: Example
    prompt_ids: list[int]  # with the model's own placeholders for pictures
    answer: Answer
    message: Json | None = None  # the answer as the tokenizer's own parser reads it, where it has one
    environment: object | None = None  # the instance that its episode was played in

    @classmethod
    def of_text(cls, prompt: str | Messages, text: str, **columns: object) -> "Completion":
        """Make one from an answer's text, for rewards that read no tokens."""
        return cls(Example(prompt, columns=columns), [], Answer(text, text, stopped=True))


@dataclass(frozen=True)
class _RewardCall:
    """One running call of a reward, on some rows of the batch."""

    reward: NamedReward
    timed: TimedCall
    rows: range
    ungraded: set[int]  # the places within those rows that it has marked


@dataclass(frozen=True)
class _RewardBatch:
    """What the rewards are called on, and the results that they fill in."""

    completions: Sequence[Completion]
    trainer_state: object
    results: list[RewardResult]


@dataclass(frozen=True)
class RewardRunner:
    """Runs the rewards. Async ones run beside the others, and with several workers each gets slices in parallel.

    Attributes:
        rewards: From `find_rewards`.
        seconds: The time limit of one call.
        workers: How many slices of the answers a reward is called on at once. With 1, a plain function runs in the
            calling thread.
        skip_failures: Whether the answers of a call that fails are tried again one by one, and those that still fail
            are left without a reward. Otherwise it raises.
    """

    rewards: Sequence[NamedReward]
    seconds: float = 300.0
    workers: int = 1
    skip_failures: bool = False
    retry_pauses: Sequence[float] = RETRY_PAUSES

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each reward, by its name."""
        return {reward.name: reward.weight for reward in self.rewards}

    def __call__(self, completions: Sequence[Completion], trainer_state: object = None) -> list[RewardResult]:
        """Return one result for each completion. `trainer_state` is handed to the rewards that take it."""
        results = [RewardResult() for _ in completions]
        batch = _RewardBatch(completions, trainer_state, results)
        with restoring_the_process():
            for reward in self.rewards:
                if reward.folder is not None:
                    os.chdir(reward.folder)
            calls = []
            for reward in sorted(self.rewards, key=self._blocks):  # what runs in the background starts first
                calls += [self._start(reward, batch, rows) for rows in self._slices(reward, len(completions))]
            errors: dict[str, dict[int, Exception]] = {reward.name: {} for reward in self.rewards}
            for call in calls:
                errors[call.reward.name] |= self._collect(call, batch)
            for reward in self.rewards:
                for row, error in self._retry(reward, batch, errors[reward.name]).items():
                    results[row].failure = f"{reward.name}: {safe_account(error)}"
                    (results[row].ungraded if reward.is_a_grader else results[row].missing).add(reward.name)
        has_grader = any(reward.is_a_grader for reward in self.rewards)
        for result in results:
            if has_grader:
                result.counts[UNGRADED] = float(bool(result.ungraded))
            if result.parts and result.failure is None and not result.ungraded:
                applying = [reward for reward in self.rewards if reward.name in result.parts]
                result.total = sum(reward.weight * result.parts[reward.name] for reward in applying)
        return results

    def gives_numbers(self, reward: NamedReward, completions: Sequence[Completion], state: object = None) -> list[bool]:
        """Call one reward once, only to see which of the completions it has a number for."""
        alone = replace(self, rewards=[reward], skip_failures=True, retry_pauses=())
        return [reward.name in result.parts for result in alone(completions, state)]

    def _blocks(self, reward: NamedReward) -> bool:
        return isinstance(reward.function, ModelReward) or (self.workers == 1 and not reward.is_async)

    def _slices(self, reward: NamedReward, rows: int) -> list[range]:
        count = 1 if isinstance(reward.function, ModelReward) else self.workers
        edges = sorted({rows * index // count for index in range(count + 1)})
        return [range(start, end) for start, end in pairwise(edges)]

    def _start(self, reward: NamedReward, batch: _RewardBatch, rows: range) -> _RewardCall:
        completions = batch.completions[rows.start : rows.stop]
        results = batch.results[rows.start : rows.stop]
        offered = {**_columns(completions, reward), **_loggers(results), "trainer_state": batch.trainer_state}
        on_request = {"reward_name": reward.name, "reward_timeout": self.seconds, "row_completions": completions}
        ungraded: set[int] = set()
        on_request["mark_ungraded"] = ungraded.add
        offered |= {name: value for name, value in on_request.items() if reward.names(name)}
        if isinstance(reward.function, ModelReward):
            offered |= {"row_examples": [one.example for one in completions]}
            offered |= {"row_counts": [result.counts for result in results]}
        call = partial(reward.function, **reward.keywords(offered, len(completions)))
        start = in_this_thread if self._blocks(reward) else on_the_loop if reward.is_async else in_a_thread
        return _RewardCall(reward, start(lambda: _exhausted(call()), self.seconds), rows, ungraded)

    def _collect(self, call: _RewardCall, batch: _RewardBatch) -> dict[int, Exception]:
        """Fill in a call's values. If it failed and may be skipped, return its error for each of its rows."""
        name = call.reward.name
        try:
            values = self._wait_for(call)
        except Exception as error:
            if self.skip_failures:
                return dict.fromkeys(call.rows, error)
            if not isinstance(error, UsageError):
                error.add_note(f"This came from the reward {name}.")
                summarise(error, f"The reward {name} raised {what_happened(error)}.")
            raise
        for row, value in zip(call.rows, values, strict=True):
            if value is not None:
                batch.results[row].parts[name] = value
            elif row - call.rows.start in call.ungraded:
                batch.results[row].ungraded.add(name)
        return {}

    def _retry(self, reward: NamedReward, batch: _RewardBatch, errors: dict[int, Exception]) -> dict[int, Exception]:
        """Call a reward on each answer of its failed calls alone, and return the errors that remain.

        A call that hangs costs the whole time limit, so an answer that hangs on its own is not tried again.
        """
        at_once = 1 if self._blocks(reward) else len(batch.results) if reward.is_async else self.workers
        hung: set[int] = set()
        for pause in self.retry_pauses:
            rows = [row for row in errors if row not in hung]
            if rows and len(errors) == len(batch.results):
                time.sleep(pause)
            for start in range(0, len(rows), at_once):
                if len(hung) >= HANGS_OF_AN_OUTAGE and len(errors) == len(batch.results):
                    return errors
                for call in [self._start(reward, batch, range(row, row + 1)) for row in rows[start : start + at_once]]:
                    (row,) = call.rows
                    del errors[row]
                    errors |= self._collect(call, batch)
                    if call.timed.is_given_up:
                        hung.add(row)
        return errors

    def _wait_for(self, call: _RewardCall) -> list[float | None]:
        try:
            returned = call.timed.result()
        except TimeLimitError:
            if not call.timed.is_given_up:  # the reward's own
                raise
            raise UsageError(
                f"The reward {call.reward.name} took longer than model.reward_timeout={self.seconds:g} seconds. Raise "
                "that, or set model.on_reward_error to skip."
            ) from None
        return call.reward.checked(returned, len(call.rows))


def _exhausted(returned: object) -> object:
    """Run a reward that is a generator to its end, within its time limit."""

    def listed(values: object) -> object:
        return list(values) if isinstance(values, Iterator) else values

    async def later(awaitable: Awaitable[object]) -> object:
        return listed(await awaitable)

    return later(returned) if inspect.isawaitable(returned) else listed(returned)


def _columns(completions: Sequence[Completion], reward: NamedReward) -> dict[str, list[object]]:
    """Turn completions into one list for each keyword of a reward. Pictures are opened only if it asks for them."""
    asked = [name for name in PICTURE_COLUMNS if reward.asks_for(name)]
    read = lru_cache(OPEN_PICTURES)(Picture.open)
    rows = []
    for completion in completions:
        row = _row(completion)
        if asked:
            pictures = pictures_of(completion.example.asked)
            opened = picture_columns(pictures, asked, read)
            row = row | opened if pictures else opened | row
        rows.append(row | _with_marks(completion, row) if isinstance(reward.function, ClassifierReward) else row)
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _row(completion: Completion) -> Json:
    """Return copies of what a reward may ask for, so that one which changes its arguments harms nothing."""
    example = completion.example
    text = completion.answer.plain_text
    prompt = example.asked
    message = copy.deepcopy(completion.message) or {"role": "assistant", "content": text}
    completions: str | Messages = [message] if isinstance(prompt, list) else text
    episode = completion.answer.episode
    if episode is not None:
        completions = (
            with_images(episode.messages, episode.pictures) if isinstance(prompt, list) else completion.answer.text
        )
    return {
        "final_answers": completion.answer.final_answer,
        "reasonings": completion.answer.reasoning,
        **copy.deepcopy(example.columns),
        "prompts": prompt_for_users(prompt),
        "completions": completions,
        "prompt_ids": list(completion.prompt_ids),
        "completion_ids": list(completion.answer.ids),
        **({} if completion.environment is None else {"environments": completion.environment}),
    }


def _with_marks(completion: Completion, row: Json) -> Json:
    """Return the prompt and the completion as a tokeniser takes them, for a reward model."""
    episode = completion.answer.episode
    marked = with_marks_changed(row["completions"], defused) if episode is None else episode.marked
    return copy.deepcopy({"prompts": completion.example.asked, "completions": marked})


def _loggers(results: list[RewardResult]) -> dict[str, Callable[..., None]]:
    def log_metric(name: str, value: float) -> None:
        for result in results:
            result.metrics[str(name)] = float(value)

    def log_extra(column: str, values: Sequence[object]) -> None:
        for result, value in zip(results, values, strict=False):
            result.extras[str(column)] = str(value)

    return {"log_metric": log_metric, "log_extra": log_extra}

"""Call all the rewards on a batch of answers."""

import copy
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from litpolicy.errors import UsageError, summarise
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.types import Json, Messages, Metrics
from litpolicy.tasks.user_code import waiting
from litpolicy.tasks.user_code.guard import restoring_the_process, safe_account, what_happened

from .models import ModelReward
from .signature import NamedReward


@dataclass
class RewardResult:
    """What the rewards make of one answer."""

    total: float | None = None  # the weighted sum; None if no reward applies, or if one failed
    parts: Metrics = field(default_factory=dict)  # by name, where they apply
    metrics: Metrics = field(default_factory=dict)  # from `log_metric`, for the call that it was in
    extras: dict[str, str] = field(default_factory=dict)  # from `log_extra`
    failure: str | None = None


@dataclass(frozen=True)
class Completion:
    """An answer, and what it answers."""

    example: Example
    prompt_ids: list[int]
    answer: Answer
    message: Json | None = None  # the answer as the tokenizer's own parser reads it, where it has one
    environment: object | None = None  # the instance that its episode was played in


@dataclass(frozen=True)
class _Call:
    """One running call of a reward, and the results that it is to fill in."""

    reward: NamedReward
    future: Future[object]
    deadline: float
    results: list[RewardResult]


@dataclass(frozen=True)
class RewardRunner:
    """Runs the rewards. Async ones run beside the others, and with several workers each gets slices in parallel.

    Attributes:
        seconds: The time limit of one call.
        skip_failures: Whether a call that fails leaves its answers without a reward. Otherwise it raises.
    """

    rewards: Sequence[NamedReward]
    seconds: float
    workers: int
    skip_failures: bool

    def __call__(self, completions: Sequence[Completion], trainer_state: object) -> list[RewardResult]:
        """Return one result for each completion."""
        results = [RewardResult() for _ in completions]
        with restoring_the_process():
            for reward in self.rewards:
                if reward.folder is not None:
                    os.chdir(reward.folder)
            calls = []
            for reward in sorted(self.rewards, key=self._blocks):  # what runs in the background starts first
                for part in self._slices(reward, len(completions)):
                    calls.append(self._start(reward, completions[part], results[part], trainer_state))
            for call in calls:
                self._collect(call)
        for result in results:
            if result.parts and result.failure is None:
                applying = [reward for reward in self.rewards if reward.name in result.parts]
                result.total = sum(reward.weight * result.parts[reward.name] for reward in applying)
        return results

    def _blocks(self, reward: NamedReward) -> bool:
        return isinstance(reward.function, ModelReward) or (self.workers == 1 and not reward.is_async)

    def _slices(self, reward: NamedReward, rows: int) -> list[slice]:
        count = 1 if isinstance(reward.function, ModelReward) else self.workers
        edges = sorted({rows * index // count for index in range(count + 1)})
        return [slice(start, end) for start, end in pairwise(edges)]

    def _start(
        self, reward: NamedReward, completions: Sequence[Completion], results: list[RewardResult], trainer_state: object
    ) -> _Call:
        offered = {**_columns(completions), **_loggers(results), "trainer_state": trainer_state}
        call = partial(reward.function, **reward.keywords(offered, len(completions)))
        deadline = time.monotonic() + self.seconds
        if isinstance(reward.function, ModelReward):
            with reward.function.scoring([completion.example for completion in completions]):
                future = waiting.in_this_thread(call, deadline)
        elif self._blocks(reward):
            future = waiting.in_this_thread(call, deadline)
        elif reward.is_async:
            future = waiting.on_the_loop(call)
        else:
            future = waiting.in_a_thread(call)
        return _Call(reward, future, deadline, results)

    def _collect(self, call: _Call) -> None:
        name = call.reward.name
        try:
            values = self._wait_for(call)
        except Exception as error:
            if self.skip_failures:
                for result in call.results:
                    result.failure = f"{name}: {safe_account(error)}"
                return
            if not isinstance(error, UsageError):
                error.add_note(f"This came from the reward {name}.")
                summarise(error, f"The reward {name} raised {what_happened(error)}.")
            raise
        for result, value in zip(call.results, values, strict=True):
            if value is not None:
                result.parts[name] = value

    def _wait_for(self, call: _Call) -> list[float | None]:
        if not wait([call.future], max(0, call.deadline - time.monotonic())).done:
            call.future.cancel()
            raise UsageError(
                f"The reward {call.reward.name} took longer than model.reward_timeout={self.seconds:g} seconds. Raise "
                "that, or set model.on_reward_error to skip."
            )
        return call.reward.checked(call.future.result(), len(call.results))


def _columns(completions: Sequence[Completion]) -> dict[str, list[object]]:
    """Turn completions into one list for each keyword of a reward."""
    rows = [_row(completion) for completion in completions]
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
        completions = copy.deepcopy(episode.messages) if isinstance(prompt, list) else completion.answer.text
    return {
        "final_answers": completion.answer.final_answer,
        "reasonings": completion.answer.reasoning,
        **copy.deepcopy(example.columns),
        "prompts": copy.deepcopy(prompt),
        "completions": completions,
        "prompt_ids": list(completion.prompt_ids),
        "completion_ids": list(completion.answer.ids),
        **({} if completion.environment is None else {"environments": completion.environment}),
    }


def _loggers(results: list[RewardResult]) -> dict[str, Callable[..., None]]:
    def log_metric(name: str, value: float) -> None:
        for result in results:
            result.metrics[str(name)] = float(value)

    def log_extra(column: str, values: Sequence[object]) -> None:
        for result, value in zip(results, values, strict=False):
            result.extras[str(column)] = str(value)

    return {"log_metric": log_metric, "log_extra": log_extra}

"""Call all the rewards on a batch of answers."""

import copy
import os
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from litpolicy.errors import UsageError, summarise
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example

from . import waiting
from .guard import ExitError, restoring_the_process, what_happened
from .models import ModelReward
from .signature import Named


@dataclass
class Verdict:
    """What the rewards make of one answer."""

    total: float | None = None  # the weighted sum; None if no reward applies, or if one failed
    parts: dict[str, float] = field(default_factory=dict)  # by name, where they apply
    metrics: dict[str, float] = field(default_factory=dict)  # from `log_metric`, for the call that it was in
    extras: dict[str, str] = field(default_factory=dict)  # from `log_extra`
    failure: str | None = None


@dataclass(frozen=True)
class Case:
    """An answer, and what it answers."""

    example: Example
    prompt_ids: list[int]
    answer: Answer


@dataclass(frozen=True)
class Judge:
    """Async rewards run at once, beside the others. With several workers, every function gets slices in parallel.

    Attributes:
        seconds: The time limit of one call.
        skip_failures: Whether a call that fails leaves its answers without a reward. Otherwise it raises.
    """

    rewards: Sequence[Named]
    seconds: float
    workers: int
    skip_failures: bool

    def __call__(self, cases: Sequence[Case], trainer_state: Any) -> list[Verdict]:
        """One verdict for each case."""
        with restoring_the_process():
            for folder in filter(None, (reward.folder for reward in self.rewards)):
                os.chdir(folder)
            return self._judge(cases, trainer_state)

    def _judge(self, cases: Sequence[Case], trainer_state: Any) -> list[Verdict]:
        verdicts = [Verdict() for _ in cases]
        calls = []
        # What runs in the background starts first.
        for reward in sorted(self.rewards, key=self._blocks):
            slices = 1 if isinstance(reward.function, ModelReward) else self.workers
            for start, end in pairwise(sorted({len(cases) * i // slices for i in range(slices + 1)})):
                offered = _columns(cases[start:end]) | _loggers(verdicts[start:end]) | {"trainer_state": trainer_state}
                call = partial(reward.function, **reward.keywords(offered, end - start))
                deadline = time.monotonic() + self.seconds
                if self._blocks(reward):
                    future = waiting.in_this_thread(call, deadline)
                else:
                    future = waiting.on_the_loop(call) if reward.is_async else waiting.in_a_thread(call)
                calls.append((reward, future, deadline, verdicts[start:end]))
        for reward, future, deadline, judged in calls:
            self._collect(reward, future, deadline, judged)
        for verdict in verdicts:
            if verdict.parts and verdict.failure is None:
                verdict.total = sum(r.weight * verdict.parts[r.name] for r in self.rewards if r.name in verdict.parts)
        return verdicts

    def _blocks(self, reward: Named) -> bool:
        return isinstance(reward.function, ModelReward) or (self.workers == 1 and not reward.is_async)

    def _collect(self, reward: Named, future: Future[Any], deadline: float, verdicts: list[Verdict]) -> None:
        try:
            if not wait([future], max(0, deadline - time.monotonic())).done:
                future.cancel()
                raise UsageError(
                    f"The reward {reward.name} took longer than model.reward_timeout={self.seconds:g} seconds. Raise "
                    "that, or set model.on_reward_error to skip."
                )
            values = reward.checked(future.result(), len(verdicts))
        except Exception as error:
            if not self.skip_failures:
                if not isinstance(error, UsageError):
                    error.add_note(f"This came from the reward {reward.name}.")
                    summarise(error, f"The reward {reward.name} raised {what_happened(error)}.")
                raise
            # The report keeps this, and a foreign message may hold anything, such as a URL with a key in it.
            where = traceback.extract_tb(error.__traceback__)[-1]
            kind = type(error.__cause__ if isinstance(error, ExitError) else error).__name__
            foreign = f"{kind} at {Path(where.filename).name}, line {where.lineno}."
            for verdict in verdicts:
                verdict.failure = f"{reward.name}: {error if isinstance(error, UsageError) else foreign}"
            return
        for verdict, value in zip(verdicts, values, strict=True):
            if value is not None:
                verdict.parts[reward.name] = value


def _columns(cases: Sequence[Case]) -> dict[str, list[Any]]:
    """Copies, so that a reward that changes its arguments harms nothing."""
    rows = []
    for case in cases:
        example = case.example
        text = case.answer.plain_text
        prompt = example.completion if example.prompt is None else example.prompt
        given = {
            "prompts": prompt,
            "completions": [{"role": "assistant", "content": text}] if isinstance(prompt, list) else text,
        }
        ids = {"prompt_ids": list(case.prompt_ids), "completion_ids": list(case.answer.ids)}
        rows.append(copy.deepcopy(example.columns | given) | ids)
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}


def _loggers(verdicts: list[Verdict]) -> dict[str, Any]:
    def log_metric(name: str, value: float) -> None:
        for verdict in verdicts:
            verdict.metrics[str(name)] = float(value)

    def log_extra(column: str, values: Sequence[Any]) -> None:
        for verdict, value in zip(verdicts, values, strict=False):
            verdict.extras[str(column)] = str(value)

    return {"log_metric": log_metric, "log_extra": log_extra}

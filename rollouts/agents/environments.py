"""Environments in both forms: one whose methods are tools, and one with `reset` and `step`."""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from litpolicy.errors import UsageError, brief, require
from litpolicy.rollouts.rewards.signature import MAX_REWARD, NamedReward, strings_in
from litpolicy.rollouts.user_code.importing import Importer, describe, loading
from litpolicy.runtime.time_limits import Worker
from litpolicy.runtime.types import Json

from .observations import Observation
from .tools import Tool, instance_maker, methods_of


class ContractError(UsageError):
    """An environment returns what no episode could use, which is a mistake in its code."""


class StepResult(NamedTuple):
    """What `step` returned. The observation of a last step is never shown, and is left empty."""

    observation: Observation
    reward: float
    done: bool


@dataclass
class EnvironmentInstance:
    """One instance of an environment, with the worker that all its code runs in.

    Attributes:
        step_total: The sum of the current episode's step rewards.
    """

    environment: Any
    worker: Worker
    step_total: float = 0.0

    def reset(self, row: Json, seed: int) -> Observation:
        """Start an episode, and return what to add to its prompt. `reset` gets the columns that it can take."""
        self.step_total = 0.0
        reset = NamedReward("reset", self.environment.reset)
        keywords = {name: value for name, value in copy.deepcopy(row).items() if reset.takes(name)}
        if "seed" in inspect.signature(reset.function).parameters:
            keywords.setdefault("seed", seed % 2**31)
        return _observed(self.worker.run(partial(reset.function, **keywords)))

    def step(self, text: str) -> StepResult:
        """Hand over a turn's text."""
        result = self.worker.run(partial(self.environment.step, text))
        if all(hasattr(result, name) for name in StepResult._fields):
            result = tuple(getattr(result, name) for name in StepResult._fields)
        if not isinstance(result, tuple | list) or len(result) != len(StepResult._fields):
            raise ContractError(
                "model.environment: step must return (observation, reward, done), or an object with those attributes, "
                f"but it returned {brief(repr(result), 80)}."
            )
        observation, reward, done = result
        step = StepResult(_observed(None if done else observation), _checked_reward(reward), bool(done))
        self.step_total += step.reward
        return step


class EnvironmentPool:
    """Makes the instances of one environment, and lends each to one episode at a time.

    Args:
        key: The setting that names it. `model.environment` is of the kind that has `step`.
        new_worker: Makes the worker of a new instance.

    Attributes:
        kind: The instances' class.
        tools: The methods of an instance that are tools, for their schemas.
        reset: An instance's `reset`, for its signature.
    """

    def __init__(self, key: str, entry: object, importer: Importer, new_worker: Callable[[], Worker]) -> None:
        self.has_steps = key == "model.environment"
        self._new_worker = new_worker
        self._idle: list[EnvironmentInstance] = []
        with loading(key, entry):
            self._make = _factory(key, entry, importer)
            first = self.take()
        self.kind = type(first.environment)
        for name in ("reset", "step") if self.has_steps else ("reset",):
            is_there = callable(getattr(first.environment, name, None))
            require(is_there, f"{key}: {self.kind.__name__} has no method `{name}`.")
        self.tools: list[Tool] = [] if self.has_steps else methods_of(first.environment)
        self.reset = NamedReward("reset", first.environment.reset)
        self.give_back(first)

    def columns_read(self) -> set[str]:
        """Name the arguments of `reset`. If it takes `**row`, add every string in its class's code."""
        names: set[str] = set()
        for parameter in inspect.signature(self.reset.function).parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                for _, method in inspect.getmembers(self.kind, inspect.isfunction):
                    names.update(strings_in(inspect.unwrap(method).__code__))
            else:
                names.add(parameter.name)
        return names

    def take(self) -> EnvironmentInstance:
        """Take an idle instance, or else make one."""
        try:
            return self._idle.pop()
        except IndexError:
            worker = self._new_worker()
            return EnvironmentInstance(worker.construct(self._make), worker)

    def give_back(self, instance: EnvironmentInstance) -> None:
        """Keep an instance for a later episode, or close it. One that has hung may still be at work, and is left."""
        if instance.worker.has_hung:
            return
        if not self.has_steps:
            self._idle.append(instance)
        elif callable(getattr(instance.environment, "close", None)):
            with suppress(Exception):  # its episode is over and has its reward
                instance.worker.run(instance.environment.close)


def by_name(entry: object) -> Mapping[str | None, object]:
    """Read an entry as a mapping from the values of the rows' `environment` column. None stands for every row."""
    return entry if isinstance(entry, dict) and "class_path" not in entry else {None: entry}


def _factory(key: str, entry: object, importer: Importer) -> Callable[[], object]:
    target, arguments = importer.resolve(key, entry)
    if inspect.isclass(target):
        return instance_maker(key, target, arguments, importer)
    if hasattr(target, "reset"):
        return partial(copy.deepcopy, target)
    if not callable(target):
        raise UsageError(f"{key}: {describe(entry)} is not a class, or a function that makes an environment.")
    return target


def _observed(returned: object) -> Observation:
    """Read an observation. OpenEnv's clients wrap theirs in a result, from `reset` too."""
    observation = getattr(returned, "observation", returned)
    return Observation.of("" if observation is None else observation)


def _checked_reward(reward: Any) -> float:
    if reward is None:
        return 0.0
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(reward, str) and abs(float(reward)) <= MAX_REWARD:
            return float(reward)
    raise ContractError(f"model.environment: a step's reward must be a finite number or None, not {brief(reward, 60)}.")

"""Play in a Gymnasium environment, with observations as flat rows of numbers."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsFloat

import numpy as np

from litpolicy.errors import UsageError, brief
from litpolicy.runtime.messages import progress
from litpolicy.runtime.types import Array, Json, Metrics

from .observations import Nested, batch_of_one, flatten

if TYPE_CHECKING:
    import gymnasium

    Env = gymnasium.Env[Any, Any]

Player = Callable[[Array, Array | None], Array]  # observations (rows, size) and any masks (rows, actions) -> actions
FIRST_SEED = {"train": 0, "val": 1_000_000, "test": 2_000_000}  # the same in every run, so that runs compare
STEP_LIMIT = 10_000  # for an environment that has none of its own
PARALLEL_EPISODES = 10  # so that the policy answers for several at once


class Observed(NamedTuple):
    """A flat observation, and the allowed actions where the environment states them."""

    observation: Array
    mask: Array | None


class PlayedStep(NamedTuple):
    """One step of random play."""

    before: Observed
    action: Array
    reward: SupportsFloat
    after: Observed
    terminal: bool
    timeout: bool


@dataclass(frozen=True)
class GymEnvironment:
    """An environment's id, and the options to make it with."""

    id: str
    options: Json = field(default_factory=dict)

    def make(self) -> "Env":
        """Make a new instance, with a time limit."""
        import gymnasium

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # such as that a later version exists: the log is of this one
                env = gymnasium.make(self.id, disable_env_checker=True, **self.options)
        except (gymnasium.error.Error, ImportError, TypeError, ValueError, OSError) as error:
            raise UsageError(
                f"data.env_id: {self.id} cannot be made ({brief(error, 160)}). If a package registers it, write "
                "package:Name-v0."
            ) from error
        if env.spec and env.spec.max_episode_steps:
            return env
        return gymnasium.wrappers.TimeLimit(env, STEP_LIMIT)

    def reset(self, env: "Env", seed: int | None = None) -> Observed:
        """Start an episode."""
        observation, info = env.reset(seed=seed)
        return self._observe(env, observation, info)

    def play(self, player: Player, split: str, episodes: int) -> tuple[Array, Array]:
        """Play a split's own episode seeds, and return each episode's return and length."""
        returns = np.zeros(episodes)
        lengths = np.zeros(episodes)
        with ExitStack() as stack:
            envs = [stack.enter_context(self.make()) for _ in range(min(episodes, PARALLEL_EPISODES))]
            for first in progress(range(0, episodes, len(envs)), f"Playing {split} episodes", "round"):
                count = min(len(envs), episodes - first)
                played = slice(first, first + count)
                returns[played], lengths[played] = self._play_round(player, envs[:count], FIRST_SEED[split] + first)
        return returns, lengths

    def random_play(self, seed: int) -> Iterator[PlayedStep]:
        """Yield the steps of a player who picks any allowed action, without end."""
        with self.make() as env:
            env.action_space.seed(seed)
            before = self.reset(env, seed % FIRST_SEED["val"])
            while True:
                action = env.action_space.sample(None if before.mask is None else np.asarray(before.mask, np.int8))
                observation, reward, terminal, timeout, info = env.step(action)
                after = self._observe(env, observation, info)
                yield PlayedStep(before, action, reward, after, terminal, timeout)
                before = self.reset(env) if terminal or timeout else after

    def _play_round(self, player: Player, envs: list["Env"], first_seed: int) -> tuple[Array, Array]:
        """Play one episode in each instance, side by side, and return their returns and lengths."""
        returns = np.zeros(len(envs))
        lengths = np.zeros(len(envs))
        running = {index: self.reset(env, first_seed + index) for index, env in enumerate(envs)}
        while running:
            observations, masks = zip(*running.values(), strict=True)
            actions = player(np.stack(observations), None if masks[0] is None else np.stack(masks))
            for index, action in zip(list(running), actions, strict=True):
                env = envs[index]
                observation, reward, terminal, timeout, info = env.step(_native_action(env, action))
                returns[index] += reward
                lengths[index] += 1
                running[index] = self._observe(env, observation, info)
                if terminal or timeout:
                    del running[index]
        return returns, lengths

    def _observe(self, env: "Env", observation: Nested, info: Json) -> Observed:
        mask = info.get("action_mask")
        if mask is None and hasattr(env.unwrapped, "action_masks"):
            mask = env.unwrapped.action_masks()
        return Observed(flatten(env.observation_space, batch_of_one(observation), self.id)[0], mask)


def return_metrics(returns: Array, lengths: Array) -> Metrics:
    """Average returns and lengths over episodes, with the standard error of the mean return."""
    error = returns.std(ddof=1) / math.sqrt(len(returns)) if len(returns) > 1 else 0.0
    return {"return": float(returns.mean()), "return_error": float(error), "episode_length": float(lengths.mean())}


def _native_action(env: "Env", action: Array) -> int | Array:
    """Convert a policy's action to the form that the environment takes."""
    import gymnasium

    space = env.action_space
    if isinstance(space, gymnasium.spaces.Discrete):
        return int(space.start + action)
    return action.reshape(space.shape)

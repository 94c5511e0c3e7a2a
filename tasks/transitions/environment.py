"""Play in a Gymnasium environment, with observations as flat rows of numbers."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.messages import progress
from litpolicy.tasks.market.market import Array

Act = Callable[[Array, Array | None], Array]  # observations (rows, size), and perhaps masks (rows, actions) -> actions
FIRST_SEED = {"train": 0, "val": 1_000_000, "test": 2_000_000}  # the same in every run, so that runs compare
MAX_OBSERVATION = 4096
STEP_LIMIT = 10_000  # for an environment that has none of its own
SIDE_BY_SIDE = 10  # episodes, so that the policy answers for several at once


def refuse_images(shape: Sequence[int], dtype: Any, what: str) -> None:
    """`shape` is that of one observation. A small grid is flattened, and a picture is not."""
    size = math.prod(shape)
    require(
        len(shape) < 2 or (size <= 1024 and dtype != np.uint8),
        f"{what} has images of shape {tuple(shape)} as observations. IQL takes vectors: encode the images first.",
    )
    require(size <= MAX_OBSERVATION, f"{what} has {size:,} numbers in an observation; the limit is {MAX_OBSERVATION}.")


def flatten(space: Any, values: Any, what: str) -> Array:
    """A batch of observations as (rows, size). Dicts go by sorted key, and a Discrete becomes one-hot."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys: Any = sorted(space.spaces) if isinstance(space, spaces.Dict) else range(len(space))
        return np.concatenate([flatten(space[key], values[key], what) for key in keys], 1)
    if isinstance(space, spaces.Discrete):
        refuse_images((int(space.n),), None, what)
        return np.asarray(np.reshape(values, (-1, 1)) == space.start + np.arange(space.n), np.float32)
    require(space.shape is not None, f"{what} has {type(space).__name__} observations, which are not numbers.")
    refuse_images(space.shape, space.dtype, what)
    return np.asarray(values, np.float32).reshape(len(values), -1)


def _batch_of_one(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _batch_of_one(part) for key, part in value.items()}
    return tuple(map(_batch_of_one, value)) if isinstance(value, tuple) else [value]


@dataclass(frozen=True)
class Environment:
    """An id, and what to make it with."""

    id: str
    options: dict[str, Any] = field(default_factory=dict)

    def make(self) -> Any:
        """A new instance."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # such as that a later version exists: the log is of this one
                env = gymnasium.make(self.id, disable_env_checker=True, **self.options)
        except (gymnasium.error.Error, ImportError, TypeError, ValueError, OSError) as error:
            raise UsageError(
                f"data.env_id: {self.id} cannot be made ({brief(error, 160)}). If a package registers it, write "
                "package:Name-v0."
            ) from error
        return env if env.spec and env.spec.max_episode_steps else gymnasium.wrappers.TimeLimit(env, STEP_LIMIT)

    def observe(self, env: Any, observation: Any, info: dict[str, Any]) -> tuple[Array, Array | None]:
        """A flat observation, and the allowed actions where the environment states them."""
        mask = info.get("action_mask")
        if mask is None and hasattr(env.unwrapped, "action_masks"):
            mask = env.unwrapped.action_masks()
        return flatten(env.observation_space, _batch_of_one(observation), self.id)[0], mask

    def play(self, policy: Act, split: str, episodes: int) -> dict[str, float]:
        """Score a policy on a split's own episode seeds."""
        returns = np.zeros(episodes)
        lengths = np.zeros(episodes)
        with ExitStack() as stack:
            envs = [stack.enter_context(self.make()) for _ in range(min(episodes, SIDE_BY_SIDE))]
            for first in progress(range(0, episodes, len(envs)), f"Playing {split} episodes", "round"):
                playing = dict(zip(range(first, episodes), envs, strict=False))
                seen = {n: self.observe(env, *env.reset(seed=FIRST_SEED[split] + n)) for n, env in playing.items()}
                while seen:
                    observations, masks = zip(*seen.values(), strict=True)
                    actions = policy(np.stack(observations), None if masks[0] is None else np.stack(masks))
                    for n, action in zip(list(seen), actions, strict=True):
                        after, reward, terminal, timeout, info = playing[n].step(_own_form(playing[n], action))
                        returns[n] = returns[n] + reward
                        lengths[n] = lengths[n] + 1
                        seen[n] = self.observe(playing[n], after, info)
                        if terminal or timeout:
                            del seen[n]
        return return_metrics(returns, lengths)

    def random_play(self, seed: int) -> Iterator[dict[str, Any]]:
        """Steps of a player who picks any allowed action, without end."""
        with self.make() as env:
            env.action_space.seed(seed)
            observation, mask = self.observe(env, *env.reset(seed=seed % FIRST_SEED["val"]))
            while True:
                action = env.action_space.sample(None if mask is None else np.asarray(mask, np.int8))
                after, reward, terminal, timeout, info = env.step(action)
                following = self.observe(env, after, info)
                step = {"observation": observation, "action": action, "reward": reward, "mask": mask}
                yield step | {"next_observation": following[0], "terminal": terminal, "timeout": timeout}
                observation, mask = self.observe(env, *env.reset()) if terminal or timeout else following


def return_metrics(returns: Array, lengths: Array) -> dict[str, float]:
    """Means over episodes, and the standard error of the return's."""
    error = returns.std(ddof=1) / math.sqrt(len(returns)) if len(returns) > 1 else 0.0
    return {"return": float(returns.mean()), "return_error": float(error), "episode_length": float(lengths.mean())}


def _own_form(env: Any, action: Array) -> Any:
    space = env.action_space
    return int(space.start + action) if isinstance(space, spaces.Discrete) else action.reshape(space.shape)

"""Play in a Gymnasium environment, with observations as flat rows of numbers."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsFloat

import numpy as np

from litpolicy.data.decisions import ActionParts, Spaces
from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.messages import progress
from litpolicy.runtime.types import Array, Json, Metrics

from .history import StepHistory
from .observations import Nested, batch_of_one, end_to_end, flatten

if TYPE_CHECKING:
    import gymnasium

    from .observations import Space

    Env = gymnasium.Env[Any, Any]

Player = Callable[[Array, Array | None], Array]  # states (rows, size) and any masks (rows, actions) -> actions
FIRST_SEED = {"train": 0, "val": 1_000_000, "test": 2_000_000}  # the same in every run, so that runs compare
STEP_LIMIT = 10_000  # for an environment that has none of its own
PARALLEL_EPISODES = 10  # so that the policy answers for several at once
MAX_ACTIONS = 4096  # discrete ones, or combinations of an action's parts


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

    def play(self, player: Player, spaces: Spaces, split: str, episodes: int) -> tuple[Array, Array]:
        """Play a split's own episode seeds, and return each episode's return and length."""
        returns = np.zeros(episodes)
        lengths = np.zeros(episodes)
        with ExitStack() as stack:
            envs = [stack.enter_context(self.make()) for _ in range(min(episodes, PARALLEL_EPISODES))]
            for first in progress(range(0, episodes, len(envs)), f"Playing {split} episodes", "round"):
                count = min(len(envs), episodes - first)
                played = slice(first, first + count)
                seed = FIRST_SEED[split] + first
                returns[played], lengths[played] = self._play_round(player, spaces, envs[:count], seed)
        return returns, lengths

    def random_play(self, seed: int) -> Iterator[PlayedStep]:
        """Yield the steps of a player who picks any allowed action, without end."""
        with self.make() as env:
            env.action_space.seed(seed)
            before = self.reset(env, seed % FIRST_SEED["val"])
            parts = parts_of_space(env.action_space)
            while True:
                action = _random_action(env.action_space, parts, before.mask)
                observation, reward, terminal, timeout, info = env.step(action)
                after = self._observe(env, observation, info)
                yield PlayedStep(before, action, reward, after, terminal, timeout)
                before = self.reset(env) if terminal or timeout else after

    def _play_round(self, player: Player, spaces: Spaces, envs: list["Env"], first_seed: int) -> tuple[Array, Array]:
        """Play one episode in each instance, side by side, and return their returns and lengths."""
        history = StepHistory(spaces)
        parts = ActionParts(spaces.parts) if spaces.parts else None
        returns = np.zeros(len(envs))
        lengths = np.zeros(len(envs))
        starts = [self.reset(env, first_seed + index) for index, env in enumerate(envs)]
        running = {index: (history.start(observation), mask) for index, (observation, mask) in enumerate(starts)}
        while running:
            states, masks = zip(*running.values(), strict=True)
            allowed = np.stack(masks) if spaces.masked else None
            actions = player(np.stack(states), allowed if allowed is None or parts is None else parts.allowed(allowed))
            for index, state, action in zip(list(running), states, actions, strict=True):
                env = envs[index]
                observation, reward, terminal, timeout, info = env.step(_native_action(env, parts, action))
                returns[index] += reward
                lengths[index] += 1
                after = self._observe(env, observation, info)
                running[index] = history.advance(state, action, after.observation), after.mask
                if terminal or timeout:
                    del running[index]
        return returns, lengths

    def _observe(self, env: "Env", observation: Nested, info: Json) -> Observed:
        mask = info.get("action_mask")
        if mask is None and hasattr(env.unwrapped, "action_masks"):
            mask = env.unwrapped.action_masks()
        flat = flatten(env.observation_space, batch_of_one(observation), self.id)[0]
        return Observed(flat, None if mask is None else end_to_end(mask).copy())


def return_metrics(returns: Array, lengths: Array) -> Metrics:
    """Average returns and lengths over episodes, with the standard error of the mean return."""
    error = returns.std(ddof=1) / math.sqrt(len(returns)) if len(returns) > 1 else 0.0
    return {"return": float(returns.mean()), "return_error": float(error), "episode_length": float(lengths.mean())}


def parts_of_space(space: "Space | None") -> ActionParts | None:
    """List the choices of each part of a MultiDiscrete space. Any other space has no parts."""
    import gymnasium

    if not isinstance(space, gymnasium.spaces.MultiDiscrete):
        return None
    sizes = space.nvec.ravel().tolist()
    require_few_combinations(sizes, "Train on fewer or coarser parts.")
    ranges = [range(start, start + size) for start, size in zip(space.start.ravel().tolist(), sizes, strict=True)]
    return ActionParts({f"action_{part}": list(map(str, numbers)) for part, numbers in enumerate(ranges)})


def require_few_combinations(sizes: list[int], remedy: str) -> None:
    """Refuse an action whose parts, with so many choices each, have too many combinations to learn a value for each."""
    require(
        math.prod(sizes) <= MAX_ACTIONS,
        f"The action's {len(sizes)} parts have {listing(sizes, 8)} choices, and so more combinations than the limit of "
        f"{MAX_ACTIONS}. {remedy}",
    )


def _random_action(space: "Space", parts: ActionParts | None, mask: Array | None) -> Any:
    if mask is None:
        return space.sample()
    if parts is None:
        return space.sample(np.asarray(mask, np.int8))
    allowed = parts.numbers[parts.allowed(mask)]
    require(len(allowed), "The environment gave a mask that allows no action.")
    return space.np_random.choice(allowed).reshape(space.shape).astype(space.dtype)


def _native_action(env: "Env", parts: ActionParts | None, action: Array) -> int | Array:
    """Convert a policy's action to the form that the environment takes."""
    import gymnasium

    space = env.action_space
    if isinstance(space, gymnasium.spaces.Discrete):
        return int(space.start + action)
    return (action if parts is None else parts.numbers[action].astype(space.dtype)).reshape(space.shape)

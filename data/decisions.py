"""Logged decisions as an offline algorithm gets them: their batches, spaces and statistics."""

import math
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import product
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from litpolicy.errors import listing, require
from litpolicy.runtime.types import Array, Json, Metrics

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

OBSERVATION_CLIP = 10.0  # in standard deviations; one wild input must not decide the action
DataKind = Literal["logs", "markets", "positions"]  # in the last two, rewards are nearly all noise


class Act(Protocol):
    """A greedy policy."""

    def __call__(self, observations: Array, mask: Array | None = None, /) -> Any:
        """Choose the action for one raw observation, or for each of several."""


class TrainedPolicy(Protocol):
    """What `predict` needs of a policy."""

    @property
    def act(self) -> Act:
        """The greedy policy."""

    def value_columns(self, observations: Array, mask: Array | None = None, /) -> dict[str, Array]:
        """Make the columns `value_ACTION` for some observations, if the policy has values."""


class Transitions(NamedTuple):
    """A batch of logged transitions, with raw observations and rewards."""

    observation: Tensor  # (batch, size)
    action: Tensor  # (batch,) indices, or (batch, size) numbers
    reward: Tensor  # (batch,)
    next_observation: Tensor  # (batch, size)
    terminal: Tensor  # (batch,); a timeout is not terminal
    mask: Tensor | None = None  # (batch, actions): which were allowed


class AllActions(NamedTuple):
    """A batch of rows for which the result of every discrete action is known, as a market's outcome tells it."""

    observation: Tensor  # (batch, size)
    action: Tensor  # (batch,): the logged one
    reward: Tensor  # (batch, actions)
    next_observation: Tensor | None = None  # (batch, actions, size); None where nothing that follows counts


Batch = Transitions | AllActions


class Spaces(NamedTuple):
    """The name of each number in an observation, and of each discrete action or each number in a continuous one.

    Attributes:
        parts: The choices of each part, where a discrete action has several. `actions` are then their combinations.
        history_length: The steps of an episode that `observations` spans.
        unlogged: The discrete actions that no training row takes, if there are any. Nothing is known of them.
    """

    observations: list[str]
    actions: list[str]
    low: list[float] | None = None  # the bounds of continuous actions
    high: list[float] | None = None
    masked: bool = False
    parts: dict[str, list[str]] | None = None
    history_length: int = 1
    unlogged: list[int] | None = None

    @property
    def discrete(self) -> bool:
        """Whether an action is one choice among `actions`."""
        return self.low is None

    @property
    def numbered(self) -> bool:
        """Whether the discrete actions are whole numbers, and not words."""
        return self.discrete and all(name.removeprefix("-").isdecimal() for name in self.actions)

    def unit(self, action: Tensor) -> Tensor:
        """Put actions as networks take them: (batch, 1) indices, or (batch, size) with the bounds at -1 and 1."""
        if self.discrete:
            return action.view(-1, 1)
        low = _on_device(tuple(self.low or ()), action.device)
        high = _on_device(tuple(self.high or ()), action.device)
        return (2 * action.view(-1, len(low)) - low - high) / (high - low).clamp(min=1e-12)


class ActionParts:
    """An action of several discrete parts, as a MultiDiscrete is. Training sees only the index of their combination.

    Elsewhere an action is a number for each part: the choice itself where all of the part's choices are whole numbers,
    and else its index among them.
    """

    def __init__(self, choices: dict[str, list[str]]) -> None:
        self.choices = choices
        self.sizes = [len(part) for part in choices.values()]
        self.choice_numbers = [
            np.array(part, np.int64) if are_whole_numbers(part) else np.arange(len(part)) for part in choices.values()
        ]

    @cached_property
    def combinations(self) -> Array:
        """Each action's choices (actions, parts), by name. The last part changes fastest."""
        return np.array(list(product(*self.choices.values())), object)

    @cached_property
    def choice_places(self) -> Array:
        """Each action's choices (actions, parts), as places among the choices of all parts, end to end."""
        places: Array = np.indices(self.sizes).reshape(len(self.sizes), -1).T + np.cumsum([0, *self.sizes[:-1]])
        return places

    @cached_property
    def numbers(self) -> Array:
        """Each action's numbers (actions, parts)."""
        numbers: Array = np.concatenate(self.choice_numbers)[self.choice_places]
        return numbers

    def index(self, numbers: Array) -> Array:
        """Find the actions that have some numbers (..., parts). Numbers that are no action get -1."""
        matches = [numbers[..., part, None] == known for part, known in enumerate(self.choice_numbers)]
        index = np.ravel_multi_index([match.argmax(-1) for match in matches], self.sizes)
        return np.where(np.all([match.any(-1) for match in matches], 0), index, -1)

    def allowed(self, mask: Array) -> Array:
        """Flag the actions (..., actions) that a mask allows. It flags each part's choices in turn, or each action."""
        choices, actions = sum(self.sizes), math.prod(self.sizes)
        require(
            mask.shape[-1] in (choices, actions),
            f"A mask has {mask.shape[-1]} flags, but the action's parts have {listing(self.sizes)} choices. It needs "
            f"one for each choice ({choices}), or for each combination ({actions}).",
        )
        allowed = np.asarray(mask, bool)
        if mask.shape[-1] != choices:
            return allowed
        combined = np.ones((*mask.shape[:-1], actions), bool)
        for places in self.choice_places.T:
            combined &= allowed[..., places]
        return combined


def are_whole_numbers(names: list[str]) -> bool:
    """Whether names are whole numbers, written as Python writes them."""
    return all(name.removeprefix("-").isdecimal() and str(int(name)) == name for name in names)


@lru_cache(16)
@torch.inference_mode(False)
def _on_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Copy bounds to a device, once: a CUDA graph cannot hold a copy from the host."""
    return torch.tensor(values, dtype=torch.float32, device=device)


class Statistics(NamedTuple):
    """The observations' and rewards' statistics, from the training split alone."""

    mean: Tensor
    std: Tensor
    reward_mean: float
    reward_std: float
    reward_max: float  # in absolute value
    return_range: float = 0.0  # from the worst episode to the best

    @classmethod
    def of(cls, mean: Tensor, std: Tensor, rewards: Metrics) -> "Statistics":
        """Join the observations' statistics with what `rewards` gave."""
        return cls(mean, std, rewards["mean"], rewards["std"], rewards["max"], rewards["range"])

    @property
    def rewards(self) -> Metrics:
        """Those of the rewards, by the names that checkpoints store them under."""
        return {"mean": self.reward_mean, "std": self.reward_std, "max": self.reward_max, "range": self.return_range}


@dataclass
class Evaluation:
    """How a policy did in the task itself."""

    metrics: Metrics
    findings: Json = field(default_factory=dict)  # go straight under the report's `results`
    figures: dict[str, "Figure"] = field(default_factory=dict)
    tables: dict[str, "pd.DataFrame"] = field(default_factory=dict)  # each becomes a CSV file in the run's folder

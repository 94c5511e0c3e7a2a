"""What an offline-RL algorithm needs from its data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..tasks.market.market import Array
from .base import Data

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

Act = Callable[[Array], Any]  # one raw observation -> its action


class Transitions(NamedTuple):
    """A batch of logged steps, with raw observations and rewards."""

    observation: Tensor  # (batch, size)
    action: Tensor  # (batch,)
    reward: Tensor  # (batch,)
    next_observation: Tensor  # (batch, size)
    terminal: Tensor  # (batch,); a timeout is not terminal


class Spaces(NamedTuple):
    """The name of each number in an observation, and of each action."""

    observations: list[str]
    actions: list[str]


class Statistics(NamedTuple):
    """Of the training split alone."""

    mean: Tensor
    std: Tensor
    reward_mean: float
    reward_std: float
    reward_max: float  # in absolute value


@dataclass
class Evaluation:
    """How a policy did in the task itself."""

    metrics: dict[str, float]
    findings: dict[str, Any] = field(default_factory=dict)  # go straight under the report's `results`
    figures: dict[str, "Figure"] = field(default_factory=dict)


class OfflineData(Data):
    """Logged decisions. `fetch` returns `Transitions` on the training device."""

    monitor: str  # the validation metric that says which policy is best; higher is better

    @property
    def device(self) -> torch.device:
        """Where batches are gathered."""
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    def spaces(self) -> Spaces:
        """What the networks take and give."""
        raise NotImplementedError

    def statistics(self) -> Statistics:
        """What the scalers are fitted on."""
        raise NotImplementedError

    def evaluate(self, split: str, policy: Act, rivals: dict[str, Act], share: float = 1.0) -> Evaluation:
        """Run a policy on the first `share` of a held-out split, beside the task's baselines and any rivals."""
        raise NotImplementedError

    def decide(self, policy: Act) -> "pd.DataFrame":
        """The policy's action for each row of the data."""
        raise NotImplementedError

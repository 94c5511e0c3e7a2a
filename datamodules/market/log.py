"""The behaviour policy's log of one split."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from litpolicy.datamodules.offline import Transitions
from litpolicy.tasks.market.simulator import Trace
from litpolicy.tasks.market.states import States


@dataclass(frozen=True)
class MarketLog:
    """Transitions as row numbers and accounts. The histories are looked up for each batch, never stored."""

    row: Tensor
    account: Tensor
    action: Tensor
    reward: Tensor
    next_account: Tensor

    @classmethod
    def of(cls, episodes: Iterable[tuple[range, Trace]]) -> "MarketLog":
        """Join episodes. The last step of each has no next state within it, and makes no transition."""
        no_accounts = np.empty((0, 4), np.float32)
        parts = [(np.empty(0, np.int64), no_accounts, np.empty(0, np.int64), np.empty(0, np.float32), no_accounts)]
        for rows, trace in episodes:
            steps = trace.account[:-1], trace.action[:-1], trace.reward[:-1], trace.next_account[:-1]
            parts.append((np.arange(rows.start, rows.stop - 1), *steps))
        return cls(*(torch.from_numpy(np.concatenate(field)) for field in zip(*parts, strict=True)))

    def __len__(self) -> int:
        return len(self.row)

    def to(self, device: torch.device) -> "MarketLog":
        """The same log on a device."""
        return MarketLog(*(tensor.to(device) for tensor in vars(self).values()))

    def gather(self, states: States, indices: Tensor) -> Transitions:
        """A batch. Markets go on after an episode ends, so every end is a timeout and none is terminal."""
        indices = indices.to(self.row.device)
        row = self.row[indices]
        reward = self.reward[indices]
        observation = states.gather(row, self.account[indices])
        next_observation = states.gather(row + 1, self.next_account[indices])
        return Transitions(observation, self.action[indices], reward, next_observation, torch.zeros_like(reward))

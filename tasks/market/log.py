"""The behaviour policy, and its log of one split."""

import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from litpolicy.data.decisions import AllActions, Transitions
from litpolicy.runtime.types import Array

from .series.states import States
from .simulator import ACCOUNT, PAYOFF_TERMS, AccountState, Rules, Trace, Trader, every_action


def behaviour(rules: Rules, temperature: float, seed: int) -> Trader:
    """Make the logging policy: a softmax over scores that shun large stakes as drawdown and exposure grow.

    It has no view on direction, so that whatever view a learner forms comes from the rewards.
    """
    draw = random.Random(seed).random
    sizes = [stake / max(rules.stakes) / temperature for _, stake in rules.actions]
    count = len(sizes)
    per_exposure = 4 / rules.max_exposure

    def trader(row: int, account: AccountState) -> int:
        drawdown, _, on_up, on_down = account
        caution = 0.1 + drawdown + per_exposure * (on_up + on_down)
        while True:  # rejection sampling: no score is above 0, which is that of staying out
            action = int(draw() * count)
            if draw() < math.exp(-caution * sizes[action]):
                return action

    return trader


@dataclass(frozen=True)
class MarketLog:
    """Transitions as row numbers and accounts. The histories are looked up for each batch, never stored."""

    row: Tensor
    account: Tensor
    action: Tensor
    reward: Tensor
    next_account: Tensor
    terms: Tensor  # that decide what the other actions would have earned; it has no rows unless they are wanted

    @classmethod
    def of(
        cls, episodes: Iterable[tuple[range, Trace]], payoff_terms: Callable[[range, Trace], Array] | None
    ) -> "MarketLog":
        """Join episodes. The last row of each has no next state within it, and makes no transition."""
        # Each list starts with an empty array, so that a split without episodes makes an empty log.
        row: list[Array] = [np.empty(0, np.int64)]
        account: list[Array] = [np.empty((0, len(ACCOUNT)), np.float32)]
        action: list[Array] = [np.empty(0, np.int64)]
        reward: list[Array] = [np.empty(0, np.float32)]
        next_account: list[Array] = [np.empty((0, len(ACCOUNT)), np.float32)]
        terms: list[Array] = [np.empty((0, PAYOFF_TERMS), np.float32)]
        for rows, trace in episodes:
            row.append(np.arange(rows.start, rows.stop - 1))
            account.append(trace.account[:-1])
            action.append(trace.action[:-1])
            reward.append(trace.reward[:-1])
            next_account.append(trace.next_account[:-1])
            if payoff_terms is not None:
                terms.append(payoff_terms(rows, trace)[:-1])
        columns = (row, account, action, reward, next_account, terms)
        return cls(*(torch.from_numpy(np.concatenate(parts)) for parts in columns))

    def __len__(self) -> int:
        return len(self.row)

    def to(self, device: torch.device) -> "MarketLog":
        """Return the same log on a device."""
        return MarketLog(*(tensor.to(device) for tensor in vars(self).values()))

    def gather(self, states: States, indices: Tensor) -> Transitions:
        """Gather a batch. Markets go on after an episode ends, so every end is a timeout and none is terminal."""
        row = self.row[indices]
        reward = self.reward[indices]
        observation = states.gather(row, self.account[indices])
        next_observation = states.gather(row + 1, self.next_account[indices])
        return Transitions(observation, self.action[indices], reward, next_observation, torch.zeros_like(reward))

    def gather_all_actions(self, states: States, rules: Rules, indices: Tensor, *, next_states: bool) -> AllActions:
        """Gather a batch with what every action would have led to."""
        row = self.row[indices]
        account = self.account[indices]
        reward, next_accounts = every_action(rules, account, self.terms[indices])
        next_observation = None
        if next_states:
            next_rows = (row + 1).repeat_interleave(reward.shape[1])
            next_observation = states.gather(next_rows, next_accounts.flatten(0, 1)).unflatten(0, reward.shape)
        return AllActions(states.gather(row, account), self.action[indices], reward, next_observation)

"""Score any policy on logged episodes, by fitted Q evaluation."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from litpolicy.data.decisions import Act, Spaces
from litpolicy.runtime.types import Array

from .estimates import Assessment, Interval
from .fqe import FQEInputs
from .fqe_interval import FQEResult, estimate_return


@dataclass(frozen=True)
class LoggedEpisodes:
    """The transitions of some episodes, end to end."""

    observation: Array  # (rows, size)
    action: Array  # (rows,) indices, or (rows, size) numbers
    reward: Array
    next_observation: Array  # finite even after a terminal, where its value does not count
    terminal: Array  # a timeout is not terminal
    first: Array  # whether the row begins an episode
    mask: Array | None = None  # (rows, actions): what was allowed
    next_mask: Array | None = None
    group: Array | None = None  # a number that the episodes of one customer share


@dataclass(frozen=True, eq=False)
class StatedPolicy:
    """A policy of which only this is known: its action in each row of some episodes, and in each next state."""

    action: Array
    next_action: Array


class FittedQEvaluation:
    """Estimates a policy's discounted return from the episodes' first states, with Q networks fitted for it."""

    def __init__(self, log: LoggedEpisodes, spaces: Spaces, gamma: float, seed: int) -> None:
        self.log = log
        self.spaces = spaces
        self.gamma = gamma
        self.seed = seed
        self._results: dict[Act | StatedPolicy, FQEResult] = {}

    def logged(self) -> Interval:
        """Estimate the return of the policy that made the log."""
        return self._behaviour.interval()

    def assess(self, policy: Act | StatedPolicy) -> Assessment:
        """Estimate a policy's return, and its gain over the policy that made the log."""
        return self._result(policy).beside(self._behaviour)

    def difference(self, policy: Act, baseline: Act | StatedPolicy) -> Interval:
        """Estimate how much more a policy earns than a baseline."""
        return self._result(policy).gain_over(self._result(baseline))

    def _result(self, policy: Act | StatedPolicy) -> FQEResult:
        if policy not in self._results:
            log = self.log
            if isinstance(policy, StatedPolicy):
                next_action, first_action = policy.next_action, policy.action[log.first]
            else:
                next_action = policy(log.next_observation, log.next_mask)
                first_action = policy(log.observation[log.first], None if log.mask is None else log.mask[log.first])
            count = len(self.spaces.actions) if self.spaces.discrete else 0
            actions = self._unit(log.action), self._unit(next_action), self._unit(first_action)
            self._results[policy] = self._estimate(*actions, count)
        return self._results[policy]

    @cached_property
    def _behaviour(self) -> FQEResult:
        """When all actions count as one, the fitted values are those of whatever the log did."""
        action = torch.zeros(len(self.log.reward), 1, dtype=torch.int64)
        return self._estimate(action, action, action[: self.log.first.sum()], 1)

    def _unit(self, action: Array) -> Tensor:
        return self.spaces.unit(torch.as_tensor(action, dtype=torch.int64 if self.spaces.discrete else torch.float32))

    def _estimate(self, action: Tensor, next_action: Tensor, first_action: Tensor, actions: int) -> FQEResult:
        log = self.log
        inputs = FQEInputs(
            observation=torch.as_tensor(log.observation, dtype=torch.float32),
            action=action,
            reward=torch.as_tensor(log.reward, dtype=torch.float32),
            terminal=torch.as_tensor(log.terminal, dtype=torch.bool),
            next_observation=torch.as_tensor(log.next_observation, dtype=torch.float32),
            next_action=next_action,
            first_observation=torch.as_tensor(log.observation[log.first], dtype=torch.float32),
            first_action=first_action,
            episode=torch.as_tensor(log.first.cumsum() - 1),
        )
        group = None if log.group is None else log.group[log.first]
        return estimate_return(inputs, actions, self.gamma, self.seed, group)

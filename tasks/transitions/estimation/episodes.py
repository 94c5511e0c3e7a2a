"""Score any policy on logged episodes, by fitted Q evaluation."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from litpolicy.data.decisions import Act, Spaces
from litpolicy.runtime.types import Array

from .estimates import Assessment, Interval
from .fqe import FQEInputs
from .fqe_interval import FQEResult, estimate_return


@dataclass(frozen=True, eq=False)
class StatedPolicy:
    """A policy of which only this is known: its action in each row of some episodes, and in each next state."""

    action: Array
    next_action: Array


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

    def at(self, rows: Array) -> "LoggedEpisodes":
        """Select some rows."""
        return replace(self, **{name: column[rows] for name, column in vars(self).items() if column is not None})

    def episode_groups(self) -> Array | None:
        """Return each episode's group."""
        return None if self.group is None else self.group[self.first]

    def under(self, policy: Act | StatedPolicy, spaces: Spaces) -> FQEInputs:
        """Add what a policy would do in the first states, and after each transition."""
        if isinstance(policy, StatedPolicy):
            next_action, first_action = policy.next_action, policy.action[self.first]
        else:
            next_action = policy(self.next_observation, self.next_mask)
            first_action = policy(self.observation[self.first], None if self.mask is None else self.mask[self.first])
        dtype = torch.int64 if spaces.discrete else torch.float32
        actions = self.action, next_action, first_action
        return self._inputs(*(spaces.unit(torch.as_tensor(action, dtype=dtype)) for action in actions))

    def under_behaviour(self) -> FQEInputs:
        """Count all actions as one, so that the fitted values are those of whatever the log did."""
        action = torch.zeros(len(self.reward), 1, dtype=torch.int64)
        return self._inputs(action, action, action[: self.first.sum()])

    def _inputs(self, action: Tensor, next_action: Tensor, first_action: Tensor) -> FQEInputs:
        return FQEInputs(
            observation=torch.as_tensor(self.observation, dtype=torch.float32),
            action=action,
            reward=torch.as_tensor(self.reward, dtype=torch.float32),
            terminal=torch.as_tensor(self.terminal, dtype=torch.bool),
            next_observation=torch.as_tensor(self.next_observation, dtype=torch.float32),
            next_action=next_action,
            first_observation=torch.as_tensor(self.observation[self.first], dtype=torch.float32),
            first_action=first_action,
            episode=torch.as_tensor(self.first.cumsum() - 1),
        )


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
            count = len(self.spaces.actions) if self.spaces.discrete else 0
            self._results[policy] = self._estimate(self.log.under(policy, self.spaces), count)
        return self._results[policy]

    @cached_property
    def _behaviour(self) -> FQEResult:
        return self._estimate(self.log.under_behaviour(), 1)

    def _estimate(self, inputs: FQEInputs, actions: int) -> FQEResult:
        return estimate_return(inputs, actions, self.gamma, self.seed, self.log.episode_groups())

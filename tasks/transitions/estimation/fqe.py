"""Fitted Q evaluation (Le, Voloshin and Yue 2019, arXiv:1903.08738): a policy's value, from a log alone."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from litpolicy.runtime.messages import progress

UPDATES = 3000
BATCH = 256
WIDTH = 64
LR = 3e-3
TAU = 0.2
VALUE_UNIT = 10  # the largest value that the rewards allow is this many of the network's units


@dataclass(frozen=True)
class FQEInputs:
    """Transitions, and what the evaluated policy would do. Actions are (rows, 1) indices or (rows, size) in [-1, 1]."""

    observation: Tensor
    action: Tensor  # as logged
    reward: Tensor
    terminal: Tensor
    next_observation: Tensor
    next_action: Tensor  # the policy's
    first_observation: Tensor  # (episodes, size)
    first_action: Tensor  # the policy's
    episode: Tensor  # of each transition, as an index into the first observations


class FittedQ:
    """A Q network for a policy, fitted to some rows of a log. `actions` counts the discrete ones, or is 0.

    Attributes:
        bounds: The lowest and the highest value that the rewards allow.
    """

    def __init__(self, log: FQEInputs, actions: int, gamma: float, seed: int, rows: Tensor | None = None) -> None:
        """Fit all the rows, or else some of them in a third of the updates."""
        self.log = log
        self.actions = actions
        self.gamma = gamma
        self.bounds = _value_bounds(log, gamma)
        self._unit = max(-self.bounds[0], self.bounds[1]) / VALUE_UNIT or 1.0
        self._mean = log.observation.mean(0)
        self._std = log.observation.std(0, correction=0).clamp(min=1e-6)
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            size = len(self._mean)
            self._q = _network(size, actions) if actions else _network(size + log.action.shape[1], 1)
            if rows is None:
                self._fit(torch.randint(len(log.reward), (UPDATES, BATCH)))
            else:
                self._fit(rows[torch.randint(len(rows), (UPDATES // 3, BATCH))])
        self._q.requires_grad_(False)

    def first_values(self) -> Tensor:
        """Estimate the discounted return of each episode's first state."""
        return self._value(self._q, self.log.first_observation, self.log.first_action)

    def td_errors(self) -> Tensor:
        """Return by how much each transition's target exceeds its value."""
        log = self.log
        return self._target(self._q, slice(None)) - self._value(self._q, log.observation, log.action)

    def features(self, observation: Tensor, action: Tensor) -> Tensor:
        """Return the last hidden layer (rows, width), of which values are a linear function."""
        hidden: Tensor = self._q[:-1](self._input(observation, action))
        return hidden

    def _input(self, observation: Tensor, action: Tensor) -> Tensor:
        state = ((observation - self._mean) / self._std).clamp(-10, 10)
        return state if self.actions else torch.cat([state, action], 1)

    def _output(self, network: nn.Module, observation: Tensor, action: Tensor) -> Tensor:
        result: Tensor = network(self._input(observation, action))
        return (result.gather(1, action) if self.actions else result)[:, 0]

    def _value(self, network: nn.Module, observation: Tensor, action: Tensor) -> Tensor:
        return (self._output(network, observation, action) * self._unit).clamp(*self.bounds)

    def _target(self, network: nn.Module, rows: Tensor | slice) -> Tensor:
        log = self.log
        next_value = self._value(network, log.next_observation[rows], log.next_action[rows])
        return log.reward[rows] + self.gamma * ~log.terminal[rows] * next_value

    def _fit(self, batches: Tensor) -> None:
        log = self.log
        target = copy.deepcopy(self._q).requires_grad_(False)
        optimizer = torch.optim.Adam(self._q.parameters(), fused=True)
        weight_pairs = list(zip(target.parameters(), self._q.parameters(), strict=True))
        for update, rows in enumerate(progress(batches, "Fitting Q", "update")):
            td_target = self._target(target, rows) / self._unit
            td_error = self._output(self._q, log.observation[rows], log.action[rows]) - td_target
            optimizer.param_groups[0]["lr"] = LR * (1 - update / len(batches))
            td_error.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                for target_weight, weight in weight_pairs:
                    target_weight.lerp_(weight, TAU)


def _value_bounds(log: FQEInputs, gamma: float) -> tuple[float, float]:
    """Bound the values that the rewards allow. Holding targets to these stops errors from feeding on themselves."""
    rewards = log.reward
    if log.terminal.any():
        rewards = torch.cat([rewards, rewards.new_zeros(1)])  # what every step after a terminal is worth
    return rewards.min().item() / (1 - gamma), rewards.max().item() / (1 - gamma)


def _network(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, outputs)
    )

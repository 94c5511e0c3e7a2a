"""Fitted Q evaluation (Le, Voloshin and Yue 2019, arXiv:1903.08738): a policy's value, from a log alone."""

import copy
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from litpolicy.runtime.messages import progress
from litpolicy.runtime.networks import Layer, MLPs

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
        self._discount = gamma * ~log.terminal
        self._mean = log.observation.mean(0)
        self._std = log.observation.std(0, correction=0).clamp(min=1e-6)
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            size = len(self._mean)
            inputs, outputs = (size, actions) if actions else (size + log.action.shape[1], 1)
            self._q = MLPs(1, [inputs, WIDTH, WIDTH, outputs], initializer=_linear_layers)
            if rows is None:
                self._fit(torch.randint(len(log.reward), (UPDATES, BATCH)))
            else:
                self._fit(rows[torch.randint(len(rows), (UPDATES // 3, BATCH))])
        self._q.requires_grad_(False)

    def first_values(self) -> Tensor:
        """Estimate the discounted return of each episode's first state."""
        log = self.log
        return self._value(self._q, self._input(log.first_observation, log.first_action), log.first_action)

    def td_errors(self) -> Tensor:
        """Return by how much each transition's target exceeds its value."""
        log = self.log
        next_x = self._input(log.next_observation, log.next_action)
        target = self._target(self._q, next_x, torch.arange(len(next_x)))
        return target - self._value(self._q, self._input(log.observation, log.action), log.action)

    def features(self, observation: Tensor, action: Tensor) -> Tensor:
        """Return the last hidden layer (rows, width), of which values are a linear function."""
        return self._q.features(self._input(observation, action))

    def _input(self, observation: Tensor, action: Tensor) -> Tensor:
        state = ((observation - self._mean) / self._std).clamp(-10, 10)
        return state if self.actions else torch.cat([state, action], 1)

    def _output(self, network: MLPs, x: Tensor, action: Tensor) -> Tensor:
        result = network.forward_one(x)
        return (result.gather(1, action) if self.actions else result).squeeze(1)

    def _value(self, network: MLPs, x: Tensor, action: Tensor) -> Tensor:
        return (self._output(network, x, action) * self._unit).clamp(*self.bounds)

    def _fit(self, batches: Tensor) -> None:
        log = self.log
        x = self._input(log.observation, log.action)
        next_x = self._input(log.next_observation, log.next_action)
        target = copy.deepcopy(self._q).requires_grad_(False)
        optimizer = torch.optim.Adam(self._q.parameters(), fused=True)
        for update, rows in enumerate(progress(batches, "Fitting Q", "update")):
            td_target = self._target(target, next_x, rows) / self._unit
            td_error = self._output(self._q, x.index_select(0, rows), log.action.index_select(0, rows)) - td_target
            optimizer.param_groups[0]["lr"] = LR * (1 - update / len(batches))
            td_error.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            target.move_towards(self._q, TAU)

    def _target(self, network: MLPs, next_x: Tensor, rows: Tensor) -> Tensor:
        """Return the TD targets of some rows. `next_x` is the network's input after every transition of the log."""
        next_value = self._value(network, next_x.index_select(0, rows), self.log.next_action.index_select(0, rows))
        return self.log.reward.index_select(0, rows) + self._discount.index_select(0, rows) * next_value


def _value_bounds(log: FQEInputs, gamma: float) -> tuple[float, float]:
    """Bound the values that the rewards allow. Holding targets to these stops errors from feeding on themselves."""
    rewards = log.reward
    if log.terminal.any():
        rewards = torch.cat([rewards, rewards.new_zeros(1)])  # what every step after a terminal is worth
    return rewards.min().item() / (1 - gamma), rewards.max().item() / (1 - gamma)


def _linear_layers(count: int, sizes: list[int]) -> list[Layer]:
    """Take the first weights from `nn.Linear`. A stored run's estimate rests on the order of its draws."""
    layers = [
        [nn.Linear(inputs, outputs).requires_grad_(False) for _ in range(count)] for inputs, outputs in pairwise(sizes)
    ]
    return [
        (torch.stack([one.weight for one in layer]).mT, torch.stack([one.bias[None] for one in layer]))
        for layer in layers
    ]

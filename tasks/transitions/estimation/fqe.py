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
    """Transitions, and what the evaluated policy would do. Actions are (rows, 1) indices or (rows, size) in [-1, 1].

    For several policies at once, their actions have a first axis more.
    """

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
    """A Q network, fitted to some rows of a log. Several policies share its hidden layers, and each has its outputs.

    Args:
        actions: The number of discrete actions, or 0.
        rows: Those to fit, in a third of the updates. Unset: all.

    Attributes:
        bounds: The lowest and the highest value that the rewards allow.
    """

    def __init__(self, log: FQEInputs, actions: int, gamma: float, seed: int, rows: Tensor | None = None) -> None:
        self.actions = actions
        self.gamma = gamma
        self.bounds = _value_bounds(log, gamma)
        self._policies = log.next_action.shape[:-2]  # empty for one policy
        self._unit = max(-self.bounds[0], self.bounds[1]) / VALUE_UNIT or 1.0
        self._mean = log.observation.mean(0)
        self._std = log.observation.std(0, correction=0).clamp(min=1e-6)
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            inputs = len(self._mean) + (0 if actions else log.action.shape[1])
            outputs = self._policies.numel() * max(1, actions)
            self._q = MLPs(1, [inputs, WIDTH, WIDTH, outputs], initializer=_linear_layers)
            if rows is None:
                self._fit(log, torch.randint(len(log.reward), (UPDATES, BATCH)))
            else:
                self._fit(log, rows[torch.randint(len(rows), (UPDATES // 3, BATCH))])
        self._q.requires_grad_(False)

    def first_values(self, log: FQEInputs) -> Tensor:
        """Estimate the discounted return of each episode's first state."""
        return self._value(self._q, self._state(log.first_observation), log.first_action)

    def td_errors(self, log: FQEInputs) -> Tensor:
        """Return by how much each transition's target exceeds its value."""
        next_value = self._value(self._q, self._state(log.next_observation), log.next_action)
        target = log.reward + self.gamma * ~log.terminal * next_value
        return target - self._value(self._q, self._state(log.observation), log.action)

    def features(self, observation: Tensor, action: Tensor) -> Tensor:
        """Return the last hidden layer (rows, width), of which values are a linear function."""
        state = self._state(observation)
        return self._q.features(state if self.actions else torch.cat([state, action], 1))

    def _state(self, observation: Tensor) -> Tensor:
        return ((observation - self._mean) / self._std).clamp(-10, 10)

    def _output(self, network: MLPs, state: Tensor, action: Tensor) -> Tensor:
        """Return each policy's output (..., rows), for its own actions or for some that all share."""
        if self.actions:
            outputs = network.forward_one(state).view(len(state), *self._policies, -1).movedim(0, -2)
            return outputs.gather(-1, action.expand(*self._policies, -1, -1)).squeeze(-1)
        x = torch.cat([state.expand(*action.shape[:-1], -1), action], -1)
        outputs = network.forward_one(x.flatten(0, -2))
        if action.ndim == 2:
            return outputs.T.view(*self._policies, -1)
        return outputs.view(len(action), len(state), -1).diagonal(dim1=0, dim2=2).T

    def _value(self, network: MLPs, state: Tensor, action: Tensor) -> Tensor:
        return (self._output(network, state, action) * self._unit).clamp(*self.bounds)

    def _fit(self, log: FQEInputs, batches: Tensor) -> None:
        state = self._state(log.observation)
        next_state = self._state(log.next_observation)
        discount = self.gamma * ~log.terminal
        target = copy.deepcopy(self._q).requires_grad_(False)
        optimizer = torch.optim.Adam(self._q.parameters(), fused=True)
        for update, rows in enumerate(progress(batches, "Fitting Q", "update")):
            next_value = self._value(target, next_state.index_select(0, rows), log.next_action.index_select(-2, rows))
            td_target = log.reward.index_select(0, rows) + discount.index_select(0, rows) * next_value
            output = self._output(self._q, state.index_select(0, rows), log.action.index_select(0, rows))
            optimizer.param_groups[0]["lr"] = LR * (1 - update / len(batches))
            (output - td_target / self._unit).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            target.move_towards(self._q, TAU)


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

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


def estimate_return(log: FQEInputs, actions: int, gamma: float, seed: int) -> float:
    """Estimate the discounted return from the episodes' first states. `actions` counts the discrete ones, or is 0."""
    low, high = _value_bounds(log, gamma)
    unit = max(-low, high) / VALUE_UNIT or 1.0
    mean = log.observation.mean(0)
    std = log.observation.std(0, correction=0).clamp(min=1e-6)

    def value(network: nn.Module, observation: Tensor, action: Tensor) -> Tensor:
        state = ((observation - mean) / std).clamp(-10, 10)
        result: Tensor = network(state).gather(1, action) if actions else network(torch.cat([state, action], 1))
        return result[:, 0]

    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        q = _network(len(mean), actions) if actions else _network(len(mean) + log.action.shape[1], 1)
        target = copy.deepcopy(q).requires_grad_(False)
        optimizer = torch.optim.Adam(q.parameters(), fused=True)
        weight_pairs = list(zip(target.parameters(), q.parameters(), strict=True))
        batches = torch.randint(len(log.reward), (UPDATES, BATCH))
        for update, rows in enumerate(progress(batches, "Fitting Q", "update")):
            next_value = (value(target, log.next_observation[rows], log.next_action[rows]) * unit).clamp(low, high)
            td_target = (log.reward[rows] + gamma * ~log.terminal[rows] * next_value) / unit
            td_error = value(q, log.observation[rows], log.action[rows]) - td_target
            optimizer.param_groups[0]["lr"] = LR * (1 - update / UPDATES)
            td_error.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                for target_weight, weight in weight_pairs:
                    target_weight.lerp_(weight, TAU)
    return (value(target, log.first_observation, log.first_action) * unit).clamp(low, high).mean().item()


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

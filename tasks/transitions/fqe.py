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
class Choices:
    """Steps, and what the policy under test would do. An action is (rows, 1) integers or (rows, size) in [-1, 1]."""

    observation: Tensor
    action: Tensor  # as logged
    reward: Tensor
    terminal: Tensor
    next_observation: Tensor
    next_action: Tensor  # the policy's
    first_observation: Tensor  # (episodes, size)
    first_action: Tensor  # the policy's


def estimate_return(log: Choices, actions: int, gamma: float, seed: int) -> float:
    """The discounted return from the episodes' first states. `actions` counts the discrete ones, or is 0."""
    # No value can lie beyond these. Holding the targets to them stops errors from feeding on themselves.
    rewards = torch.cat([log.reward, log.reward.new_zeros(int(log.terminal.any()))])
    low = rewards.min().item() / (1 - gamma)
    high = rewards.max().item() / (1 - gamma)
    unit = max(-low, high) / VALUE_UNIT or 1.0
    mean = log.observation.mean(0)
    std = log.observation.std(0, correction=0).clamp(min=1e-6)

    def value(network: nn.Module, observation: Tensor, action: Tensor) -> Tensor:
        state = ((observation - mean) / std).clamp(-10, 10)
        result: Tensor = network(state).gather(1, action) if actions else network(torch.cat([state, action], 1))
        return result[:, 0]

    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        inputs = len(mean) + (0 if actions else log.action.shape[1])
        layers = nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, actions or 1)
        q = nn.Sequential(*layers)
        target = copy.deepcopy(q).requires_grad_(False)
        optimizer = torch.optim.Adam(q.parameters(), fused=True)
        weights = list[Tensor](q.parameters())
        target_weights = list[Tensor](target.parameters())
        for update, rows in enumerate(
            progress(torch.randint(len(log.reward), (UPDATES, BATCH)), "Fitting Q", "update")
        ):
            later = (value(target, log.next_observation[rows], log.next_action[rows]) * unit).clamp(low, high)
            wanted = (log.reward[rows] + gamma * ~log.terminal[rows] * later) / unit
            optimizer.param_groups[0]["lr"] = LR * (1 - update / UPDATES)
            torch.autograd.backward((value(q, log.observation[rows], log.action[rows]) - wanted).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                torch._foreach_lerp_(target_weights, weights, TAU)
    return (value(target, log.first_observation, log.first_action) * unit).clamp(low, high).mean().item()

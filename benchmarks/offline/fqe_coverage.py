"""How often the interval of fitted Q evaluation covers the true discounted return.

python benchmarks/run.py fqe_coverage [LOGS]

Each log has 200 episodes of random actions on a noisy line. The policy that is scored always steps towards the middle.
"""

import sys

import numpy as np
import torch

from litpolicy.tasks.transitions.estimation.fqe import FQEInputs
from litpolicy.tasks.transitions.estimation.fqe_interval import estimate_return

GAMMA = 0.9
STEPS = 15


def policy(state):
    return (state[:, :1] < 0).long()


def play(episodes, steps, choose):
    """Return states, actions, rewards and next states, each as (episodes, steps, ...)."""
    state = torch.randn(episodes, 2)
    rows = []
    for _ in range(steps):
        action = choose(state)
        after = 0.9 * state + 0.3 * torch.randn(episodes, 2)
        after[:, :1] += 0.6 * action - 0.3
        rows.append((state, action, torch.randn(episodes) / 2 - after[:, 0].abs(), after))
        state = after
    return [torch.stack(part, 1) for part in zip(*rows, strict=True)]


def main(logs=40):
    torch.manual_seed(0)
    truth = float((play(100_000, 100, policy)[2] * GAMMA ** torch.arange(100)).sum(1).mean())
    intervals = []
    for seed in range(int(logs)):
        episodes = play(200, STEPS, lambda state: torch.randint(2, (len(state), 1)))
        state, action, reward, after = (part.flatten(0, 1) for part in episodes)
        first = state[::STEPS]
        never = torch.zeros(len(state), dtype=torch.bool)
        episode = torch.arange(len(state)) // STEPS
        log = FQEInputs(state, action, reward, never, after, policy(after), first, policy(first), episode)
        intervals.append(estimate_return(log, 2, GAMMA, seed).interval())
    value, low, high = np.array(intervals).T
    print(f"The true return is {truth:.3f}. {((low <= truth) & (truth <= high)).sum()} of {logs} intervals cover it.")
    print(f"Their median width is {np.median(high - low):.3f}; the estimates' RMS error is", end=" ")
    print(f"{np.sqrt(np.mean((value - truth) ** 2)):.3f}.")


if __name__ == "__main__":
    main(*sys.argv[1:])

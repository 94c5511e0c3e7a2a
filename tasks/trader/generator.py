"""Trajectories of a rule-based trader on generated prices."""

from collections.abc import Iterator
from typing import Any

import numpy as np

STEPS = 10
LOOKBACK = 20
THRESHOLD = 0.2
REASONS = ("The signals are weak or mixed.", "The signals point up.", "The signals point down.")


def trajectories(episodes: int, seed: int) -> Iterator[dict[str, Any]]:
    """One row for each step. The rule follows a blend of momentum and sentiment.

    In some episodes the trader is careless and often acts at random. The grade is the share of an episode's steps that
    followed the rule, squared, so the grade filter has something to remove.
    """
    rng = np.random.default_rng(seed)
    for episode in range(episodes):
        returns = rng.normal(rng.normal(0, 0.15), 1, LOOKBACK + STEPS).round(1)  # in percent
        carelessness = rng.choice([0.0, 0.8], p=[0.8, 0.2])
        limit = float(rng.choice([0.5, 1.0]))
        rows = []
        followed = 0
        position = 0.0
        for step in range(STEPS):
            recent = returns[step : step + LOOKBACK]
            ta = float(np.tanh(1.5 * recent[-5:].mean()))
            fa = float(rng.uniform(-1, 1))
            blend = 0.8 * ta + 0.2 * fa
            by_rule = 1 if blend > THRESHOLD else 2 if blend < -THRESHOLD else 0
            direction = int(rng.integers(3)) if rng.random() < carelessness else by_rule
            size, stop = (limit / 2, 0.02 if recent.std() > 1 else 0.01) if direction else (0.0, 0.0)
            rows.append(
                {
                    "episode": episode,
                    "step": step,
                    "state": [*recent.tolist(), float(recent.mean()), float(recent.std()), position, step / STEPS],
                    "signals": {
                        "ta_score": ta,
                        "fa_sentiment": fa,
                        "position_limit": limit,
                        "reasoning": {"trader": REASONS[direction]},
                    },
                    "action": {"direction": direction, "size": size, "sl": stop, "tp": 2 * stop},
                }
            )
            followed = followed + (direction == by_rule)
            position = -size if direction == 2 else size
        yield from ({**row, "final_grade": (followed / STEPS) ** 2} for row in rows)

"""Trajectories of a rule-based trader on generated prices."""

from collections.abc import Iterator

import numpy as np

from litpolicy.runtime.types import Json

STEPS = 10
LOOKBACK = 20
THRESHOLD = 0.2
HOLD, BUY, SELL = range(3)
REASONS = ("The signals are weak or mixed.", "The signals point up.", "The signals point down.")


def trajectories(episodes: int, seed: int) -> Iterator[Json]:
    """Yield one row for each step. The rule follows a blend of momentum and sentiment.

    In some episodes the trader is careless and often acts at random. The grade is the share of an episode's steps that
    followed the rule, squared, so the grade filter has something to remove.
    """
    rng = np.random.default_rng(seed)
    for episode in range(episodes):
        yield from _episode(episode, rng)


def _episode(episode: int, rng: np.random.Generator) -> list[Json]:
    drift = rng.normal(0, 0.15)
    returns = rng.normal(drift, 1, LOOKBACK + STEPS).round(1)  # in percent
    carelessness = rng.choice([0.0, 0.8], p=[0.8, 0.2])
    limit = float(rng.choice([0.5, 1.0]))
    rows = []
    followed = 0
    position = 0.0
    for step in range(STEPS):
        recent = returns[step : step + LOOKBACK]
        volatility = float(recent.std())
        ta = float(np.tanh(1.5 * recent[-5:].mean()))
        fa = float(rng.uniform(-1, 1))
        by_rule = _rule(ta, fa)
        direction = int(rng.integers(3)) if rng.random() < carelessness else by_rule
        action = _action(direction, limit, volatility)
        rows.append(
            {
                "episode": episode,
                "step": step,
                "state": [*recent.tolist(), float(recent.mean()), volatility, position, step / STEPS],
                "signals": {
                    "ta_score": ta,
                    "fa_sentiment": fa,
                    "position_limit": limit,
                    "reasoning": {"trader": REASONS[direction]},
                },
                "action": action,
            }
        )
        followed += direction == by_rule
        position = -action["size"] if direction == SELL else action["size"]
    return [{**row, "final_grade": (followed / STEPS) ** 2} for row in rows]


def _rule(ta: float, fa: float) -> int:
    blend = 0.8 * ta + 0.2 * fa
    if blend > THRESHOLD:
        return BUY
    return SELL if blend < -THRESHOLD else HOLD


def _action(direction: int, limit: float, volatility: float) -> dict[str, float]:
    if direction == HOLD:
        return {"direction": direction, "size": 0.0, "sl": 0.0, "tp": 0.0}
    stop = 0.02 if volatility > 1 else 0.01
    return {"direction": direction, "size": limit / 2, "sl": stop, "tp": 2 * stop}

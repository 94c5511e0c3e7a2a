"""A generated market with a planted edge."""

import numpy as np
import pandas as pd

from litpolicy.runtime.types import Array

KNOWN_AT_DECISION = ("order_flow",)
VOLATILITY = 0.001


def generate(rows: int, edge: float, seed: int) -> tuple[pd.DataFrame, Array]:
    """Generate a table of five-minute markets, and each row's true probability of Up.

    The asks are fair but for two things that they ignore: order flow, known at the decision, pushes the price on,
    and the previous market's move tends to reverse. Together they shift the probability by up to `edge`.
    """
    rng = np.random.default_rng(seed)
    mid = rng.uniform(0.46, 0.54, rows).round(2)
    flow = rng.normal(size=rows)
    size = np.abs(rng.normal(size=rows))
    draw = rng.random(rows)
    probability = np.empty(rows)
    move = np.empty(rows)
    previous = 0.0
    for row in range(rows):
        probability[row] = mid[row] + edge * np.tanh(flow[row] - 0.5 * previous)
        move[row] = size[row] if draw[row] < probability[row] else -size[row]
        previous = move[row]
    table = pd.DataFrame(
        {
            "time": pd.date_range("2025-01-01", periods=rows, freq="5min", tz="UTC"),
            "outcome": np.where(draw < probability, "up", "down"),
            "up_ask": (mid + 0.01).round(2),
            "down_ask": (1 - mid + 0.01).round(2),
            "order_flow": flow,
            "close_price": 50_000 * np.exp(VOLATILITY * np.cumsum(move)),
        }
    )
    return table, probability

"""Small tables of bars with a slow signal, for positions."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from litpolicy.datamodules import PositionData

SMALL_POSITIONS = (  # the shipped settings, with a signal that a few seconds can find
    *("--config=positions.yaml", "--data.generated_rows=3000", "--data.planted_edge=0.25", "--data.batch_size=256"),
    *("--trainer.max_steps=120", "--trainer.accelerator=cpu"),
)


def slow_bars(count=300, seed=0, edge=0.25, persistence=0.97, volatility=0.01):
    """Hourly bars whose next move is expected to be `edge` volatilities times the `signal`."""
    rng = np.random.default_rng(seed)
    signal, idle = lfilter([np.sqrt(1 - persistence**2)], [1, -persistence], rng.normal(size=(2, count)))
    move = volatility * (edge * np.append(0, signal[:-1]) + rng.normal(size=count))
    time = pd.date_range("2024-01-01", periods=count, freq="h", tz="UTC")
    return pd.DataFrame({"time": time, "close": 100 * np.exp(np.cumsum(move)), "signal": signal, "idle": idle})


def ragged_panel(count=300, seed=0, **market):
    """Four assets in shuffled rows. One starts late, one ends early, and one has gaps and lacks single bars."""
    rng = np.random.default_rng(seed)
    place = np.arange(count)
    gaps = rng.integers(count // 5, count - 20, 3)
    kept = {
        "WHOLE": place >= 0,
        "LATE": place >= rng.integers(count // 10, count // 2),
        "EARLY": place < rng.integers(count * 0.85, count * 0.95),
        "HOLES": (abs(place[:, None] - gaps).min(1) > 3) & ((place % 37 != 30) | (place == count - 1)),
    }
    assets = [
        slow_bars(count, [seed, number], volatility=0.005 * (number + 1), **market).assign(symbol=symbol)[rows]
        for number, (symbol, rows) in enumerate(kept.items())
    ]
    return pd.concat(assets).sample(frac=1, random_state=seed).reset_index(drop=True)


def load(frame, **settings):
    frame.to_parquet("bars.parquet")
    return PositionData("bars.parquet", **{"cost_bps": 20, **settings})

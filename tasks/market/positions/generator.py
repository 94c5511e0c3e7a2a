"""Generated bars with a slow signal."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

VOLATILITY = 0.001  # of one bar
PERSISTENCE = 0.97


def generate(rows: int, edge: float, seed: int) -> pd.DataFrame:
    """Generate five-minute bars, each of which is expected to move by `edge` volatilities times the `signal` before it.

    The signal has unit variance, and keeps `PERSISTENCE` of itself from bar to bar. Two more columns are as slow, and
    tell nothing.
    """
    rng = np.random.default_rng(seed)
    signal, first_idle, second_idle = lfilter(
        [np.sqrt(1 - PERSISTENCE**2)], [1, -PERSISTENCE], rng.normal(size=(3, rows))
    )
    move = VOLATILITY * (edge * np.append(0, signal[:-1]) + rng.normal(size=rows))
    return pd.DataFrame(
        {
            "time": pd.date_range("2025-01-01", periods=rows, freq="5min", tz="UTC"),
            "close": 100 * np.exp(np.cumsum(move)),
            "signal": signal,
            "idle_1": first_idle,
            "idle_2": second_idle,
        }
    )

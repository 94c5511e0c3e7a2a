"""Small market tables."""

import numpy as np
import pandas as pd
from pandas.tseries.holiday import USFederalHolidayCalendar

from litpolicy.datamodules import MarketData

START = 1_735_689_600  # 2025-01-01
HOLIDAYS = USFederalHolidayCalendar().holidays("2020", "2026")
NEW_YORK = "America/New_York"


def table(markets=400, rows_each=1, seed=0):
    rng, count = np.random.default_rng(seed), markets * rows_each
    market = np.arange(count) // rows_each
    frame = pd.DataFrame(
        {
            "time": START + 300 * market + 300 // rows_each * (np.arange(count) % rows_each),
            "outcome": rng.choice(["up", "down"], markets)[market],
            "up_ask": rng.uniform(0.4, 0.6, count).round(2),
            "down_ask": rng.uniform(0.4, 0.6, count).round(2),
            "signal": rng.normal(size=count).round(4),
            "price": (2000 * np.exp(np.cumsum(rng.normal(0, 0.01, count)))).round(2),
        }
    )
    return frame.assign(market_id=[f"m{m}" for m in market]) if rows_each > 1 else frame


def bars(count=400, seed=0):
    rng = np.random.default_rng(seed)
    prices = 100 * np.exp(np.cumsum(rng.normal(0, 0.01, count + 1)))
    frame = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=count, freq="5min", tz="UTC")})
    frame = frame.assign(open=prices[:-1], close=prices[1:], volume=rng.uniform(0, 9, count))
    ends = frame[["open", "close"]]
    return frame.assign(high=ends.max(axis=1) * 1.001, low=ends.min(axis=1) * 0.999)


def bars_at(times, seed=0):
    """Bars with prices in cents and whole volumes, as an exporter writes them."""
    rng = np.random.default_rng(seed)
    prices = (2000 * np.exp(np.cumsum(rng.normal(0, 0.01, len(times) + 1)))).round(2)
    frame = pd.DataFrame({"time": times, "open": prices[:-1]})
    frame["high"] = (np.maximum(prices[:-1], prices[1:]) + 1.25).round(2)
    frame["low"] = (np.minimum(prices[:-1], prices[1:]) - 1.25).round(2)
    return frame.assign(close=prices[1:], volume=10 * rng.integers(50, 90_000, len(times)))


def sessions(hours, step, zone=NEW_YORK, start="2023-01-02", end="2023-12-31", holidays=HOLIDAYS):
    """The times of the bars of a market that is open on weekdays, in these ranges of its local time."""
    days = pd.bdate_range(start, end).difference(holidays)
    clock = [pd.timedelta_range(f"{a}:00", f"{b}:00", freq=step, closed="left").to_numpy() for a, b in hours]
    local = days.to_numpy()[:, None] + np.concatenate(clock)
    return pd.DatetimeIndex(local.ravel()).tz_localize(zone)


def stock(step="1h", **period):
    return sessions([("09:30", "16:30" if step == "1h" else "16:00")], step, **period)


def load(frame, **settings):
    """`frame` is a table, or the path of one."""
    if isinstance(frame, pd.DataFrame):
        frame.to_csv("market.csv", index=False)
        frame = "market.csv"
    data = MarketData(str(frame), **{"history_length": 3, "val_fraction": 0.15, **settings})
    data.setup("fit")
    return data


def prepare(frame, **settings):
    """Only read, check and split a table. That is much quicker than `load`, which parses text and simulates a log."""
    frame.to_parquet("market.parquet")
    return MarketData("market.parquet", **{"history_length": 3, "val_fraction": 0.15, **settings}).splits.prepared


def overlapping(length, count=2000, seed=0):
    """A market opens at every bar of a random walk, and runs for `length` bars."""
    prices = bars(count, seed)
    move = prices["close"].shift(1 - length) - prices["open"]
    frame = pd.DataFrame({"time": prices["date"].dt.tz_localize(None), "market_id": [f"m{i}" for i in range(count)]})
    return frame.assign(outcome=np.where(move >= 0, "up", "down"), up_ask=0.51, down_ask=0.51)[:-length]


def with_signal(frame, accuracy, ahead=1, seed=0):
    """Add a column to bars that tells the direction of the bar `ahead` rows later, this often rightly."""
    direction = np.where(frame["close"] >= frame["open"], 1, -1)
    is_right = np.random.default_rng([seed, 1]).random(len(frame)) < accuracy
    return frame.assign(signal=np.roll(direction, -ahead) * np.where(is_right, 1, -1))

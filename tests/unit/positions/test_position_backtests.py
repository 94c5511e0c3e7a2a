"""Backtests of positions against plain loops, and the baselines."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from litpolicy.tasks.market.positions.baselines import baseline_rules, moving_average
from litpolicy.tasks.market.positions.trading import Ledger
from litpolicy.tasks.market.series.backtest import equity_figure
from support.tables.positions import load, ragged_panel, slow_bars


def banded(data, width=0.4):
    """A policy that changes sides when the signal passes a width, and else keeps what it holds."""
    place = data.spaces().observations.index("signal:value[0]")
    count = len(data.spaces().actions)

    def act(states, mask=None):
        signal, held = states[:, place], states[:, -count:].argmax(1)
        return np.where(signal > width, count - 1, np.where(signal < -width, 0, np.where(abs(signal) < 0.1, 2, held)))

    return act


def plain_backtest(frame, start, positions, width=0.4):
    """Each time's return before costs and its turnover, by a loop over each asset's bars."""
    listed = frame.groupby("symbol")["time"].agg(["min", "max"])
    entries = []
    for _, bars in frame.sort_values("time").groupby("symbol"):
        bars = bars.assign(follows_gap=bars["time"].diff() > pd.Timedelta("3h"))
        bars = list(bars[bars["time"] >= start].itertuples())
        held = 0
        for bar, following in pairwise(bars):
            position = positions[2] if abs(bar.signal) < 0.1 else held
            position = position if abs(bar.signal) <= width else positions[-1 if bar.signal > 0 else 0]
            position = 0 if bar.follows_gap else position
            weight = 1 / ((listed["min"] <= bar.time) & (bar.time < listed["max"])).sum()
            traded = abs(position - held) + abs(position) * (following is bars[-1])
            entries.append((following.time, weight * position * (following.close / bar.close - 1), weight * traded))
            held = position
    by_time = pd.DataFrame(entries, columns=["time", "gross", "turnover"]).groupby("time").sum()
    return by_time["gross"], by_time["turnover"]


@pytest.mark.parametrize("seed", range(3))
def test_a_panels_backtest_equals_a_plain_loop(seed):
    frame, positions = ragged_panel(seed=seed), (-1, 0, 0.5, 1)
    data = load(frame, positions=positions, test_fraction=0.45, val_fraction=0.1, level_columns=[])
    result = data.evaluate("test", banded(data), {})
    start = pd.Timestamp(data.describe()["splits"]["test"]["from"])
    gross, turnover = plain_backtest(frame, start, positions)
    equity = (1 + gross - 0.002 * turnover).cumprod()
    scores = result.metrics
    assert scores["total_return"] == pytest.approx(equity.iloc[-1] - 1)
    assert scores["gross_return"] == pytest.approx((1 + gross).prod() - 1)
    assert scores["turnover"] == pytest.approx(turnover.sum())
    assert scores["max_drawdown"] == pytest.approx((1 - equity / equity.cummax().clip(lower=1)).max())
    assert scores["break_even_bps"] > 0
    assert (1 + gross - scores["break_even_bps"] / 1e4 * turnover).prod() == pytest.approx(1)
    trades = result.tables["trades"]
    assert trades["fee"].sum() == pytest.approx(0.002 * turnover.sum())
    assert trades["profit"].sum() == pytest.approx((gross - 0.002 * turnover).sum())
    assert list(frame.loc[trades["row"], "close"]) == list(trades["entry_price"])
    gain = result.findings["gains"]["stay_out"]
    assert (gain["gain_low"], gain["gain_high"]) == (scores["log_return_low"], scores["log_return_high"])


def test_copies_of_an_asset_do_not_narrow_the_interval():
    def scores(copies):
        data = load(pd.concat(slow_bars(500).assign(symbol=f"S{number}") for number in range(copies)), level_columns=[])
        metrics = data.evaluate("test", banded(data), {}).metrics
        assert data.warnings == []  # nor does one copy's future explain another's signal
        return metrics["log_return_low"], metrics["log_return_high"]

    assert scores(5) == pytest.approx(scores(1))


def test_a_few_lucky_times_in_many_assets_are_too_few_trades():
    frame = slow_bars(1000, edge=0)
    lucky = frame["close"].diff().shift(-1)[810:].loc[lambda move: move > 0].index[::12]
    frame["signal"] = np.where(frame.index.isin(lucky), 1.0, 0.0)
    copies = pd.concat(frame.assign(symbol=f"S{number}") for number in range(8))
    data = load(copies, cost_bps=0, positions=(-1, -0.5, 0, 1), trusted_columns=["signal"])
    findings = data.evaluate("test", banded(data), {}).findings
    assert (findings["verdict"], findings["doubt"]) == ("no edge", "few trades")


def test_holding_a_drifting_asset_is_no_edge():
    frame = slow_bars(1000, edge=0).assign(close=lambda f: f["close"] * np.exp(0.005 * np.arange(1000)))
    result = load(frame).evaluate("test", lambda states, mask=None: np.full(len(states), 2), {})
    assert (result.findings["verdict"], result.findings["doubt"]) == ("no edge", "one side")
    assert result.findings["baselines"]["holding"]["total_return"] == result.metrics["total_return"] > 1


def test_a_leak_that_begins_in_the_test_period_is_a_suspect():
    frame = slow_bars(2000, edge=0)
    ahead = frame["close"].pct_change().shift(-1).fillna(0) / 0.01
    data = load(frame.assign(signal=frame["signal"].where(frame.index < 1600, ahead)))
    findings = data.evaluate("test", banded(data), {}).findings
    assert (findings["verdict"], list(findings["suspects"])) == ("check for leaks", ["signal"])


def test_the_moving_average_rule_equals_that_of_pandas():
    frame = slow_bars()
    prepared = load(frame, positions=(0, 1)).splits.prepared
    ledger = Ledger(prepared.reading, prepared.traded_rows("test"), 0)
    is_above = frame["close"] > frame["close"].rolling(20).mean()
    assert list(moving_average(prepared, 20)(ledger)) == list(is_above[ledger.rows].astype(float))


def test_the_ridge_finds_the_band_and_no_baseline_is_tuned_on_the_test():
    frame = slow_bars(6000, edge=0.15)
    data = load(frame, cost_bps=30)
    result = data.evaluate("test", banded(data, 0.1), {})
    ridge = result.findings["baselines"]["ridge_band"]
    assert ridge["log_return"] > max(0.5, result.metrics["log_return"])
    assert ridge["turnover"] < result.metrics["turnover"]

    def positions(table):
        prepared = load(table, cost_bps=30).splits.prepared
        ledger = Ledger(prepared.reading, prepared.traded_rows("val"), 0)
        return {name: list(rule(ledger)) for name, rule in baseline_rules(prepared).items()}

    other_test = frame.assign(close=frame["close"].where(frame.index < 4800, 1e4 / frame["close"]))
    assert positions(other_test) == positions(frame)


def test_the_equity_figure_has_a_plain_axis_of_percentages():
    prepared = load(slow_bars()).splits.prepared
    ledger = Ledger(prepared.reading, prepared.traded_rows("test"), 0)
    result = ledger.backtest(np.ones(len(ledger.rows)))
    (axes,) = equity_figure({"policy": result}, "").axes
    assert axes.get_yscale() == "linear"
    assert axes.lines[0].get_ydata()[-1] == pytest.approx(result.metrics["total_return"])
    assert axes.yaxis.get_major_formatter().format_ticks([-0.025, -1e-17, 12.5]) == ["-2.5%", "0%", "1,250%"]

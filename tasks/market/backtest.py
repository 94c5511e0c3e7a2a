"""Score a simulation, and judge whether its return is more than luck."""

import math
import random
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from litpolicy.runtime.types import Array, Metrics

from .market import Market
from .simulator import Rules, Trader, behaviour, simulate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MIN_TRADES = 30  # a bootstrap of fewer trades cannot show the losses that did not happen to occur
RESAMPLES = 2000


@dataclass(frozen=True)
class Backtest:
    """One trader's result over one period."""

    time: Array  # (periods,): one period for each moment at which a market resolves
    log_returns: Array  # (periods,)
    metrics: Metrics

    def period(self) -> dict[str, str | float]:
        """Return the first and last moments, in UTC."""
        ends = self.time[[0, -1]].astype("datetime64[ns]")
        first, last = np.datetime_as_string(ends, "s", "UTC").tolist()
        return {"from": first, "to": last}


def backtest(market: Market, rules: Rules, rows: range, ready: Array, trader: Trader) -> Backtest:
    """Run one account through the rows, with fees."""
    span = slice(rows.start, rows.stop)
    trace = simulate(market, rules, rows, ready, trader)
    closes_period = np.append(np.diff(market.resolved[span]) > 0, True)
    traded = trace.outlay > 0
    is_up = trace.action <= len(rules.stakes)
    ask = np.where(is_up, market.up_ask[span], market.down_ask[span])
    won = market.outcome[span] == np.where(is_up, 1, -1)
    fees = np.sum(trace.outlay * rules.fee(ask) / (ask + rules.fee(ask)))
    time = market.time[span][closes_period]
    log_returns = trace.log_growth[closes_period]
    return _scored(time, log_returns, market.periods_per_year, traded.sum(), won[traded].sum(), fees)


def pooled(parts: list[Backtest], periods_per_year: float) -> Backtest:
    """Join backtests end to end, as if each took over the equity of the one before."""
    time = np.concatenate([part.time for part in parts])
    log_returns = np.concatenate([part.log_returns for part in parts])
    trades = sum(part.metrics["trades"] for part in parts)
    fees = sum(part.metrics["fees"] for part in parts)
    wins = sum(round(part.metrics["trades"] * part.metrics["hit_rate"]) for part in parts)
    return _scored(time, log_returns, periods_per_year, trades, wins, fees)


def _scored(
    time: Array, log_returns: Array, periods_per_year: float, trades: float, wins: float, fees: float
) -> Backtest:
    returns = np.expm1(log_returns)
    curve = np.cumsum(log_returns)
    annualise = math.sqrt(periods_per_year)
    deviation = returns.std(ddof=1) if len(returns) > 1 else 0.0
    downside_deviation = math.sqrt(np.mean(np.minimum(returns, 0) ** 2))
    peak = np.maximum.accumulate(np.maximum(curve, 0))
    metrics = {
        "total_return": math.expm1(curve[-1]) if curve[-1] < 700 else math.inf,
        "log_return": curve[-1],
        "sharpe": _ratio(returns.mean(), deviation) * annualise,
        "sortino": _ratio(returns.mean(), downside_deviation) * annualise,
        "max_drawdown": abs(math.expm1((curve - peak).min())),
        "trades": trades,
        "hit_rate": _ratio(wins, trades),
        "fees": fees,
    }
    return Backtest(time, log_returns, {name: float(value) for name, value in metrics.items()})


def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom > 0 else 0.0


def untrained_traders(rules: Rules, temperature: float, seed: int) -> dict[str, Trader]:
    """Make the baselines that need no training."""
    draw = random.Random(seed).randrange
    count = len(rules.actions)
    smallest_up = 1 + rules.stakes.index(min(rules.stakes))
    return {
        "stay_out": lambda row, account: 0,
        "always_up": lambda row, account: smallest_up,
        "random": lambda row, account: draw(count),
        "behaviour": behaviour(rules, temperature, seed + 1),
    }


def bootstrap_interval(log_returns: Array, seed: int) -> tuple[float, float]:
    """Estimate a 95% interval of the total log return, by the circular block bootstrap with blocks of √n periods."""
    count = len(log_returns)
    length = max(1, round(math.sqrt(count)))
    blocks = math.ceil(count / length)
    wrapped = np.concatenate([log_returns, log_returns[:length]])
    running = np.concatenate([[0.0], np.cumsum(wrapped)])
    block_sums = running[length : length + count] - running[:count]
    draws = np.random.default_rng(seed).integers(count, size=(RESAMPLES, blocks))
    totals = block_sums[draws].sum(axis=1) * count / (blocks * length)
    low, high = np.quantile(totals, [0.025, 0.975])
    return float(low), float(high)


def verdict(result: Backtest, interval: tuple[float, float]) -> str:
    """Say `edge` only when the whole interval lies above zero, on enough trades to trust it."""
    return "edge" if interval[0] > 0 and result.metrics["trades"] >= MIN_TRADES else "no edge"


def equity_figure(results: dict[str, Backtest], title: str) -> "Figure":
    """Plot equity curves on a logarithmic scale, with the first one stressed."""
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.8, 4), dpi=80, layout="constrained")  # legible at the size of a TensorBoard card
    axes = figure.subplots()
    for rank, (name, result) in enumerate(results.items()):
        every = max(1, len(result.time) // 2000)
        equity = np.exp(np.cumsum(result.log_returns).clip(-200, 200))
        time = result.time.astype("datetime64[ns]")
        label = name.replace("_", " ")
        axes.plot(time[::every], equity[::every], label=label, linewidth=1.3 if rank else 2.8, zorder=2 if rank else 3)
    axes.set(yscale="log", ylabel="Equity after fees (start = 1)", title=title)
    ticks = AutoDateLocator(minticks=3, maxticks=7)  # with 6, no step fits some spans
    axes.xaxis.set_major_locator(ticks)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(ticks))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, columnspacing=1, handlelength=1.2)
    return figure

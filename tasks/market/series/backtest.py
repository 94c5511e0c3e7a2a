"""A trader's returns and trades over a stretch of time, and the metrics of those."""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from litpolicy.runtime.types import Array, Json, Metrics

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Backtest:
    """One trader's result over one stretch of time. A period ends at each moment at which an event resolves."""

    time: Array  # (periods,)
    log_returns: Array  # (periods,)
    decided_returns: Array  # (periods,): the same without what was won or lost on flat bars
    timing: Array  # (periods,): what its choice of moments earned, beyond the same stakes spread evenly over all rows
    trades: pd.DataFrame  # one row for each, with whether it `won` and its `fee` among the columns
    periods_per_year: float

    @property
    def bets(self) -> int:
        """The number of outcomes that it had a stake in."""
        return len(self.trades)

    def period(self) -> dict[str, str | float]:
        """Return the first and last moments, in UTC."""
        ends = self.time[[0, -1]].astype("datetime64[ns]")
        first, last = np.datetime_as_string(ends, "s", "UTC").tolist()
        return {"from": first, "to": last}

    @cached_property
    def metrics(self) -> Metrics:
        """Its return, its risk and its trades, in numbers."""
        returns = np.expm1(self.log_returns)
        curve = np.cumsum(self.log_returns)
        annualise = math.sqrt(self.periods_per_year)
        deviation = returns.std(ddof=1) if len(returns) > 1 else 0.0
        downside_deviation = math.sqrt(np.mean(np.minimum(returns, 0) ** 2))
        peak = np.maximum.accumulate(np.maximum(curve, 0))
        metrics = {
            "total_return": math.expm1(curve[-1]) if curve[-1] < 700 else math.inf,
            "log_return": curve[-1],
            "sharpe": _ratio(returns.mean(), deviation) * annualise,
            "sortino": _ratio(returns.mean(), downside_deviation) * annualise,
            "max_drawdown": abs(math.expm1((curve - peak).min())),
            "trades": len(self.trades),
            "hit_rate": _ratio(self.trades["won"].sum(), len(self.trades)),
            "fees": self.trades["fee"].sum(),
        }
        return {name: float(value) for name, value in metrics.items()}


def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom > 0 else 0.0


def pooled(parts: list[Backtest], periods_per_year: float) -> Backtest:
    """Join backtests end to end, as if each took over the equity of the one before."""
    by_period = [field.name for field in fields(parts[0]) if isinstance(getattr(parts[0], field.name), np.ndarray)]
    joined: Json = {name: np.concatenate([getattr(part, name) for part in parts]) for name in by_period}
    trades = pd.concat([part.trades for part in parts], ignore_index=True)
    return replace(parts[0], **joined, trades=trades, periods_per_year=periods_per_year)


def timing_terms(stake: Array, gain: Array, counts: Array) -> Array:
    """Return each row's term of the covariance between a stake and its gain, over the rows that `counts` flags."""
    if not counts.any():
        return np.zeros(len(stake))
    centred_stake = stake - stake[counts].mean(dtype=np.float64)
    return np.where(counts, centred_stake * (gain - gain[counts].mean()), 0.0)


def _percent_label(share: float) -> str:
    percent = round(100 * share, 8) + 0.0  # a tick at 0 may be off by a rounding error, to either side
    return f"{percent:,.7g}%" if abs(percent) < 1e7 else f"{percent:.2g}%"


def equity_figure(results: dict[str, Backtest], title: str) -> "Figure":
    """Plot each trader's return so far, as a percentage on a plain axis, with the first one stressed."""
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.8, 4), dpi=80, layout="constrained")  # legible at the size of a TensorBoard card
    axes = figure.subplots()
    for rank, (name, result) in enumerate(results.items()):
        every = max(1, len(result.time) // 2000)
        so_far = np.expm1(np.cumsum(result.log_returns).clip(max=200))
        time = result.time.astype("datetime64[ns]")
        label = name.replace("_", " ")
        axes.plot(time[::every], so_far[::every], label=label, linewidth=1.3 if rank else 2.8, zorder=2 if rank else 3)
    axes.set(ylabel="Return after costs", title=title)
    axes.yaxis.set_major_formatter(lambda share, _: _percent_label(share))
    ticks = AutoDateLocator(minticks=3, maxticks=7)  # with 6, no step fits some spans
    axes.xaxis.set_major_locator(ticks)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(ticks))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, columnspacing=1, handlelength=1.2)
    return figure

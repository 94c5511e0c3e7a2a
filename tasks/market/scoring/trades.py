"""Backtest a trader on up/down markets, and list its trades."""

import numpy as np
import pandas as pd

from litpolicy.runtime.types import Array
from litpolicy.tasks.market.market import Market
from litpolicy.tasks.market.series.backtest import Backtest, timing_terms
from litpolicy.tasks.market.simulator import Rules, Trace, Trader, simulate


def backtest(market: Market, rules: Rules, rows: range, ready: Array, trader: Trader) -> Backtest:
    """Run one account through the rows, with fees."""
    span = slice(rows.start, rows.stop)
    trace = simulate(market, rules, rows, ready, trader)
    closes_period = np.append(np.diff(market.resolved[span]) > 0, True)
    period = np.cumsum(closes_period) - closes_period
    up_gain, down_gain = rules.gains(market, rows)
    is_flat = np.zeros(len(rows), bool) if market.is_flat is None else market.is_flat[span]
    counts = ready[span] & ~is_flat
    on_up, on_down = trace.outlay * trace.is_up, trace.outlay * ~trace.is_up
    timing = timing_terms(on_up, up_gain, counts) + timing_terms(on_down, down_gain, counts)
    log_returns = trace.log_growth[closes_period]
    return Backtest(
        time=market.time[span][closes_period],
        log_returns=log_returns,
        decided_returns=log_returns - np.bincount(period, np.log1p(trace.profit * is_flat)),
        timing=np.bincount(period, timing),
        trades=_trades(market, rules, rows, trace),
        periods_per_year=market.periods_per_year,
    )


def _trades(market: Market, rules: Rules, rows: range, trace: Trace) -> pd.DataFrame:
    """List the stakes that were placed. Amounts are shares of the equity at that time."""
    placed = np.flatnonzero(trace.outlay > 0)
    row = rows.start + placed
    is_up = trace.is_up[placed]
    ask = np.where(is_up, market.up_ask[row], market.down_ask[row])
    stake = trace.outlay[placed]
    columns = {
        "row": row,
        "time": pd.to_datetime(market.time[row], unit="ns", utc=True),
        "side": pd.Categorical.from_codes(is_up.astype(np.int8), pd.Index(["down", "up"])),
        "stake": stake,
        "ask": ask,
        "fee": stake * rules.fee(ask) / rules.cost(ask),
        "won": market.outcome[row] == np.where(is_up, 1, -1),
        "profit": trace.profit[placed],
    }
    return pd.DataFrame(columns)


def break_even_ask(trades: pd.DataFrame, rules: Rules) -> float:
    """Find the ask at which these trades, all placed at it, would have returned nothing after fees."""
    from scipy.optimize import brentq

    stake = trades["stake"].to_numpy(np.float64)
    won = trades["won"].to_numpy(np.float64)

    def log_return(ask: float) -> float:
        return float(np.log1p(stake * rules.gain(np.array(ask), won)).sum())

    low, high = 1e-6, 1.0
    if log_return(low) <= 0:
        return 0.0
    return high if log_return(high) >= 0 else float(brentq(log_return, low, high))

"""Evaluate a policy on a prepared market: by its evidence in validation, and by a verdict in the test."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from litpolicy.data.decisions import Act, Evaluation
from litpolicy.runtime.messages import progress
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Array, Json, Metrics
from litpolicy.tasks.market.prepared import PreparedMarket
from litpolicy.tasks.market.series.backtest import Backtest, equity_figure, pooled
from litpolicy.tasks.market.series.gains import gains
from litpolicy.tasks.market.series.verdict import t_statistic, verdict
from litpolicy.tasks.market.simulator import ACCOUNT, Trader, as_trader

from .baselines import baseline_traders
from .trades import backtest, break_even_ask


@dataclass(frozen=True)
class FoldResult:
    """The test of one walk-forward fold."""

    backtests: dict[str, Backtest]  # by trader, with `policy` first
    suspects: dict[str, str]  # the columns that may leak, each with the reason


def validation(prepared: PreparedMarket, policy: Act, share: float) -> Evaluation:
    """Backtest a policy on the first `share` of the validation rows."""
    traders = {"policy": as_trader(prepared.states, policy)}
    result = _backtests(prepared, _first_rows(prepared, "val", share), traders)["policy"]
    evidence = {} if prepared.settings.evidence_level is None else {"evidence": t_statistic(result)}
    return Evaluation(_scores(result, prepared) | evidence)


def backtest_fold(prepared: PreparedMarket, policy: Act, baselines: dict[str, Act], share: float) -> FoldResult:
    """Backtest a policy on the first `share` of the test rows, beside the given baselines and the market's own."""
    traders = {name: as_trader(prepared.states, act) for name, act in {"policy": policy, **baselines}.items()}
    backtests = _backtests(prepared, _first_rows(prepared, "test", share), traders | baseline_traders(prepared))
    trades = backtests["policy"].trades
    trades["row"] = prepared.reading.rows[trades["row"].to_numpy()]  # as the user's table counts them
    has_gained = backtests["policy"].metrics["log_return"] > 0
    return FoldResult(backtests, _suspects(prepared, policy) if has_gained else {})


def pooled_test(prepared: PreparedMarket, folds: list[FoldResult]) -> Evaluation:
    """Join the test periods of all folds, and decide whether the policy has an edge."""
    scores = partial(_scores, prepared=prepared)
    return judged_test(folds, prepared.market.periods_per_year, prepared.settings.seed, scores)


def judged_test(
    folds: list[FoldResult], periods_per_year: float, run_seed: int, scores: Callable[[Backtest], Metrics]
) -> Evaluation:
    """Pool and judge the folds of any trading task. `scores` gives the metrics that are reported for a backtest."""
    results = {name: pooled([fold.backtests[name] for fold in folds], periods_per_year) for name in folds[-1].backtests}
    policy = results["policy"]
    suspects = {name: reason for fold in folds for name, reason in fold.suspects.items()}
    seed = derive_seed(run_seed, "bootstrap")
    found = verdict(policy, seed, may_leak=bool(suspects))
    could_be_run = {name: result for name, result in results.items() if name != "planted_rule"}  # that knows the truth
    findings: Json = {
        "verdict": found.word,
        "doubt": found.doubt,
        "suspects": suspects if found.doubt == "leak" else {},
        "baselines": {name: scores(result) for name, result in results.items() if name != "policy"},
        "gains": gains(could_be_run, seed),
    }
    if len(folds) > 1:
        findings["folds"] = [fold.backtests["policy"].period() | fold.backtests["policy"].metrics for fold in folds]
    low, high = found.interval
    metrics = {**scores(policy), "log_return_low": low, "log_return_high": high}
    figures = {"equity": equity_figure(results, f"Test period: {found.word}")}
    return Evaluation(metrics, findings, figures, {"trades": policy.trades})


def scored_rows(prepared: PreparedMarket, split: str, policy: Act, share: float) -> pd.DataFrame:
    """Make a table of the first `share` of a split: each row with the trade that the policy makes there, if any."""
    rows = _first_rows(prepared, split, share)
    trader = as_trader(prepared.states, policy)
    result = backtest(prepared.market, prepared.settings.rules, rows, prepared.ready, trader)
    trades = result.trades.set_index("row").reindex(rows)
    return pd.DataFrame(
        {
            "row": prepared.reading.rows[rows],
            "time": pd.to_datetime(prepared.market.time[rows], unit="ns", utc=True),
            "side": trades["side"].astype(object).fillna("stay_out").to_numpy(),
            "stake": trades["stake"].fillna(0).to_numpy(),
            "profit": trades["profit"].fillna(0).to_numpy(),
        }
    )


def _first_rows(prepared: PreparedMarket, split: str, share: float) -> range:
    rows = prepared.splits[split]
    return rows[: max(2, round(len(rows) * share))]


def _backtests(prepared: PreparedMarket, rows: range, traders: dict[str, Trader]) -> dict[str, Backtest]:
    return {
        name: backtest(prepared.market, prepared.settings.rules, rows, prepared.ready, trader)
        for name, trader in progress(traders.items(), "Backtesting", "trader")
    }


def _scores(result: Backtest, prepared: PreparedMarket) -> Metrics:
    """Return a backtest's metrics. Where the ask is assumed, add the one at which it would have broken even."""
    if prepared.schema.assumed_ask is None:
        return result.metrics
    return {**result.metrics, "break_even_ask": break_even_ask(result.trades, prepared.settings.rules)}


def _suspects(prepared: PreparedMarket, policy: Act) -> dict[str, str]:
    """Name the columns that a policy's gain on the test rows may owe to a leak."""
    settings = prepared.settings

    def sides(features: Array) -> Array:
        with_fresh_account = np.pad(features, ((0, 0), (0, len(ACCOUNT))))
        taken: Array = np.take(settings.rules.sides, policy(with_fresh_account))
        return taken

    guard = prepared.reading.guard(settings.trusted_columns)
    return guard.suspects(prepared.schema.layout, prepared.states.features, sides, prepared.ready_rows("test"))

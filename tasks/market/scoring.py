"""Backtest policies on a prepared market, beside the baselines."""

from dataclasses import replace

import numpy as np
import pandas as pd

from litpolicy.data.decisions import Act, Evaluation
from litpolicy.runtime.messages import progress
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Json, Metrics

from . import evidence, generator
from .backtest import Backtest, backtest, break_even_ask, equity_figure, pooled, untrained_traders
from .guards import suspects
from .logistic import logistic_trader
from .preparing import PreparedMarket
from .settings import MarketSettings
from .simulator import Trader
from .states import States


def as_trader(states: States, policy: Act) -> Trader:
    """Let a policy trade in the simulator."""
    return lambda row, account: int(policy(states.at(row, account)))


def run_backtests(
    prepared: PreparedMarket, settings: MarketSettings, split: str, policies: dict[str, Act], share: float
) -> dict[str, Backtest]:
    """Trade the first `share` of a split with each policy. On the test split, add the market's own baselines."""
    rows = _first_rows(prepared, split, share)
    traders = {name: as_trader(prepared.states, act) for name, act in policies.items()}
    if split == "test":
        traders |= _baselines(prepared, settings)
    backtests = {
        name: backtest(prepared.market, settings.rules, rows, prepared.ready, trader)
        for name, trader in progress(traders.items(), "Backtesting", "trader")
    }
    trades = backtests["policy"].trades
    trades["row"] = prepared.reading.rows[trades["row"].to_numpy()]  # as the user's table counts them
    return backtests


def decisions(
    prepared: PreparedMarket, settings: MarketSettings, split: str, policy: Act, share: float
) -> pd.DataFrame:
    """Make one line for each row that a backtest runs through."""
    rows = _first_rows(prepared, split, share)
    result = backtest(prepared.market, settings.rules, rows, prepared.ready, as_trader(prepared.states, policy))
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


def scores(result: Backtest, prepared: PreparedMarket, settings: MarketSettings) -> Metrics:
    """Return a backtest's metrics. Where the ask is assumed, add the one at which it would have broken even."""
    if prepared.schema.assumed_ask is None:
        return result.metrics
    return {**result.metrics, "break_even_ask": break_even_ask(result.trades, settings.rules)}


def suspect_columns(prepared: PreparedMarket, settings: MarketSettings, policy: Act) -> dict[str, str]:
    """Name the columns that a policy's gain on the test rows may owe to a leak."""
    test = prepared.splits["test"]
    rows = test.start + np.flatnonzero(prepared.ready[test.start : test.stop])
    stakes = len(settings.rules.stakes)
    trusted = settings.trusted_columns or []
    return suspects(prepared.reading, prepared.schema.layout, prepared.states, stakes, policy, rows, trusted)


def pooled_test(
    folds: list[dict[str, Backtest]], leaks: dict[str, str], prepared: PreparedMarket, settings: MarketSettings
) -> Evaluation:
    """Join the test periods of all folds, and decide whether the policy has an edge. `leaks` are their suspects."""
    periods_per_year = folds[-1]["policy"].periods_per_year
    results = {name: pooled([fold[name] for fold in folds], periods_per_year) for name in folds[-1]}
    policy = results["policy"]
    verdict = evidence.verdict(policy, derive_seed(settings.seed, "bootstrap"))
    if leaks and verdict.doubt != "luck":
        verdict = replace(verdict, doubt="leak")
    findings: Json = {
        "verdict": verdict.word,
        "doubt": verdict.doubt,
        "suspects": leaks if verdict.doubt == "leak" else {},
        "baselines": {name: scores(result, prepared, settings) for name, result in results.items() if name != "policy"},
    }
    if len(folds) > 1:
        findings["folds"] = [fold["policy"].period() | fold["policy"].metrics for fold in folds]
    low, high = verdict.interval
    metrics = {**scores(policy, prepared, settings), "log_return_low": low, "log_return_high": high}
    figures = {"equity": equity_figure(results, f"Test period: {verdict.word}")}
    return Evaluation(metrics, findings, figures, {"trades": policy.trades})


def _baselines(prepared: PreparedMarket, settings: MarketSettings) -> dict[str, Trader]:
    market = prepared.market
    rules = settings.rules
    traders = {}
    if "train" in prepared.splits:
        ready = np.flatnonzero(prepared.ready)
        rows = {name: ready[(ready >= part.start) & (ready < part.stop)] for name, part in prepared.splits.items()}
        traders["logistic"] = logistic_trader(market, rules, prepared.states, rows)
    traders |= untrained_traders(rules, settings.behavioral_temperature, derive_seed(settings.seed, "rival"))
    if prepared.true_probability is not None:
        traders["planted_rule"] = generator.planted_rule(market, rules, prepared.true_probability)
    return traders

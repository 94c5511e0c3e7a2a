"""Evaluate a policy on a prepared panel: by its evidence in validation, and by a verdict in the test."""

import numpy as np
import pandas as pd

from litpolicy.data.decisions import Act, Evaluation
from litpolicy.runtime.types import Array
from litpolicy.tasks.market.scoring.evaluation import FoldResult, judged_test
from litpolicy.tasks.market.series.backtest import Backtest
from litpolicy.tasks.market.series.verdict import t_statistic

from .baselines import baseline_rules
from .prepared import PreparedPanel
from .schema import leak_guard
from .trading import Ledger, follow


def validation(prepared: PreparedPanel, policy: Act, share: float) -> Evaluation:
    """Backtest a policy on the first `share` of the validation period."""
    ledger, position = _trade(prepared, "val", policy, share)
    result = ledger.backtest(position)
    evidence = {} if prepared.settings.evidence_level is None else {"evidence": t_statistic(result)}
    return Evaluation(result.metrics | evidence)


def backtest_fold(prepared: PreparedPanel, policy: Act, share: float) -> FoldResult:
    """Backtest a policy on the first `share` of the test period, beside the baselines."""
    ledger, position = _trade(prepared, "test", policy, share)
    backtests: dict[str, Backtest] = {"policy": ledger.backtest(position)}
    backtests |= {name: ledger.backtest(rule(ledger)) for name, rule in baseline_rules(prepared).items()}
    has_gained = backtests["policy"].metrics["log_return"] > 0
    return FoldResult(backtests, _suspects(prepared, policy) if has_gained else {})


def pooled_test(prepared: PreparedPanel, folds: list[FoldResult]) -> Evaluation:
    """Join the test periods of all folds, and decide whether the policy has an edge."""
    periods_per_year = prepared.panel.clock.periods_per_year
    return judged_test(folds, periods_per_year, prepared.settings.seed, lambda result: result.metrics)


def scored_rows(prepared: PreparedPanel, split: str, policy: Act, share: float) -> pd.DataFrame:
    """Make a table of the first `share` of a split: each bar's position, and what that earned after costs."""
    ledger, position = _trade(prepared, split, policy, share)
    reading = prepared.reading
    fee = prepared.settings.cost * ledger.traded(position)
    columns = {"position": position, "fee": fee, "profit": ledger.net(position)}
    return pd.DataFrame(reading.identify(reading.rows[ledger.rows]) | columns)


def _trade(prepared: PreparedPanel, split: str, policy: Act, share: float) -> tuple[Ledger, Array]:
    ledger = Ledger(prepared.reading, prepared.traded_rows(split, share), prepared.settings.cost)
    actions = follow(policy, prepared.schema, prepared.states, ledger.rows, ledger.is_start, prepared.ready)
    return ledger, np.take(prepared.settings.positions, actions)


def _suspects(prepared: PreparedPanel, policy: Act) -> dict[str, str]:
    """Name the columns that a policy's gain in the test period may owe to a leak."""
    schema = prepared.schema

    def sides(features: Array) -> Array:
        flat = schema.held(np.full(len(features), schema.positions.index(0)))
        taken: Array = np.take(np.sign(schema.positions), policy(np.hstack([features, flat])))
        return taken

    def features(rows: Array) -> Array:  # to the guard, a decision belongs to the bar whose move it bets on
        return prepared.states.features(rows - 1)

    guard = leak_guard(prepared.panel.stacked(), prepared.reading.roles, prepared.settings)
    return guard.suspects(schema.layout, features, sides, prepared.learned_rows("test") + 1)

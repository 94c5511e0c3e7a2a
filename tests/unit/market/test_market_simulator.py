import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from litpolicy.tasks.market.log import behaviour
from litpolicy.tasks.market.market import Market
from litpolicy.tasks.market.scoring.trades import backtest
from litpolicy.tasks.market.series.backtest import Backtest
from litpolicy.tasks.market.series.verdict import bootstrap_interval, required_t, t_statistic, verdict
from litpolicy.tasks.market.simulator import Rules, every_action, payoff_terms, simulate

RULES = Rules((0.05, 0.1), 0.25, 0.07, 1.0, 1.0, 0.5, 0.15)
MINUTE = 60 * 10**9


def market_of(outcomes, rows_each=1, lasts=1, minutes=5, seed=None):
    """Markets that open one after another, and each resolve `lasts` markets later."""
    market = np.repeat(np.arange(len(outcomes)), rows_each)
    time = np.arange(len(market)) * minutes * MINUTE // rows_each
    asks = (
        np.full((2, len(market)), 0.5)
        if seed is None
        else np.random.default_rng(seed).uniform(0.2, 0.8, (2, len(market)))
    )
    end, outcome = (market + lasts) * minutes * MINUTE, np.array(outcomes)[market]
    return Market(
        time=time, event=market, end=end, outcome=outcome, columns={}, max_gap=3, up_ask=asks[0], down_ask=asks[1]
    )


def run(market, actions, function=simulate):
    return function(market, RULES, range(len(market)), np.ones(len(market), bool), lambda row, _: actions[row])


def ledger(market, actions):
    """Cash and shares, the slow way. Returns the equity after each row."""
    cash, held, curve = 100.0, [], []
    for row, action in enumerate(actions):
        side, stake = RULES.actions[action]
        staked = sum(cost for *_, cost in held)
        spend = min(stake * (cash + staked), RULES.max_exposure * (cash + staked) - staked)
        if spend > 1e-6:
            ask = (market.up_ask if side == "up" else market.down_ask)[row]
            shares = spend / (ask + 0.07 * ask * (1 - ask))
            cash -= spend
            held.append((market.end[row], shares * (market.outcome[row] == (1 if side == "up" else -1)), spend))
        now = market.time[row + 1] if row + 1 < len(market) else math.inf
        cash += sum(payout for end, payout, _ in held if end <= now)
        held = [position for position in held if position[0] > now]
        curve.append(cash + sum(cost for *_, cost in held))
    return np.array(curve) / 100


@pytest.mark.parametrize("seed", range(12))
def test_equity_equals_a_ledger_of_cash_and_shares(seed):
    rng = np.random.default_rng(seed)
    market = market_of(rng.choice([-1, 1], 40), rows_each=1 + seed % 4, lasts=1 + seed % 3, seed=seed)
    actions = rng.integers(5, size=len(market)).tolist()
    trace, equity = run(market, actions), ledger(market, actions)
    np.testing.assert_allclose(np.exp(np.cumsum(trace.log_growth)), equity, rtol=1e-9)
    drawdown = 1 - equity / np.maximum.accumulate(np.maximum(equity, 1))
    np.testing.assert_allclose(trace.next_account[:, 0], drawdown, atol=1e-6)
    assert run(market, actions, backtest).metrics["max_drawdown"] == pytest.approx(drawdown.max())


def test_the_reward_is_net_of_fees_and_drawdown():
    win = 0.1 * (1 / 0.5175 - 1)
    rewards = run(market_of([1, -1, -1, 1]), [2, 2, 2, 0]).reward
    assert rewards.tolist() == pytest.approx([win, -0.1 - 0.1, -0.1 - 0.09 - 0.5 * 0.04, 0])


def test_an_account_that_is_restarted_is_fresh_at_the_next_row_only():
    market = market_of([-1] * 4)
    trace = simulate(market, RULES, range(4), np.ones(4, bool), lambda row, _: 2, restart_at=0.15)
    assert trace.account[:, 0].tolist() == pytest.approx([0, 0.1, 0, 0.1])
    assert trace.next_account[:, 0].tolist() == pytest.approx([0.1, 0.19, 0.1, 0.19])
    assert trace.reward[2:].tolist() == trace.reward[:2].tolist()


def test_an_open_stake_shows_nothing_of_its_outcome():
    won, lost = (run(market_of([outcome, 1], rows_each=4), [1] * 8).account for outcome in (1, -1))
    assert (won[:4] == lost[:4]).all()
    assert won[4, 0] < lost[4, 0]


def test_metrics_are_annualised_from_the_datas_own_step():
    outcomes = [1, 1, -1] * 20
    returns = np.where(np.array(outcomes) > 0, 0.05 * (1 / 0.5175 - 1), -0.05)
    five, hourly = (run(market_of(outcomes, minutes=minutes), [1] * 60, backtest).metrics for minutes in (5, 60))
    assert five["sharpe"] == pytest.approx(returns.mean() / returns.std(ddof=1) * math.sqrt(105_120))
    assert five["sortino"] == pytest.approx(returns.mean() / (0.05 / math.sqrt(3)) * math.sqrt(105_120))
    assert hourly["sharpe"] == pytest.approx(five["sharpe"] / math.sqrt(12))
    assert (five["trades"], five["hit_rate"]) == (60, pytest.approx(2 / 3))
    assert five["fees"] == pytest.approx(60 * 0.05 * 0.0175 / 0.5175)
    assert five["total_return"] == pytest.approx(np.prod(1 + returns) - 1)


def test_luck_is_rarely_called_an_edge_even_when_returns_cluster():
    rng = np.random.default_rng(0)
    lows = [bootstrap_interval(np.repeat(rng.normal(size=500), 5), seed)[0] for seed in range(300)]
    assert np.mean(np.array(lows) > 0) < 0.06
    assert bootstrap_interval(rng.normal(0.2, 1, 2000), 0)[0] > 0


def test_a_few_lucky_trades_are_no_edge():
    actions = [1 if row % 20 == 0 else 0 for row in range(400)]
    assert verdict(run(market_of([1] * 400), actions, backtest), 0).doubt == "few trades"


def guessing(outcomes, accuracy, rng):
    """The smallest stake on Up or Down, right as often as asked."""
    is_up = (outcomes > 0) == (rng.random(len(outcomes)) < accuracy)
    return np.where(is_up, 1, 3).tolist()


@pytest.mark.parametrize("seed", range(3))
def test_drift_and_flat_bars_are_no_edge_but_skill_is_one_even_beside_them(seed):
    rng = np.random.default_rng(seed)
    drifting = market_of(np.where(rng.random(4000) < 0.62, 1, -1))
    for actions in ([1] * 4000, rng.choice([0, 1, 1, 1, 2], 4000).tolist()):
        assert verdict(run(drifting, actions, backtest), 0).doubt == "one side"
    assert verdict(run(drifting, guessing(drifting.outcome, 0.6, rng), backtest), 0).word == "edge"

    is_quiet = np.arange(4000) % 200 < 80
    is_flat = is_quiet & (rng.random(4000) < 0.5)
    flat = replace(market_of(np.where(is_flat, 1, rng.choice([-1, 1], 4000))), is_flat=is_flat)
    in_quiet_spells = run(flat, is_quiet.astype(int).tolist(), backtest)
    assert verdict(in_quiet_spells, 0).doubt == "flat bars"
    assert t_statistic(in_quiet_spells) < required_t(0.05, 3)
    assert verdict(run(flat, guessing(flat.outcome, 0.62, rng), backtest), 0).word == "edge"


def test_luck_seldom_passes_for_evidence_whichever_of_three_policies_is_shown():
    rng = np.random.default_rng(0)
    trades = pd.DataFrame({"won": [True] * 150, "fee": 0.0})

    def guess():
        returns = np.log1p(rng.choice([-0.001, 0.001], 150))  # without a fee, so that it loses nothing on average
        return t_statistic(Backtest(np.arange(150), returns, returns, returns, trades, 1.0))

    best = np.array([max(guess() for _ in range(3)) for _ in range(400)])
    assert np.mean(best > required_t(0.05, 3)) < 0.08 < np.mean(best > required_t(0.05, 1))


@pytest.mark.parametrize(("rows_each", "lasts"), [(1, 1), (3, 1), (2, 3)])
def test_every_actions_result_is_what_the_simulator_gives_for_taking_it(rows_each, lasts):
    rng = np.random.default_rng(lasts)
    market = market_of(rng.choice([-1, 1], 24), rows_each, lasts, seed=1)
    rows = range(len(market))
    logged = rng.integers(5, size=len(market)).tolist()
    trace = run(market, logged)
    terms = torch.from_numpy(payoff_terms(market, RULES, rows, trace))
    rewards, accounts = every_action(RULES, torch.from_numpy(trace.account), terms)
    assert trace.account[:, 0].max() > RULES.soft_dd_limit
    for row in rows:
        for action in range(5):
            other = run(market, [*logged[:row], action, *logged[row + 1 :]])
            assert rewards[row, action].item() == pytest.approx(other.reward[row], abs=1e-5)
            assert accounts[row, action].tolist() == pytest.approx(other.next_account[row].tolist(), abs=1e-5)


def test_the_behaviour_policy_keeps_visiting_shallow_drawdowns_with_every_action():
    rules = Rules((0.005, 0.01, 0.02), 0.2, 0.07, 1.0, 1.0, 0.5, 0.2)
    market = market_of(np.random.default_rng(0).choice([-1, 1], 20_000))
    trace = simulate(market, rules, range(20_000), np.ones(20_000, bool), behaviour(rules, 1.0, 0), restart_at=0.3)
    shallow = trace.account[10_000:, 0] < 0.05
    assert shallow.mean() > 0.1
    assert np.bincount(trace.action[10_000:][shallow]).min() > 0.1 * shallow.sum()

import math

import numpy as np
import pytest

from litpolicy.tasks.market.backtest import Backtest, backtest, bootstrap_interval, verdict
from litpolicy.tasks.market.market import Market
from litpolicy.tasks.market.simulator import Rules, behaviour, simulate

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
    return Market(time, market, (market + lasts) * minutes * MINUTE, np.array(outcomes)[market], *asks, {}, 3)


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
    assert verdict(Backtest(None, None, {"trades": 8}), (0.1, 0.2)) == "no edge"
    assert verdict(Backtest(None, None, {"trades": 800}), (0.1, 0.2)) == "edge"
    assert verdict(Backtest(None, None, {"trades": 800}), (-0.01, 0.2)) == "no edge"


def test_the_behaviour_policy_keeps_visiting_shallow_drawdowns_with_every_action():
    rules = Rules((0.005, 0.01, 0.02), 0.2, 0.07, 1.0, 1.0, 0.5, 0.2)
    market = market_of(np.random.default_rng(0).choice([-1, 1], 20_000))
    trace = simulate(market, rules, range(20_000), np.ones(20_000, bool), behaviour(rules, 1.0, 0), restart_at=0.3)
    shallow = trace.account[10_000:, 0] < 0.05
    assert shallow.mean() > 0.1
    assert np.bincount(trace.action[10_000:][shallow]).min() > 0.1 * shallow.sum()

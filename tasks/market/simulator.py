"""The one simulator: it makes the training data and runs the backtest."""

import math
import random
from array import array
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .market import Array, Market

Account = tuple[float, float, float, float]  # drawdown, maximum drawdown, open stakes on Up, on Down
Trader = Callable[[int, Account], int]  # (row, account) -> action
FLAT: Account = (0.0, 0.0, 0.0, 0.0)


@dataclass(frozen=True)
class Rules:
    """The venue's fees, the stakes on offer and the shape of the reward. `MarketData` documents each."""

    stakes: tuple[float, ...]
    max_exposure: float
    fee_rate: float
    fee_exponent: float
    risk_lambda: float
    soft_dd_penalty: float
    soft_dd_limit: float

    @property
    def actions(self) -> list[tuple[str, float]]:
        """The side and the share of equity of each action. Action 0 stays out."""
        return [("stay_out", 0.0), *((side, stake) for side in ("up", "down") for stake in self.stakes)]

    def fee(self, ask: Array) -> Array:
        """The taker fee for one share."""
        fee: Array = self.fee_rate * (ask * (1 - ask)) ** self.fee_exponent
        return fee


@dataclass(frozen=True)
class Trace:
    """What happened at each row of a simulation."""

    account: Array  # (rows, 4), as the trader saw it
    next_account: Array  # (rows, 4), after whatever resolved before the next row
    action: Array
    outlay: Array  # paid for shares and their fee, as a share of equity
    reward: Array
    log_growth: Array  # of equity, between this row and the next


def simulate(
    market: Market, rules: Rules, rows: range, ready: Array, trader: Trader, restart_at: float = math.inf
) -> Trace:
    """Trade the rows in order. An account whose drawdown reaches `restart_at` is replaced by a fresh one.

    Amounts are shares of current equity, so that no run is long enough to overflow. An open stake counts at its
    cost: the account shows nothing of an outcome until the market resolves.
    """
    span = slice(rows.start, rows.stop)
    up_gain, down_gain = (gain.tolist() for gain in _gains(market, rules, span))
    paid_at = np.minimum(market.paid_at[span], rows.stop).tolist()
    choices = [(side == "up", stake) for side, stake in rules.actions]
    seen, after, outlays, rewards, growths, actions = *(array("f") for _ in range(4)), array("d"), array("h")

    drawdown, worst, on_up, on_down = FLAT
    held: dict[int, list[float]] = {}  # row at which they are paid -> [profit, staked on Up, staked on Down]
    for index, (row, can_act) in enumerate(zip(rows, ready[span].tolist(), strict=True)):
        account = (drawdown, worst, on_up, on_down)
        action = trader(row, account) if can_act else 0
        is_up, stake = choices[action]
        outlay = min(stake, rules.max_exposure - on_up - on_down)
        reward = growth = 0.0
        if outlay > 1e-9:
            # The decision is credited with its own result. Only the learner sees rewards, so nothing leaks.
            reward = outlay * (up_gain[index] if is_up else down_gain[index])
            stakes = held.setdefault(paid_at[index], [0.0, 0.0, 0.0])
            stakes[0] += reward
            stakes[1 if is_up else 2] += outlay
            on_up, on_down = (on_up + outlay, on_down) if is_up else (on_up, on_down + outlay)
        else:
            outlay = 0.0
        if due := held.pop(row + 1, None):
            factor = 1 + due[0]
            growth = math.log(factor)
            new = max(0.0, 1 - (1 - drawdown) * factor)
            if new > drawdown:
                beyond_limit = max(0.0, new - max(drawdown, rules.soft_dd_limit))
                reward -= rules.risk_lambda * max(0.0, new - worst) + rules.soft_dd_penalty * beyond_limit
            drawdown, worst, on_up, on_down = new, max(worst, new), 0.0, 0.0
            for stakes in held.values():
                stakes[:] = [amount / factor for amount in stakes]
                on_up, on_down = on_up + stakes[1], on_down + stakes[2]
        seen.extend(account)
        after.extend((drawdown, worst, on_up, on_down))
        actions.append(action)
        outlays.append(outlay)
        rewards.append(reward)
        growths.append(growth)
        if drawdown >= restart_at:
            (drawdown, worst, on_up, on_down), held = FLAT, {}
    accounts = (np.asarray(values).reshape(-1, 4) for values in (seen, after))
    return Trace(*accounts, *(np.asarray(values) for values in (actions, outlays, rewards, growths)))


def _gains(market: Market, rules: Rules, span: slice) -> tuple[Array, Array]:
    """Net return on a stake on Up and on Down. A market without an outcome yet hands the stake back."""
    outcome = market.outcome[span]
    up, down = (
        np.where(outcome == 0, 0.0, (outcome == side) / (ask + rules.fee(ask)) - 1)
        for side, ask in ((1, market.up_ask[span]), (-1, market.down_ask[span]))
    )
    return up, down


def behaviour(rules: Rules, temperature: float, seed: int) -> Trader:
    """The logging policy: a softmax over scores that shun large stakes as drawdown and exposure grow.

    It has no view on direction, so that whatever view a learner forms comes from the rewards.
    """
    draw = random.Random(seed).random
    sizes = [stake / max(rules.stakes) / temperature for stake in rules.stakes]

    def trader(row: int, account: Account) -> int:
        caution = 0.1 + account[0] + 4 * (account[2] + account[3]) / rules.max_exposure
        weights = [math.exp(-caution * size) for size in sizes]  # the same for Up and Down; staying out weighs 1
        left = draw() * (1 + 2 * sum(weights))
        for action, weight in enumerate(weights + weights, start=1):
            left -= weight
            if left < 0:
                return action
        return 0

    return trader

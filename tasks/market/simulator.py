"""The one simulator: it makes the training data and runs the backtest."""

import math
import random
from array import array
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from litpolicy.runtime.types import Array

from .market import Market

Account = tuple[float, float, float, float]  # drawdown, maximum drawdown, open stakes on Up, on Down
Trader = Callable[[int, Account], int]  # (row, account) -> action
FLAT: Account = (0.0, 0.0, 0.0, 0.0)


def fee_at(ask: Array, rate: float, exponent: float) -> Array:
    """Compute the taker fee for one share."""
    fee: Array = rate * (ask * (1 - ask)) ** exponent
    return fee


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
        bets = [(side, stake) for side in ("up", "down") for stake in self.stakes]
        return [("stay_out", 0.0), *bets]

    def fee(self, ask: Array) -> Array:
        """Compute this venue's fee for one share."""
        return fee_at(ask, self.fee_rate, self.fee_exponent)

    def cost(self, ask: Array) -> Array:
        """Compute what one share costs, fee included."""
        cost: Array = ask + self.fee(ask)
        return cost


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
    up_gains, down_gains = (side.tolist() for side in gains(market, rules, rows))
    paid_at = np.minimum(market.paid_at[span], rows.stop).tolist()
    choices = [(side == "up", stake) for side, stake in rules.actions]
    limit = rules.max_exposure
    records = array("f")
    growths = array("d")

    # This loop runs millions of times, so it has no helper functions, and compares where `min` would read better.
    drawdown, max_drawdown, on_up, on_down = FLAT
    held: dict[int, tuple[float, float, float]] = {}  # row at which they are paid -> profit, staked on Up, on Down
    per_row = zip(rows, ready[span].tolist(), paid_at, up_gains, down_gains, strict=True)
    for row, can_act, paid, up_gain, down_gain in per_row:
        account = (drawdown, max_drawdown, on_up, on_down)
        action = trader(row, account) if can_act else 0
        is_up, outlay = choices[action]
        if outlay > limit - on_up - on_down:
            outlay = limit - on_up - on_down
        reward = 0.0
        growth = 0.0

        # Place the stake. The decision is credited with its own result: only the learner sees that, so nothing leaks.
        if outlay > 1e-9:
            reward = outlay * (up_gain if is_up else down_gain)
            up = outlay if is_up else 0.0
            down = 0.0 if is_up else outlay
            before = held.get(paid)
            held[paid] = (before[0] + reward, before[1] + up, before[2] + down) if before else (reward, up, down)
            on_up += up
            on_down += down
        else:
            outlay = 0.0

        # Settle what resolves before the next row, and restate the open stakes as shares of the new equity.
        due = held.pop(row + 1, None)
        if due:
            factor = 1 + due[0]
            growth = math.log(factor)
            new_drawdown = 1 - (1 - drawdown) * factor
            if new_drawdown > max_drawdown:
                reward -= rules.risk_lambda * (new_drawdown - max_drawdown)
                max_drawdown = new_drawdown
            if new_drawdown > drawdown and new_drawdown > rules.soft_dd_limit:
                reward -= rules.soft_dd_penalty * (new_drawdown - max(drawdown, rules.soft_dd_limit))
            drawdown = new_drawdown if new_drawdown > 0 else 0.0
            on_up = 0.0
            on_down = 0.0
            for later, (profit, up, down) in held.items():
                held[later] = (profit / factor, up / factor, down / factor)
                on_up += up / factor
                on_down += down / factor

        records.fromlist([*account, drawdown, max_drawdown, on_up, on_down, action, outlay, reward])
        growths.append(growth)
        if drawdown >= restart_at:
            drawdown, max_drawdown, on_up, on_down = FLAT
            held = {}

    table = np.asarray(records).reshape(-1, 11)
    return Trace(
        account=table[:, :4],
        next_account=table[:, 4:8],
        action=table[:, 8].astype(np.int64),
        outlay=table[:, 9],
        reward=table[:, 10],
        log_growth=np.asarray(growths),
    )


def gains(market: Market, rules: Rules, rows: range) -> tuple[Array, Array]:
    """Compute the net return on a stake on Up, and on Down. A market without an outcome yet hands the stake back."""
    span = slice(rows.start, rows.stop)
    outcome = market.outcome[span]
    up = np.where(outcome == 0, 0.0, (outcome == 1) / rules.cost(market.up_ask[span]) - 1)
    down = np.where(outcome == 0, 0.0, (outcome == -1) / rules.cost(market.down_ask[span]) - 1)
    return up, down


def behaviour(rules: Rules, temperature: float, seed: int) -> Trader:
    """Make the logging policy: a softmax over scores that shun large stakes as drawdown and exposure grow.

    It has no view on direction, so that whatever view a learner forms comes from the rewards.
    """
    draw = random.Random(seed).random
    sizes = [stake / max(rules.stakes) / temperature for _, stake in rules.actions]
    count = len(sizes)
    per_exposure = 4 / rules.max_exposure

    def trader(row: int, account: Account) -> int:
        drawdown, _, on_up, on_down = account
        caution = 0.1 + drawdown + per_exposure * (on_up + on_down)
        while True:  # rejection sampling: no score is above 0, which is that of staying out
            action = int(draw() * count)
            if draw() < math.exp(-caution * sizes[action]):
                return action

    return trader

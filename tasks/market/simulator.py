"""The market's dynamics: what a stake earns, how the account moves, and what the trader is rewarded with.

`Rules` and `drawdowns_after` state them. `simulate` applies them to one account, row by row, for the behaviour log
and for backtests. `every_action` applies them to all actions at a batch of logged rows, which it can since a market's
outcome does not depend on the trader. Amounts are shares of current equity, so that no run is long enough to overflow.
"""

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from litpolicy.data.decisions import Act
from litpolicy.errors import require
from litpolicy.runtime.types import Array

from .market import Market
from .series.states import States

ACCOUNT = ("drawdown", "max_drawdown", "staked_up", "staked_down")
AccountState = tuple[float, float, float, float]
FRESH: AccountState = (0.0, 0.0, 0.0, 0.0)
Trader = Callable[[int, AccountState], int]  # (row, account) -> action
Amount = TypeVar("Amount", float, Tensor)  # of one account, or of a batch
PAYOFF_TERMS = 6


def share_cost(ask: Array, fee_rate: float, fee_exponent: float) -> Array:
    """Compute what one share costs, the taker fee included."""
    cost: Array = ask + _fee(ask, fee_rate, fee_exponent)
    return cost


def _fee(ask: Array, rate: float, exponent: float) -> Array:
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

    def __post_init__(self) -> None:
        for key in ("fee_rate", "fee_exponent", "risk_lambda", "soft_dd_penalty", "soft_dd_limit"):
            require(getattr(self, key) >= 0, f"data.{key} must be at least 0.")
        require(
            self.stakes and 0 < min(self.stakes) <= max(self.stakes) <= self.max_exposure < 1,
            "data.stakes are shares of equity: above 0 and at most data.max_exposure, which is below 1.",
        )

    @property
    def actions(self) -> list[tuple[str, float]]:
        """The side and the share of equity of each action. Action 0 stays out."""
        bets = [(side, stake) for side in ("up", "down") for stake in self.stakes]
        return [("stay_out", 0.0), *bets]

    @property
    def sides(self) -> Array:
        """The outcome that each action backs: +1 for Up, -1 for Down, and 0 for staying out."""
        return np.array([{"up": 1, "down": -1}.get(side, 0) for side, _ in self.actions], np.int8)

    def fee(self, ask: Array) -> Array:
        """Compute the taker fee for one share."""
        return _fee(ask, self.fee_rate, self.fee_exponent)

    def cost(self, ask: Array) -> Array:
        """Compute what one share costs, fee included."""
        return share_cost(ask, self.fee_rate, self.fee_exponent)

    def gain(self, ask: Array, won: Array | bool) -> Array:
        """Compute the net return on a stake. A share that wins pays 1."""
        gain: Array = won / self.cost(ask) - 1
        return gain

    def gains(self, market: Market, rows: range) -> tuple[Array, Array]:
        """Compute each row's `gain` on Up, and on Down. A market without an outcome yet hands the stake back."""
        span = slice(rows.start, rows.stop)
        outcome = market.outcome[span]
        up = np.where(outcome == 0, 0.0, self.gain(market.up_ask[span], outcome == 1))
        down = np.where(outcome == 0, 0.0, self.gain(market.down_ask[span], outcome == -1))
        return up, down

    def outlay(self, stake: Amount, on_up: Amount, on_down: Amount) -> Amount:
        """Cut a stake down to what `max_exposure` leaves beside the open stakes."""
        return _positive(_at_most(self.max_exposure - on_up - on_down, stake))

    def reward(self, profit: Tensor, drawdown: Tensor, max_drawdown: Tensor, next_drawdown: Tensor) -> Tensor:
        """Credit a decision with its own stake's profit, less the penalties on what the account lost at its row.

        The profit may be paid only later. Only the learner sees a reward, so nothing leaks.
        """
        past_maximum = _positive(next_drawdown - max_drawdown)
        past_limit = _positive(next_drawdown - drawdown.clamp(min=self.soft_dd_limit))
        return profit - self.risk_lambda * past_maximum - self.soft_dd_penalty * past_limit


def drawdowns_after(growth: Amount, drawdown: Amount, max_drawdown: Amount) -> tuple[Amount, Amount]:
    """Return the drawdown and the maximum drawdown once the equity has grown by a share of itself."""
    # The two are equal but for rounding. In single precision, 1 + growth would lose most digits of a small stake.
    # The fingerprints of stored runs rest on the rounding of the first.
    depth = 1 - (1 - drawdown) * (1 + growth) if isinstance(growth, float) else drawdown - (1 - drawdown) * growth
    return _positive(depth), max_drawdown + _positive(depth - max_drawdown)


def _positive(value: Amount) -> Amount:
    if isinstance(value, float):
        return value if value > 0 else 0.0
    return value.clamp(min=0)


def _at_most(value: Amount, limit: Amount) -> Amount:
    if isinstance(value, float):
        return value if value < limit else limit
    return torch.minimum(value, limit)


# One account, row by row


@dataclass(frozen=True)
class Trace:
    """What happened at each row of a simulation."""

    account: Array  # (rows, 4), as the trader saw it
    next_account: Array  # (rows, 4), after whatever resolved before the next row
    action: Array
    is_up: Array
    outlay: Array  # paid for shares and their fee, as a share of equity
    profit: Array  # on that outlay, whenever it is paid
    reward: Array
    log_growth: Array  # of equity, between this row and the next


def as_trader(states: States, policy: Act) -> Trader:
    """Let a policy trade in the simulator."""
    return lambda row, account: int(policy(states.at(row, account)))


def simulate(
    market: Market, rules: Rules, rows: range, ready: Array, trader: Trader, restart_at: float = math.inf
) -> Trace:
    """Trade the rows in order. An account whose drawdown reaches `restart_at` is replaced by a fresh one.

    An open stake counts at its cost: the account shows nothing of an outcome until the market resolves.
    """
    up_gains, down_gains = rules.gains(market, rows)
    choices = [(side == "up", stake) for side, stake in rules.actions]
    records = array("d")

    account = FRESH
    held: dict[int, tuple[float, float, float]] = {}  # row at which they are paid -> profit, staked on Up, on Down
    columns = (ready[rows.start : rows.stop], _paid_at(market, rows), up_gains, down_gains)
    for row, can_act, paid_at, up_gain, down_gain in zip(rows, *(column.tolist() for column in columns), strict=True):
        drawdown, max_drawdown, on_up, on_down = account
        action = trader(row, account) if can_act else 0

        is_up, stake = choices[action]
        outlay = rules.outlay(stake, on_up, on_down) if stake else 0.0
        if outlay > 1e-9:
            placed = (outlay * up_gain, outlay, 0.0) if is_up else (outlay * down_gain, 0.0, outlay)
            before = held.get(paid_at)
            held[paid_at] = (before[0] + placed[0], before[1] + placed[1], before[2] + placed[2]) if before else placed
            on_up += placed[1]
            on_down += placed[2]
        else:
            outlay = 0.0

        # Settle what resolves before the next row, and restate the open stakes as shares of the new equity.
        due = held.pop(row + 1, None)
        log_growth = 0.0
        if due:
            drawdown, max_drawdown = drawdowns_after(due[0], drawdown, max_drawdown)
            factor = 1 + due[0]
            log_growth = math.log(factor)
            on_up = on_down = 0.0
            for later, (profit, up, down) in held.items():
                held[later] = (profit / factor, up / factor, down / factor)
                on_up += up / factor
                on_down += down / factor

        records.fromlist([drawdown, max_drawdown, on_up, on_down, action, outlay, log_growth])
        account = (drawdown, max_drawdown, on_up, on_down)
        if drawdown >= restart_at:
            account = FRESH
            held = {}

    return _trace(rules, np.asarray(records).reshape(-1, 7), up_gains, down_gains, restart_at)


def _paid_at(market: Market, rows: range) -> Array:
    """For each row, the row before which its stake is paid. Whatever is open at the end is paid there."""
    paid_at: Array = np.minimum(market.paid_at[rows.start : rows.stop], rows.stop)
    return paid_at


def _trace(rules: Rules, records: Array, up_gains: Array, down_gains: Array, restart_at: float) -> Trace:
    """Complete a simulation's records with all that the trader never sees, and that can be computed at once."""
    next_account = records[:, :4]
    account = np.zeros_like(next_account)
    np.copyto(account[1:], next_account[:-1], where=next_account[:-1, :1] < restart_at)
    action = records[:, 4].astype(np.int64)
    outlay = records[:, 5]
    is_up = rules.sides[action] > 0
    gain = np.where(outlay > 0, np.where(is_up, up_gains, down_gains), 0.0)
    reward = rules.reward(*map(torch.from_numpy, (outlay * gain, account[:, 0], account[:, 1], next_account[:, 0])))
    outlay = outlay.astype(np.float32)
    return Trace(
        account=account.astype(np.float32),
        next_account=next_account.astype(np.float32),
        action=action,
        is_up=is_up,
        outlay=outlay,
        profit=outlay * gain,
        reward=reward.float().numpy(),
        log_growth=records[:, 6].copy(),
    )


# Every action, at a batch of logged rows


def payoff_terms(market: Market, rules: Rules, rows: range, trace: Trace) -> Array:
    """Take the logged action out of each row of a simulation, and return what is left (rows, `PAYOFF_TERMS`).

    That is the net return on Up and on Down, whether the row's stake is paid before the next row, the profit of
    earlier stakes that are paid then, and the earlier stakes on Up and on Down that stay open.
    """
    up_gain, down_gain = rules.gains(market, rows)
    is_paid = _paid_at(market, rows) == np.arange(rows.start, rows.stop) + 1
    on_up = trace.outlay * trace.is_up
    on_down = trace.outlay - on_up
    factor = np.exp(trace.log_growth)
    earlier_profit = factor - 1 - is_paid * trace.profit
    held_up = trace.next_account[:, 2] * factor - ~is_paid * on_up
    held_down = trace.next_account[:, 3] * factor - ~is_paid * on_down
    return np.stack([up_gain, down_gain, is_paid, earlier_profit, held_up, held_down], 1).astype(np.float32)


def every_action(rules: Rules, account: Tensor, terms: Tensor) -> tuple[Tensor, Tensor]:
    """From `payoff_terms`, take every action: rewards (batch, actions) and next accounts (batch, actions, 4)."""
    drawdown, max_drawdown, on_up, on_down = account[:, None].unbind(2)
    up_gain, down_gain, is_paid, earlier_profit, held_up, held_down = terms[:, None].unbind(2)
    stakes, is_up = _actions(rules, account.device)
    outlay = rules.outlay(stakes, on_up, on_down)
    profit = outlay * torch.where(is_up, up_gain, down_gain)
    growth = earlier_profit + is_paid * profit
    next_drawdown, next_maximum = drawdowns_after(growth, drawdown, max_drawdown)
    still_open = (1 - is_paid) * outlay
    next_up = (held_up + still_open * is_up) / (1 + growth)
    next_down = (held_down + still_open * ~is_up) / (1 + growth)
    reward = rules.reward(profit, drawdown, max_drawdown, next_drawdown)
    return reward, torch.stack([next_drawdown, next_maximum, next_up, next_down], 2)


@lru_cache(16)
@torch.inference_mode(False)
def _actions(rules: Rules, device: torch.device) -> tuple[Tensor, Tensor]:
    stakes = torch.tensor([stake for _, stake in rules.actions], device=device)
    return stakes, torch.tensor(rules.sides > 0, device=device)

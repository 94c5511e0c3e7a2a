"""Follow a policy from bar to bar, and backtest any positions with their costs."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from litpolicy.data.decisions import Act
from litpolicy.data.offline_splits import ROWS_AT_ONCE
from litpolicy.runtime.types import Array, Metrics
from litpolicy.tasks.market.series.backtest import Backtest, timing_terms
from litpolicy.tasks.market.series.states import States

from .panel import Panel, spans_from
from .reading import PanelReading
from .schema import PositionSchema
from .settings import BASIS_POINT

RUIN = -1 + 1e-9  # a period that loses all the equity, or more, is taken to leave this little


def starts_of(panel: Panel, rows: Array) -> Array:
    """Flag each asset's first among some ascending bars."""
    flags: Array = np.diff(panel.asset[rows], prepend=-1) > 0
    return flags


def follow(policy: Act, schema: PositionSchema, states: States, rows: Array, is_start: Array, ready: Array) -> Array:
    """Return a policy's action at some bars. It is flat before each start, and at a bar that is not ready."""
    count = len(schema.positions)
    flat = schema.positions.index(0)
    choices = np.full((len(rows), count), flat)  # for each position that may be held, so that a policy acts in batches
    places = np.flatnonzero(ready[rows])
    for start in range(0, len(places), ROWS_AT_ONCE):
        part = places[start : start + ROWS_AT_ONCE]
        features = states.features(rows[part])
        for held in range(count):
            choices[part, held] = policy(np.hstack([features, schema.held(np.full(len(part), held))]))
    actions = []
    action = flat
    for is_first, choice in zip(is_start.tolist(), choices.tolist(), strict=True):
        action = choice[flat if is_first else action]
        actions.append(action)
    return np.array(actions, np.int64)


def before(values: Array, is_start: Array, first: float = 0) -> Array:
    """Give each row the value of the one before it, or `first` at a start."""
    return np.where(is_start, first, np.roll(values, 1))


@dataclass(frozen=True)
class PositionBacktest(Backtest):
    """A backtest in which a period ends at each time that has a bar. A trade is one spell in one position."""

    gross_returns: Array  # (periods,): before costs
    turnover: Array  # (periods,): what was bought and sold, as a share of the equity
    is_invested: Array  # (periods,): whether it held any position

    @property
    def bets(self) -> int:
        """The number of periods in which it held a position. Assets move together, so each period counts once."""
        return int(self.is_invested.sum())

    @cached_property
    def metrics(self) -> Metrics:
        """Those of any backtest, and what the costs did."""
        gross = _log_returns(self.gross_returns).sum()
        return super().metrics | {
            "gross_return": math.expm1(gross) if gross < 700 else math.inf,
            "turnover": float(self.turnover.sum()),
            "break_even_bps": self._break_even_cost() / BASIS_POINT,
        }

    def _break_even_cost(self) -> float:
        """Find the cost at which the same positions would have returned nothing. It is 0 if they lost before costs."""
        from scipy.optimize import brentq

        def log_return(cost: float) -> float:
            return float(_log_returns(self.gross_returns - cost * self.turnover).sum())

        if log_return(0) <= 0:
            return 0.0
        most = 2 * self.gross_returns.sum() / self.turnover.sum()  # the plain sum of the returns is gone at half of it
        return float(brentq(log_return, 0, most)) if log_return(most) < 0 else float(most)


def _log_returns(returns: Array) -> Array:
    log_returns: Array = np.log1p(np.maximum(returns, RUIN))
    return log_returns


class Ledger:
    """Backtests positions at some ascending bars, each of which has a next. All assets start flat, and end so.

    Args:
        cost: The share of a trade's size that it costs.
    """

    def __init__(self, reading: PanelReading, rows: Array, cost: float) -> None:
        panel = reading.panel
        self.rows = rows
        self.is_start = starts_of(panel, rows)
        self._reading = reading
        self._cost = cost
        self._is_end = np.append(self.is_start[1:], True)
        self._weight = panel.weight[rows]
        self._next_return = panel.next_return[rows]
        self._time, self._period = np.unique(panel.time[rows + 1], return_inverse=True)

    def gross(self, position: Array) -> Array:
        """Return what each position earns until the next bar, before costs, as a share of the equity."""
        earned: Array = self._weight * position * self._next_return
        return earned

    def traded(self, position: Array) -> Array:
        """Return what is bought or sold at each bar, as a share of the equity. An asset's last includes its exit."""
        size: Array = self._weight * (abs(position - before(position, self.is_start)) + self._is_end * abs(position))
        return size

    def net(self, position: Array) -> Array:
        """Return what each position earns after costs."""
        earned: Array = self.gross(position) - self._cost * self.traded(position)
        return earned

    def backtest(self, position: Array) -> PositionBacktest:
        """Add up the assets' returns for each period. An interval thus resamples whole times."""
        gross = np.bincount(self._period, self.gross(position))
        turnover = np.bincount(self._period, self.traded(position))
        log_returns = _log_returns(gross - self._cost * turnover)
        stake = self._weight * position
        everywhere = np.ones(len(stake), bool)
        timing = [
            timing_terms(stake[own], self._next_return[own], everywhere[own]) for own in spans_from(self.is_start)
        ]
        return PositionBacktest(
            time=self._time,
            log_returns=log_returns,
            decided_returns=log_returns,
            timing=np.bincount(self._period, np.concatenate(timing)),
            trades=self._trades(position),
            periods_per_year=self._reading.panel.clock.periods_per_year,
            gross_returns=gross,
            turnover=turnover,
            is_invested=np.bincount(self._period, position != 0) > 0,
        )

    def _trades(self, position: Array) -> pd.DataFrame:
        """List the spells in a position other than 0. Each pays for what it adds, and for what the next one sheds."""
        panel = self._reading.panel
        previous = before(position, self.is_start)
        first = np.flatnonzero(self.is_start | (position != previous))
        last = np.append(first[1:], len(position)) - 1
        held = position[first]
        is_final = self._is_end[last]
        following = np.where(is_final, 0, np.roll(held, -1))
        exit_weight = np.where(is_final, self._weight[last], np.roll(self._weight[first], -1))
        size = self._weight[first] * _beyond(held, previous[first]) + exit_weight * _beyond(held, following)
        fee = self._cost * size
        profit = np.add.reduceat(self.gross(position), first) - fee
        opened, closed = self.rows[first], self.rows[last] + 1
        columns = {
            **self._reading.identify(self._reading.rows[opened]),
            "position": held,
            "bars": last - first + 1,
            "entry_price": panel.price[opened],
            "exit_price": panel.price[closed],
            "fee": fee,
            "won": profit > 0,
            "profit": profit,
        }
        spells: pd.DataFrame = pd.DataFrame(columns).loc[held != 0]
        return spells.sort_values("time", kind="stable", ignore_index=True)


def _beyond(position: Array, other: Array) -> Array:
    """Measure how much of a position another one does not have as well."""
    size: Array = abs(position) - np.where(position * other > 0, np.minimum(abs(position), abs(other)), 0)
    return size

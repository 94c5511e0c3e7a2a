"""Turn a user's table into a checked `Market`."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd

from litpolicy.data.readers.cells import read_numbers
from litpolicy.data.readers.tables import Table
from litpolicy.data.readers.times import MISSING, read_times
from litpolicy.errors import UsageError, brief, listing
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Array
from litpolicy.tasks.market.market import ASSUMED_ASK, Market
from litpolicy.tasks.market.series.calendar import Closure
from litpolicy.tasks.market.series.guards import LeakGuard

from .asks import are_cents, read_asks
from .roles import ASKS, Roles, read_outcomes
from .rows import RowFilter, TableReading, other_column, read_features, repeated_rows
from .symbols import refuse_several_symbols


@dataclass(frozen=True)
class MarketReading(TableReading):
    """A market, and how it was found in its table."""

    market: Market
    are_consecutive_bars: bool  # each market is one bar, which opens where the one before it closed
    asks_are_cents: bool  # in the table; the market's are shares of the payout

    @property
    def asks(self) -> list[str]:
        """The columns of the asks. There are none where the ask is assumed."""
        return [self.roles[role] for role in ASKS if role in self.roles]

    def state_unit(self, warnings: Warnings) -> None:
        """Say so if the asks were read as cents."""
        if self.asks_are_cents:
            warnings.add(f"The asks in {listing(self.asks)} are read as cents, of the 100 that a winning share pays.")

    def guard(self, trusted: Collection[str]) -> LeakGuard:
        """Make the checks for knowledge of the future, which the `trusted` columns are exempt from."""
        return LeakGuard(self.market, self.roles, trusted, self.asks, self.are_consecutive_bars)


def read_market(
    table: Table,
    roles: Roles,
    features: list[str],
    *,
    time_format: str | None,
    max_gap: float,
    trained_closures: tuple[Closure, ...] | None = None,
    needed_now: list[str] | None = None,
) -> MarketReading:
    """Check the rows and put them in time order.

    With `needed_now`, the table is one to act on: a row without an outcome yet needs only those features.
    """
    time = read_times(table, roles["time"], time_format, roles.get("date"))
    outcome = read_outcomes(table, roles)
    columns = read_features(table, features)
    ask_columns = [roles[role] for role in ASKS if role in roles]
    asks = read_asks(table, *ask_columns) if ask_columns else {}
    in_cents = bool(asks) and are_cents(table, *ask_columns)
    ids = pd.factorize(table.frame[roles["market"]])[0] if "market" in roles else pd.factorize(time)[0]

    usable = RowFilter(table)
    usable.leave_out(time == MISSING, f"there is no time in '{roles['time']}'", other_column("time"))
    usable.leave_out(ids < 0, f"there is no market in '{roles.get('market')}'", other_column("market"))
    # Ends come from all rows, so that leaving one out never makes a market resolve sooner.
    end = _ends(table, roles, time, ids, usable.keep, time_format)
    usable.leave_out(_copies(table, roles, time, ids, usable.keep), "they are exact copies of earlier rows")
    usable.leave_out(time >= end, "the market had already ended", other_column("end"))
    outcome = _market_outcomes(table, roles, outcome, ids, usable.keep)
    if needed_now is None:
        cause = f"'{roles['outcome']}' is empty" if "outcome" in roles else "open or close is not a number"
        usable.leave_out(outcome == 0, f"there is no outcome, since {cause}", other_column("outcome"))
    for name, values in asks.items():
        remedy = "Set data.columns.up_ask and .down_ask to other columns, or to null."
        is_price = (values > 0) & (values < 1)
        bounds = "0 and 100 cents" if in_cents else "0 and 1"
        usable.leave_out(~is_price, f"the ask in '{name}' is not a price strictly between {bounds}", remedy)
    for name, values in columns.items():
        usable.require_number(name, values, matters=(outcome != 0) | (name in (needed_now or ())))

    rows = np.flatnonzero(usable.keep)
    rows = rows[np.lexsort((end[rows], time[rows]))]
    columns.update(asks)
    for name in columns:  # one at a time, so that the table is not held twice
        columns[name] = columns[name][rows]
    if asks:
        up_ask = columns[roles["up_ask"]]
        down_ask = columns[roles["down_ask"]]
    else:
        up_ask = np.full(len(rows), ASSUMED_ASK)
        down_ask = up_ask
    numbers = _number_markets(ids[rows], end[rows])
    bars = _opens_and_closes(table, roles, rows)
    is_flat = np.zeros(len(rows), bool) if bars is None else bars[0] == bars[1]
    market = Market(
        time=time[rows],
        event=numbers,
        end=end[rows],
        outcome=outcome[rows],
        columns=columns,
        max_gap=max_gap,
        trained_closures=trained_closures,
        up_ask=up_ask,
        down_ask=down_ask,
        is_flat=is_flat,
    )
    are_consecutive = bars is not None and _are_consecutive(*bars, market)
    return MarketReading(roles, rows, time, usable.left_out, market, are_consecutive, in_cents)


def _opens_and_closes(table: Table, roles: Roles, rows: Array) -> tuple[Array, Array] | None:
    """Read the prices of some rows, if each is a bar. Where one market has several rows, their prices do not tell."""
    has_prices = all(roles.get(role) in table.frame for role in ("open", "close"))
    if not has_prices or ("outcome" in roles and "market" in roles):
        return None
    return read_numbers(table.frame[roles["open"]])[rows], read_numbers(table.frame[roles["close"]])[rows]


def _are_consecutive(opens: Array, closes: Array, market: Market) -> bool:
    """Whether the outcomes are the moves of bars that cannot overlap, since each takes up the price of the last."""
    moves = closes - opens
    follows = np.diff(market.time) <= 1.5 * market.step  # a price may jump over a pause
    is_joined = np.nansum(np.abs(opens[1:] - closes[:-1])[follows]) <= np.nansum(np.abs(moves)) / 3
    return bool(is_joined and np.mean(moves * market.outcome < 0) < 0.1)


def _number_markets(ids: Array, end: Array) -> Array:
    """Number each row's market from 0, in the order in which the markets resolve."""
    by_end = np.lexsort((ids, end))
    numbers = np.empty(len(ids), np.int64)
    numbers[by_end] = pd.factorize(ids[by_end])[0]
    return numbers


def _per_market(ids: Array, value: int, dtype: type[np.integer]) -> Array:
    """Fill an array that ids can index. It has a spare place at the end, for the id -1 of a row without a market."""
    return np.full(ids.max() + 2, value, dtype)


def _ends(table: Table, roles: Roles, time: Array, ids: Array, keep: Array, time_format: str | None) -> Array:
    """Find when each row's market resolves: as stated, or else just after its last row."""
    after_last_row = _per_market(ids, MISSING, np.int64)
    np.maximum.at(after_last_row, ids[keep], time[keep] + 1)
    stated = _per_market(ids, MISSING, np.int64)
    if "end" in roles:
        np.maximum.at(stated, ids[keep], read_times(table, roles["end"], time_format)[keep])
    end: Array = np.where(stated == MISSING, after_last_row, stated)[ids]
    return end


def _copies(table: Table, roles: Roles, time: Array, ids: Array, keep: Array) -> Array:
    """Flag the rows that copy an earlier one. Rows that differ at one time in one market are refused."""
    copies, clashes = repeated_rows(table, time, ids, keep)
    refuse_several_symbols(table, roles, time, keep & ~copies, has_clashes=bool(clashes.any()))
    if clashes.any():
        row = clashes.argmax()
        raise UsageError(
            f"{table.where(row)}: duplicate time {pd.Timestamp(time[row])} in column '{roles['time']}', with other "
            "values than its first row. Keep one, or name the right columns with data.columns.time and .market."
        )
    return copies


def _market_outcomes(table: Table, roles: Roles, outcome: Array, ids: Array, keep: Array) -> Array:
    """Fill in each row's outcome from whichever rows of its market state one."""
    up = _per_market(ids, 0, np.int8)
    down = _per_market(ids, 0, np.int8)
    up[ids[keep & (outcome > 0)]] = 1
    down[ids[keep & (outcome < 0)]] = 1
    contradicted = keep & ((up & down)[ids] > 0)
    if contradicted.any():
        row = int(contradicted.argmax())
        raise UsageError(
            f"{table.where(row)}: market '{brief(table.frame[roles['market']][row], 40)}' ends Up in some rows and "
            f"Down in others. If '{roles['market']}' is not the id of one market, set data.columns.market to null. "
            "If it holds the symbols of several assets, trade those with --config positions.yaml."
        )
    filled: Array = (up - down)[ids]
    return filled

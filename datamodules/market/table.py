"""Turn a user's table into a checked `Market`."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from litpolicy.datamodules.readers.cells import MISSING, read_numbers, read_times
from litpolicy.datamodules.readers.tables import Table, first_row
from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Array
from litpolicy.tasks.market.market import ASSUMED_ASK, Market

from .roles import ASKS, Roles, read_outcomes


@dataclass(frozen=True)
class Reading:
    """A market, and how it was found in its table."""

    market: Market
    roles: Roles
    rows: Array  # each market row's row in the table
    time: Array  # of every row of the table, those left out included


class _RowFilter:
    """Leaves bad rows out with a warning, and refuses a table of which under half is left."""

    def __init__(self, table: Table, warnings: Warnings) -> None:
        self.keep = np.ones(len(table.frame), bool)
        self._table = table
        self._warnings = warnings

    def leave_out(self, bad: Array, reason: str) -> None:
        """Drop the flagged rows. A row is counted under the first reason that it meets."""
        bad = bad & self.keep
        if not bad.any():
            return
        self.keep[bad] = False
        first = self._table.where(bad.argmax())
        share = f"{bad.sum():,} of {len(bad):,} rows"
        require(self.keep.mean() >= 0.5, f"{first}: {reason}, as in {share}. Too few are left.")
        self._warnings.add(f"{share} are left out: {reason} (first at {first}).")


def read_market(
    table: Table,
    roles: Roles,
    features: list[str],
    warnings: Warnings,
    *,
    time_format: str | None,
    max_gap: float,
    needed_now: list[str] | None = None,
) -> Reading:
    """Check the rows and put them in time order.

    With `needed_now`, the table is one to act on: a row without an outcome yet needs only those features.
    """
    time = read_times(table, roles["time"], time_format)
    outcome = read_outcomes(table, roles)
    columns = {name: read_numbers(table.frame[name]) for name in features}
    asks = {roles[role]: read_numbers(table.frame[roles[role]]) for role in ASKS if role in roles}
    ids = pd.factorize(table.frame[roles["market"]])[0] if "market" in roles else pd.factorize(time)[0]

    usable = _RowFilter(table, warnings)
    usable.leave_out(time == MISSING, f"no time in '{roles['time']}'")
    usable.leave_out(ids < 0, f"no market in '{roles.get('market')}'")
    # Ends come from all rows, so that leaving one out never makes a market resolve sooner.
    end = _ends(table, roles, time, ids, usable.keep, time_format)
    usable.leave_out(_copies(table, roles, time, ids, usable.keep), "an exact copy of an earlier row")
    usable.leave_out(time >= end, "the market had already ended")
    outcome = _market_outcomes(table, roles, outcome, ids, usable.keep)
    if needed_now is None:
        cause = f"'{roles['outcome']}' is empty" if "outcome" in roles else "open or close is not a number"
        usable.leave_out(outcome == 0, f"no outcome, since {cause}")
    for name, values in asks.items():
        is_price = (values > 0) & (values < 1)
        usable.leave_out(~is_price, f"the ask in '{name}' is not a price strictly between 0 and 1")
    for name, values in columns.items():
        matters = (outcome != 0) | (name in (needed_now or ()))
        usable.leave_out(~(np.abs(values) < 1e30) & matters, f"'{name}' is empty, infinite or not a number")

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
    market = Market(time[rows], numbers, end[rows], outcome[rows], up_ask, down_ask, columns, max_gap)
    return Reading(market, roles, rows, time)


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
    keys = pd.DataFrame({"time": time, "market": ids})[keep]
    suspects = keys.index[keys.duplicated(keep=False)]
    copies = np.zeros(len(time), bool)
    copies[suspects] = table.frame.loc[suspects].astype(str).duplicated()
    clashes = keys.loc[suspects][~copies[suspects]].duplicated()
    if clashes.any():
        row = first_row(clashes)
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
            f"Down in others. If '{roles['market']}' is not the id of one market, set data.columns.market to null."
        )
    filled: Array = (up - down)[ids]
    return filled

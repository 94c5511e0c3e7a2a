"""From a user's table to a checked `Market`."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from litpolicy.datamodules.readers.cells import numbers
from litpolicy.datamodules.readers.files import column_key
from litpolicy.datamodules.readers.tables import Table, first_row
from litpolicy.datamodules.readers.times import MISSING, read_times
from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.messages import Warnings
from litpolicy.tasks.market.leaks import are_payouts
from litpolicy.tasks.market.market import ASSUMED_ASK, Array, Market

# For each role, the names that are tried in turn.
ROLES = {
    "time": ("time", "timestamp", "datetime", "date_time", "ts", "time_utc", "timestamp_utc", "open_time", "date"),
    "outcome": ("outcome", "resolution", "winner", "result", "label"),
    "up_ask": ("up_ask", "ask_up", "up_best_ask", "best_ask_up", "yes_ask", "up_price", "price_up", "yes_price"),
    "down_ask": (
        "down_ask",
        "ask_down",
        "down_best_ask",
        "best_ask_down",
        "no_ask",
        "down_price",
        "price_down",
        "no_price",
    ),
    "market": ("market_id", "market", "condition_id", "market_slug", "slug"),
    "end": ("end_time", "resolution_time", "resolved_at", "end_timestamp", "end_date", "expiry"),
    "split": ("split",),
    **{name: (name,) for name in ("open", "high", "low", "close", "volume")},
}
BAR = ("open", "high", "low", "close", "volume")
OUTCOMES = {
    **dict.fromkeys(("up", "yes", "true", "1", "1.0", "+1"), 1),
    **dict.fromkeys(("down", "no", "false", "0", "0.0", "-1", "-1.0"), -1),
}


@dataclass(frozen=True)
class Reading:
    """A market, and how it was found in its table."""

    market: Market
    roles: dict[str, str]  # role -> column
    rows: Array  # each market row's row in the table
    time: Array  # of every row of the table, those left out included


def find_roles(table: Table, given: dict[str, str | None]) -> dict[str, str]:
    """The column that plays each role: as mapped, or else found by name. A role mapped to null has none."""
    unknown = set(given) - set(ROLES)
    require(not unknown, f"data.columns has no role {listing(sorted(unknown))}. The roles are: {listing(ROLES)}.")
    roles = {role: column_key(name) for role, name in given.items() if name is not None}
    need_columns(table, list(roles.values()), "data.columns names")
    for role, names in ROLES.items():
        found = [name for name in names if name in table.frame.columns and name not in roles.values()]
        if found and role not in given:
            roles[role] = found[0]
    has = f"It has: {listing(table.frame.columns)}."
    has += " For logged episodes, use iql_logs.yaml." if {"action", "reward"} & set(table.frame.columns) else ""
    require("time" in roles, f"{table.name} has no time column; name it with data.columns.time. {has}")
    require(
        "outcome" in roles or {"open", "close"} <= set(roles),
        f"{table.name} has no outcome column, nor open and close; name it with data.columns.outcome. {has}",
    )
    require(
        ("up_ask" in roles) == ("down_ask" in roles),
        f"{table.name} has an ask for one side only; set data.columns.up_ask and data.columns.down_ask. {has}",
    )
    return roles


def need_columns(table: Table, names: list[str], who: str) -> None:
    """Refuse a table that lacks any of these columns."""
    missing = [name for name in names if name not in table.frame.columns]
    require(not missing, f"{table.name} lacks {listing(missing)}, which {who}. It has: {listing(table.frame.columns)}.")


def find_features(table: Table, roles: dict[str, str], warnings: Warnings) -> list[str]:
    """Every column of numbers that has no other role."""
    taken = {column for role, column in roles.items() if role not in BAR} | set(ROLES["time"])
    others = [name for name in table.frame.columns if name not in taken]
    numeric = [name for name in others if np.isfinite(numbers(table.frame[name])).mean() >= 0.5]
    if unused := [name for name in others if name not in numeric]:
        warnings.add(f"Columns that are mostly text or empty are not used as features: {listing(unused)}.")
    return numeric


def drop_payouts(table: Table, roles: dict[str, str], warnings: Warnings) -> dict[str, str]:
    """The roles without asks that are really payouts."""
    if "up_ask" in roles:
        up = roles["up_ask"]
        down = roles["down_ask"]
        if are_payouts(numbers(table.frame[up]), numbers(table.frame[down]), _outcomes(table, roles)):
            warnings.add(f"'{up}' and '{down}' hold each market's payout, not a quote, so they are not used.")
            return {role: column for role, column in roles.items() if role not in ("up_ask", "down_ask")}
    return roles


def read_market(
    table: Table,
    roles: dict[str, str],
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
    outcome = _outcomes(table, roles)
    columns = {name: numbers(table.frame[name]) for name in features}
    asks = {roles[role]: numbers(table.frame[roles[role]]) for role in ("up_ask", "down_ask") if role in roles}
    ids = pd.factorize(table.frame[roles["market"]])[0] if "market" in roles else pd.factorize(time)[0]
    keep = np.ones(len(time), bool)

    def leave_out(bad: Array, reason: str) -> None:
        if not (bad := bad & keep).any():
            return
        first = table.where(int(bad.argmax()))
        keep[bad] = False
        require(keep.mean() >= 0.5, f"{first}: {reason}, as in {bad.sum():,} of {len(bad):,} rows. Too few are left.")
        warnings.add(f"{bad.sum():,} of {len(bad):,} rows are left out: {reason} (first at {first}).")

    leave_out(time == MISSING, f"no time in '{roles['time']}'")
    leave_out(ids < 0, f"no market in '{roles.get('market')}'")
    # Ends come from all rows, so that leaving one out never makes a market resolve sooner.
    end = _ends(table, roles, time, ids, keep, time_format)
    leave_out(_repeats(table, roles, time, ids, keep), "an exact copy of an earlier row")
    leave_out(time >= end, "the market had already ended")
    outcome = _market_outcomes(table, roles, outcome, ids, keep)
    if needed_now is None:
        source = f"'{roles['outcome']}' is empty" if "outcome" in roles else "open or close is not a number"
        leave_out(outcome == 0, f"no outcome, since {source}")
    for name, values in asks.items():
        leave_out(~((values > 0) & (values < 1)), f"the ask in '{name}' is not a price strictly between 0 and 1")
    for name, values in columns.items():
        matters = (outcome != 0) | (name in (needed_now or ()))
        leave_out(~(np.abs(values) < 1e30) & matters, f"'{name}' is empty, infinite or not a number")

    rows = np.flatnonzero(keep)
    rows = rows[np.lexsort((end[rows], time[rows]))]
    by_end = np.lexsort((ids[rows], end[rows]))
    market = np.empty(len(rows), np.int64)
    market[by_end] = pd.factorize(ids[rows][by_end])[0]
    columns.update(asks)
    for name in columns:
        columns[name] = columns[name][rows]
    up_ask, down_ask = [columns[name] for name in asks] or [np.full(len(rows), ASSUMED_ASK)] * 2
    return Reading(
        Market(time[rows], market, end[rows], outcome[rows], up_ask, down_ask, columns, max_gap), roles, rows, time
    )


def _outcomes(table: Table, roles: dict[str, str]) -> Array:
    """+1 for Up, -1 for Down, 0 where the row does not say."""
    if "outcome" not in roles:
        move = numbers(table.frame[roles["close"]]) - numbers(table.frame[roles["open"]])
        return np.where(np.isfinite(move), np.where(move >= 0, 1, -1), 0).astype(np.int8)
    codes, values = pd.factorize(table.frame[roles["outcome"]])
    words = [str(value).strip().lower() for value in values]
    for code, word in enumerate(words):
        if word and word not in OUTCOMES:
            raise UsageError(
                f"{table.where(int(np.argmax(codes == code)))}: unknown outcome '{brief(values[code], 40)}' in column "
                f"'{roles['outcome']}'. Use up/down, yes/no, true/false or 1/0, or leave it empty."
            )
    require(
        not ({"0", "0.0"} & set(words) and {"-1", "-1.0"} & set(words)),
        f"{table.name}: column '{roles['outcome']}' has both 0 and -1 as outcomes. Use one of them for Down.",
    )
    outcome: Array = np.array([OUTCOMES.get(word, 0) for word in words] + [0], np.int8)[codes]
    return outcome


def _ends(table: Table, roles: dict[str, str], time: Array, ids: Array, keep: Array, time_format: str | None) -> Array:
    """When each row's market resolves: as stated, or else just after its last row."""
    last, stated = np.full((2, ids.max() + 2), MISSING)
    np.maximum.at(last, ids[keep], time[keep] + 1)
    if "end" in roles:
        np.maximum.at(stated, ids[keep], read_times(table, roles["end"], time_format)[keep])
    end: Array = np.where(stated == MISSING, last, stated)[ids]
    return end


def _repeats(table: Table, roles: dict[str, str], time: Array, ids: Array, keep: Array) -> Array:
    """Rows that copy an earlier one. Rows that differ at one time in one market are refused."""
    keys = pd.DataFrame({"time": time, "market": ids})[keep]
    repeats = np.zeros(len(time), bool)
    suspects = keys.index[keys.duplicated(keep=False)]
    repeats[suspects] = table.frame.loc[suspects].astype(str).duplicated()
    clashes = keys.loc[suspects][~repeats[suspects]].duplicated()
    if clashes.any():
        row = first_row(clashes)
        raise UsageError(
            f"{table.where(row)}: duplicate time {pd.Timestamp(time[row])} in column '{roles['time']}', with other "
            "values than its first row. Keep one, or name the right columns with data.columns.time and .market."
        )
    return repeats


def _market_outcomes(table: Table, roles: dict[str, str], outcome: Array, ids: Array, keep: Array) -> Array:
    """Each row's outcome, taken from whichever rows of its market state one."""
    up, down = np.zeros((2, ids.max() + 2), np.int8)
    up[ids[keep & (outcome > 0)]] = 1
    down[ids[keep & (outcome < 0)]] = 1
    if (torn := keep & ((up & down)[ids] > 0)).any():
        row = int(torn.argmax())
        raise UsageError(
            f"{table.where(row)}: market '{brief(table.frame[roles['market']][row], 40)}' ends Up in some rows and "
            f"Down in others. If '{roles['market']}' is not the id of one market, set data.columns.market to null."
        )
    filled: Array = (up - down)[ids]
    return filled

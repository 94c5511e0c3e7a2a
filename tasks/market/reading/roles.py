"""Find what each column of a market table is for."""

import numpy as np
import pandas as pd

from litpolicy.data.readers.cells import is_mostly_numbers, read_numbers
from litpolicy.data.readers.tables import Table
from litpolicy.data.readers.times import holds_dates, holds_times_of_day
from litpolicy.data.roles import RoleFinder, require_role
from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Array
from litpolicy.tasks.market.market import are_payouts

Roles = dict[str, str]  # role -> column
ASKS = ("up_ask", "down_ask")
BAR = ("open", "high", "low", "close", "volume")
ASSET_NAMES = ("asset", "symbol", "ticker")
# For each role, the names that are tried in turn.
ROLES = {
    "time": ("time", "timestamp", "datetime", "date_time", "ts", "time_utc", "timestamp_utc", "open_time", "date"),
    "date": (),  # found only where the time is a time of day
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
    **{name: (name,) for name in BAR},
}
# Where a table has neither an outcome nor a plain open and close, a bar's columns are found by a word in their names.
BAR_WORDS = {
    "open": ("open",),
    "high": ("high",),
    "low": ("low",),
    "close": ("close", "last", "price"),
    "volume": ("volume", "vol"),
}
_NOT_A_BARS_OWN = {"adj", "adjusted", "prev", "previous", "time", "date", "interest"}
OUTCOMES = {
    **dict.fromkeys(("up", "yes", "true", "1", "1.0", "+1"), 1),
    **dict.fromkeys(("down", "no", "false", "0", "0.0", "-1", "-1.0"), -1),
}


def find_roles(table: Table, given: dict[str, str | None]) -> Roles:
    """Find the column that plays each role: as mapped, or else by its name. A role mapped to null has none."""
    columns = table.frame.columns
    finder = RoleFinder(ROLES, given)
    finder.check(table)
    roles = finder.find(columns)
    roles = time_roles(table, roles, given) | roles
    if "outcome" not in roles and not ("open" in roles and "close" in roles):
        roles |= bar_roles(table, roles, given)

    hint = "For logged episodes, use iql_logs.yaml." if "action" in columns or "reward" in columns else ""
    if not hint and "close" in roles and "time" in roles:
        hint = "To hold positions on closes alone, use positions.yaml."
    require_role(table, "time", "time" in roles, hint=hint)
    require(
        "outcome" in roles or ("open" in roles and "close" in roles),
        f"{table.name} has no outcome column, nor open and close; name data.columns.open and .close, or "
        f"data.columns.outcome. It has: {listing(columns)}. {hint}".strip(),
    )
    return roles


def time_roles(table: Table, roles: Roles, given: dict[str, str | None]) -> Roles:
    """Find by their cells a time whose name is not known, and the date that belongs to a time of day."""
    frame = table.frame
    free = free_columns(table, roles)
    dates = (
        name for name in sorted(free, key=lambda name: name != "date") if name == "date" or holds_dates(frame[name])
    )
    if "time" not in roles:
        time = None if "time" in given else next(dates, None)
        return {} if time is None else {"time": time}
    if "date" in given or not holds_times_of_day(frame[roles["time"]], as_numbers="market" not in roles):
        return {}
    date = next(dates, None)
    return {} if date is None else {"date": date}


def bar_roles(table: Table, roles: Roles, given: dict[str, str | None]) -> Roles:
    """Find a bar's columns by a word, as in `Close/Last`, `AAPL.Open` or `Vol.`, where just one column has it."""
    free = {name: set(name.split("_")) for name in free_columns(table, roles)}
    free = {name: words for name, words in free.items() if not words & _NOT_A_BARS_OWN}
    found: Roles = {}
    for role, words in BAR_WORDS.items():
        matches = ([name for name in free if word in free[name]] for word in words)
        names = next(filter(None, matches), [])
        if len(names) == 1 and role not in roles and role not in given:
            found[role] = names[0]
            del free[names[0]]
    return found


def free_columns(table: Table, roles: Roles) -> list[str]:
    """List the columns that have no role."""
    return [name for name in table.frame.columns if name not in roles.values()]


def find_features(table: Table, roles: Roles) -> list[str]:
    """List every column of numbers that has no other role."""
    taken = {column for role, column in roles.items() if role not in BAR} | set(ROLES["time"])
    others = [name for name in table.frame.columns if name not in taken]
    return [name for name in others if is_mostly_numbers(table.frame[name])]


def drop_payouts(table: Table, roles: Roles, warnings: Warnings) -> Roles:
    """Return the roles without the asks, if those are really payouts."""
    if "up_ask" not in roles:
        return roles
    up = roles["up_ask"]
    down = roles["down_ask"]
    if not are_payouts(read_numbers(table.frame[up]), read_numbers(table.frame[down]), read_outcomes(table, roles)):
        return roles
    warnings.add(f"'{up}' and '{down}' hold each market's payout, not a quote, so they are not used.")
    return {role: column for role, column in roles.items() if role not in ASKS}


def read_outcomes(table: Table, roles: Roles) -> Array:
    """Read each row's outcome: +1 for Up, -1 for Down, and 0 where the row does not say."""
    if "outcome" not in roles:
        move = read_numbers(table.frame[roles["close"]]) - read_numbers(table.frame[roles["open"]])
        direction = np.where(move >= 0, 1, -1)
        return np.where(np.isfinite(move), direction, 0).astype(np.int8)
    column = roles["outcome"]
    codes, values = pd.factorize(table.frame[column])
    words = [str(value).strip().lower() for value in values]
    for code, word in enumerate(words):
        if word and word not in OUTCOMES:
            raise UsageError(
                f"{table.where(np.argmax(codes == code))}: unknown outcome '{brief(values[code], 40)}' in column "
                f"'{column}'. Use up/down, yes/no, true/false or 1/0, or leave it empty."
            )
    has_zero = "0" in words or "0.0" in words
    has_minus_one = "-1" in words or "-1.0" in words
    require(
        not (has_zero and has_minus_one),
        f"{table.name}: column '{column}' has both 0 and -1 as outcomes. Use one of them for Down.",
    )
    by_code = [OUTCOMES.get(word, 0) for word in words]
    outcome: Array = np.array([*by_code, 0], np.int8)[codes]  # an empty cell's code is -1
    return outcome

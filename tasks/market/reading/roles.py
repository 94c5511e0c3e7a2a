"""Find what each column of a market table is for."""

import unicodedata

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

from .asks import read_asks
from .headerless import find_bars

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
BAR_LETTERS = {role: role[0] for role in BAR}  # as many APIs name them
EPOCH_NAMES = ("t", "start")  # these are times only if their numbers could be
EARLIEST_EPOCH = 1e8  # seconds, in 1973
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

    has_outcomes = "outcome" in roles or ("open" in roles and "close" in roles)
    if has_outcomes and "time" in roles:
        return roles

    is_a_log = "action" in columns or "reward" in columns
    hint = "For logged episodes, use iql_logs.yaml." if is_a_log else suggest_flags(table, roles, "outcome")
    require_role(table, "time", "time" in roles, hint=hint)
    price = None if is_a_log or "up_ask" in roles else _only_price(table, roles)
    if price is not None and not hint:
        raise UsageError(
            f"{table.name} is a history of one price, with no outcome to bet on. It has: {listing(columns)}. Add the "
            "columns outcome, up_ask and down_ask, or a bar's open and close. To hold positions on this price, use "
            f"--config positions.yaml{'' if 'close' in roles else f' --data.columns.close {price}'}"
        )
    if not hint and "close" in roles:
        hint = "To hold positions on closes alone, use positions.yaml."
    raise UsageError(
        f"{table.name} has no outcome column, nor open and close; name data.columns.open and .close, or "
        f"data.columns.outcome. It has: {listing(columns)}. {hint}".strip()
    )


def suggest_flags(table: Table, roles: Roles, needed: str) -> str:
    """Write the flags that would probably give a table its time and the `needed` role: `outcome` or `close`."""
    frame = table.frame
    free = free_columns(table, roles)
    likely: Roles = {}
    if "time" not in roles:
        likely |= _if_single("time", [name for name in free if _holds_epochs(frame[name])])
    if needed == "outcome" and "outcome" not in roles and not ("open" in roles and "close" in roles):
        likely |= _if_single("outcome", [name for name in free if _holds_outcomes(frame[name])])
    if not {"outcome", "close"} & {*roles, *likely}:
        bars = find_bars(table, free)
        price = _only_price(table, roles | likely) if needed == "close" else None
        likely |= bars.roles if bars else {"close": price} if price else {}
    flags = " ".join(f"--data.columns.{role} {column}" for role, column in likely.items())
    return f"These flags would probably read it: {flags}" if flags else ""


def _if_single(role: str, names: list[str]) -> Roles:
    return {role: names[0]} if len(names) == 1 else {}


def _only_price(table: Table, roles: Roles) -> str | None:
    """Find the column of a table that has no other numbers beside its time, if those could be prices."""
    names = find_features(table, roles)
    return names[0] if len(names) == 1 and np.mean(read_numbers(table.frame[names[0]]) > 0) > 0.9 else None


def _holds_epochs(cells: pd.Series) -> bool:
    """Whether a column's numbers could be times since 1970 that lie within a few decades."""
    numbers = read_numbers(cells)
    numbers = numbers[np.isfinite(numbers)]
    return bool(2 * len(numbers) > len(cells) and np.mean(numbers > max(EARLIEST_EPOCH, numbers.max() / 3)) > 0.99)


def _holds_outcomes(cells: pd.Series) -> bool:
    return {OUTCOMES.get(str(cell).strip().lower()) for cell in cells.dropna().unique()[:20]} == {1, -1}


def time_roles(table: Table, roles: Roles, given: dict[str, str | None]) -> Roles:
    """Find by their cells a time whose name is not known, and the date that belongs to a time of day."""
    frame = table.frame
    free = free_columns(table, roles)
    dates = (
        name for name in sorted(free, key=lambda name: name != "date") if name == "date" or holds_dates(frame[name])
    )
    if "time" not in roles:
        epochs = (name for name in EPOCH_NAMES if name in free and _holds_epochs(frame[name]))
        time = None if "time" in given else next(dates, None) or next(epochs, None)
        return {} if time is None else {"time": time}
    if "date" in given or not holds_times_of_day(frame[roles["time"]], as_numbers="market" not in roles):
        return {}
    date = next(dates, None)
    return {} if date is None else {"date": date}


def bar_roles(table: Table, roles: Roles, given: dict[str, str | None]) -> Roles:
    """Find a bar's columns by a word, as in `Close/Last`, `AAPL.Open` or `Vol.`, where just one column has it.

    Or else they are found by their first letters.
    """
    free = {name: set(name.split("_")) for name in free_columns(table, roles)}
    free = {name: words for name, words in free.items() if not words & _NOT_A_BARS_OWN}
    found: Roles = {}
    for role, words in BAR_WORDS.items():
        matches = ([name for name in free if word in free[name]] for word in words)
        names = next(filter(None, matches), [])
        if len(names) == 1 and role not in roles and role not in given:
            found[role] = names[0]
            del free[names[0]]
    if "close" not in found and {"o", "h", "l", "c"} <= set(free):
        letters = {role: name for role, name in BAR_LETTERS.items() if name in free}
        found |= {role: name for role, name in letters.items() if role not in roles and role not in given}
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
    asks = read_asks(table, up, down)
    if not are_payouts(asks[up], asks[down], read_outcomes(table, roles)):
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
    words = [unicodedata.normalize("NFKC", str(value)).strip().lower() for value in values]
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

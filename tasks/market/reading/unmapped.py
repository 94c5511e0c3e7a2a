"""Find a market's end and its asks under names that `ROLES` does not list, since a table without them misleads."""

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from litpolicy.data.readers.cells import is_mostly_numbers, read_numbers
from litpolicy.data.readers.tables import Table
from litpolicy.data.readers.times import MISSING, holds_dates, read_times
from litpolicy.errors import UsageError, listing, require
from litpolicy.runtime.types import Array

from .asks import are_cents
from .roles import ASKS, ROLES, Roles, free_columns
from .table import MarketReading

SAMPLED_ROWS = 1000
# What a column of ends may be called, with the most telling first. A name is matched as one word: `endDate` too.
END_NAMES = ("resol", "settle", r"(^|_|market|window|event)end", "clos", "expir", "matur", "deadline")
_OTHER_ZONE = {"local", "utc", "gmt", "et", "est", "edt", "cet", "jst", "ist"}
_SIDES = {"up_ask": {"up", "yes"}, "down_ask": {"down", "no"}}
_ASK_WORDS = {"ask", "asks", "offer"}
_PRICE_WORDS = {"price", "prices", "px", "quote", "cost", "odds", "mid", "bid", "cents", "dollars"}
_NOT_A_QUOTE = {"size", "sizes", "qty", "quantity", "volume", "vol", "depth", "count", "amount", "liquidity"}
_NOT_A_QUOTE |= {"spread", "imbalance", "ratio", "change", "prev", "previous", "lag"}
_WORD = re.compile(r"(?:best|yes|up|down|no(?=ask|bid|price))(?=best|ask|bid|price)|ask(?=up|down|yes|no|price)|[a-z]+")


# The end


def later_times(table: Table, roles: Roles, time_format: str | None) -> list[str]:
    """List the columns without a role that hold a time after each row's own, and could thus be its market's end."""
    step = max(1, len(table.frame) // SAMPLED_ROWS)
    sample = replace(table, frame=table.frame.iloc[::step])
    time = _times_if_any(sample, roles["time"], time_format, roles.get("date"))
    return [name for name in free_columns(table, roles) if _is_later(sample, name, time, time_format)]


def _is_later(table: Table, name: str, time: Array, time_format: str | None) -> bool:
    cells = table.frame[name]
    are_dates = holds_dates(cells)
    if not are_dates and not is_mostly_numbers(cells):
        return False
    if set(name.split("_")) & _OTHER_ZONE and not named_end([name]):
        return False
    other = _times_if_any(table, name, time_format)
    known = (time != MISSING) & (other != MISSING)
    if known.sum() < 2:
        return False
    wait = other[known].astype(np.float64) - time[known]
    # A price can be read as a time too, and so can the moment of a download. Neither keeps pace with the rows.
    keeps_pace = wait.std() < 0.2 * time[known].std() and (are_dates or np.median(wait) < np.ptp(time[known]))
    return bool(np.mean(wait > 0) > 0.5 and (keeps_pace or (are_dates and named_end([name]))))


def _times_if_any(table: Table, column: str, time_format: str | None, date_column: str | None = None) -> Array:
    """Read a column as times. If it holds none, all are missing."""
    try:
        return read_times(table, column, time_format, date_column)
    except UsageError:
        return np.full(len(table.frame), MISSING)


def named_end(names: Collection[str]) -> str | None:
    """Choose the column whose name says most clearly that it is an end."""
    return next((name for pattern in END_NAMES for name in names if re.search(pattern, name)), None)


def hides_outcomes(table: Table, reading: MarketReading, column: str, time_format: str | None) -> bool:
    """Whether the policy would see outcomes later than it does, if this column were the markets' end."""
    market = reading.market
    end = _times_if_any(table, column, time_format)[reading.rows]
    return bool(np.mean(np.searchsorted(market.time, end) > market.paid_at) > 0.01)


# The asks


def with_asks(table: Table, roles: Roles, given: Collection[str]) -> Roles:
    """Find asks by their words, as in `yes_ask_dollars`. They take the place of columns that are only prices."""
    wanted = [role for role in ASKS if role not in given and not _words(roles.get(role, "")) & _ASK_WORDS]
    quotes = _quotes(table, roles, _ASK_WORDS)
    sides = {role: [name for name in quotes if _words(name) & _SIDES[role]] for role in wanted}
    shares = {role: [name for name in names if _are_between(table, name, 0, 1)] for role, names in sides.items()}
    found = {role: names[0] for role, names in shares.items() if len(names) == 1}
    if not found and [len(names) for names in sides.values()] == [1, 1]:
        pair = {role: names[0] for role, names in sides.items()}
        found = pair if are_cents(table, *pair.values()) else {}
    return roles | found


def refuse_unread_quotes(table: Table, roles: Roles, given: Collection[str], payouts: Collection[str]) -> None:
    """Refuse to assume an ask, or to take a price for it, while another column looks more like one."""
    if any(role in given or _words(roles.get(role, "")) & _ASK_WORDS for role in ASKS):
        return
    sides = _SIDES["up_ask"] | _SIDES["down_ask"]
    has_no_price = "outcome" in roles and "up_ask" not in roles  # beside bars, an ask or a price is the asset's own
    names = _quotes(table, roles, _ASK_WORDS | _PRICE_WORDS if has_no_price else _ASK_WORDS)
    quotes = [name for name in names if _words(name) & sides and _are_between(table, name, 0, 100)]
    if has_no_price:
        quotes += [name for name in names if _words(name) & _ASK_WORDS and _are_between(table, name, 0, 1)]
    quotes = [name for name in dict.fromkeys(quotes) if name not in payouts]
    require(
        not quotes,
        f"{table.name}: {listing(quotes, 4)} may hold what a share costs. Set data.columns.up_ask and .down_ask to "
        "columns of prices between 0 and 1, or both to null to assume an ask.",
    )


def _quotes(table: Table, roles: Roles, words: set[str]) -> list[str]:
    """List the columns of numbers that have no role, and one of these words in their names."""
    names = [name for name in free_columns(table, roles) if name not in ROLES["time"]]
    names = [name for name in names if _words(name) & words and not _words(name) & _NOT_A_QUOTE]
    return [name for name in names if is_mostly_numbers(table.frame[name])]


def _words(name: str) -> set[str]:
    """Split a column's name, also where it was written as `yesAsk`."""
    return set(_WORD.findall(name))


def _are_between(table: Table, name: str, low: float, high: float) -> bool:
    values = read_numbers(table.frame[name])
    return bool(np.mean((values > low) & (values < high)) > 0.5)

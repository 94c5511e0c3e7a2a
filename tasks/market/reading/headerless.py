"""Name the columns of bars that have no header, as MetaTrader 4 saves them and as exchanges' APIs return them."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from litpolicy.data.readers.cells import read_numbers
from litpolicy.data.readers.files import FileOptions
from litpolicy.data.readers.tables import Table, numbered_names
from litpolicy.data.readers.times import holds_times_of_day, read_times
from litpolicy.errors import listing, require
from litpolicy.runtime.types import Array

PRICES = ("open", "high", "low", "close")
# The names that Binance's files with a header have.
KLINE = ("open_time", *PRICES, "volume", "close_time", "quote_volume", "count")
KLINE_END = ("taker_buy_volume", "taker_buy_quote_volume", "ignore")
KRAKEN = ("time", *PRICES, "vwap", "volume", "count")
AGREEING_SHARE = 0.95  # of the bars, whose high and low must enclose the other prices


class BarColumns(NamedTuple):
    """Four adjacent columns that hold bars. Unless `is_certain`, the open and the close may be the other way round."""

    roles: dict[str, str]
    is_certain: bool


def with_bar_names(
    table: Table, wanted: Collection[str | None], time_format: str | None, options: FileOptions
) -> Table:
    """Name the columns of a table without a header, if they are a time followed by four prices.

    Exchanges order the prices differently, so each is found by its values. A table is left alone where any `wanted`
    column is already in it, as `column_1` is once the user has mapped it.
    """
    table = _with_lists_as_columns(table, options)
    columns = list(table.frame.columns.drop("split", errors="ignore"))
    if columns != numbered_names(len(columns)) or set(columns) & set(wanted) or len(columns) < 5:
        return table
    has_clock = len(columns) > 5 and holds_times_of_day(table.frame[columns[1]], as_numbers=False)
    times = ["date", "time"] if has_clock else ["time"]
    others = columns[len(times) :]
    if find_bars(table, others[:5]) is None:
        return table
    time = read_times(table, columns[len(times) - 1], time_format, columns[0] if has_clock else None)
    bars = find_bars(table, others[:5], np.argsort(time))
    assert bars is not None
    renamed = dict(zip(columns, times, strict=False)) | {column: role for role, column in bars.roles.items()}
    is_usual = [renamed.get(column) for column in others[:4]] == list(PRICES)
    flags = " ".join(f"--data.columns.{role} {column}" for column, role in renamed.items())
    require(
        bars.is_certain or is_usual,
        f"{table.name} has no header, and its prices do not show which of {bars.roles['open']} and "
        f"{bars.roles['close']} is the open. If it is the first, add: {flags}",
    )
    rest = columns[max(map(columns.index, renamed)) + 1 :]
    renamed |= dict.fromkeys(rest[:1], "volume")
    if is_usual and not has_clock:
        renamed |= zip(columns, _exchanges_names(table.frame[columns]), strict=False)
    options.warnings.add(
        f"{table.name} has no header, so its columns are taken to be {listing(renamed.values())}. To choose, map "
        "column_1, column_2 and so on with data.columns."
    )
    return replace(table, frame=table.frame.rename(columns=renamed))


def find_bars(table: Table, columns: list[str], order: Array | slice = slice(None)) -> BarColumns | None:
    """Find the first four adjacent columns that hold a bar's prices. `order` sorts the rows by time."""
    for start in range(len(columns) - 3):
        names = columns[start : start + 4]
        prices = np.stack([read_numbers(table.frame[name]) for name in names], axis=1)[order]
        extremes = _high_and_low(prices)
        if extremes is not None:
            places, is_certain = _places(prices, *extremes)
            return BarColumns({places[place]: name for place, name in enumerate(names)}, is_certain)
    return None


def _with_lists_as_columns(table: Table, options: FileOptions) -> Table:
    """Spread a single row such as `{"t": […], "o": […], "s": "ok"}`, whose lists are equally long."""
    if len(table.frame) != 1:
        return table
    lists = {str(name): cell for name, cell in table.frame.iloc[0].items() if isinstance(cell, list) and cell}
    if len(lists) < 2 or len(set(map(len, lists.values()))) != 1:
        return table
    constants = {str(name): cell for name, cell in table.frame.iloc[0].items() if isinstance(cell, str)}
    return Table.of(pd.DataFrame(lists | constants), table.name, options)


def _exchanges_names(frame: pd.DataFrame) -> tuple[str, ...]:
    """Name all the columns of Binance's or Kraken's bars. The latter have a mean price before the volume."""
    width = frame.notna().any().sum()
    if width == len(KLINE + KLINE_END):
        return KLINE + KLINE_END
    if width != len(KRAKEN):
        return ()
    high, low, sixth = (read_numbers(frame.iloc[:, place]) for place in (2, 3, 5))
    is_within = (low <= sixth) & (sixth <= high)
    return KRAKEN if is_within.any() and np.mean(is_within | (sixth == 0)) >= AGREEING_SHARE else ()


def _high_and_low(prices: Array) -> tuple[int, int] | None:
    """Find which of four columns are the highest and the lowest in nearly every row."""
    prices = prices[np.isfinite(prices).all(axis=1)]
    if not len(prices):
        return None
    highest = (prices == prices.max(axis=1, keepdims=True)).mean(axis=0)
    lowest = (prices == prices.min(axis=1, keepdims=True)).mean(axis=0)
    high = int(highest.argmax())
    low = int(lowest.argmax())
    # In a row of asks and other features, too, one column may always be the largest.
    is_one_price = np.median(prices[:, high]) <= 2 * np.median(prices[:, low])
    return (high, low) if high != low and is_one_price and min(highest[high], lowest[low]) >= AGREEING_SHARE else None


def _places(prices: Array, high: int, low: int) -> tuple[dict[int, str], bool]:
    """Name four columns of prices in time order, and tell if that is certain. A bar opens near the close before it."""
    prices = prices[np.isfinite(prices).all(axis=1)]
    first, second = (position for position in range(4) if position not in (high, low))
    jumps_if_first_opens = np.abs(prices[1:, first] - prices[:-1, second])
    jumps_if_second_opens = np.abs(prices[1:, second] - prices[:-1, first])
    votes = np.sign(jumps_if_second_opens - jumps_if_first_opens)
    smaller, larger = sorted([jumps_if_first_opens.sum(), jumps_if_second_opens.sum()])
    is_clear = smaller < larger / 10
    is_certain = bool(is_clear or abs(votes.sum()) > 4 * np.sqrt(np.count_nonzero(votes)))
    second_opens = jumps_if_second_opens.sum() == smaller if is_clear else votes.sum() < 0
    if is_certain and second_opens:
        first, second = second, first
    return {first: "open", high: "high", low: "low", second: "close"}, is_certain

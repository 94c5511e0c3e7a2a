"""Name the columns of bars that were saved without a header, as Binance and MetaTrader 4 save them."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from litpolicy.data.readers.cells import read_numbers
from litpolicy.data.readers.files import FileOptions
from litpolicy.data.readers.tables import Table, numbered_names
from litpolicy.data.readers.times import holds_times_of_day, read_times
from litpolicy.errors import listing
from litpolicy.runtime.types import Array

# The names that Binance's files with a header have.
KLINE = ("open_time", "open", "high", "low", "close", "volume", "close_time", "quote_volume", "count")
KLINE_END = ("taker_buy_volume", "taker_buy_quote_volume", "ignore")
AGREEING_SHARE = 0.95  # of the bars, whose high and low must enclose the other prices


def with_bar_names(
    table: Table, wanted: Collection[str | None], time_format: str | None, options: FileOptions
) -> Table:
    """Name the columns of a table without a header, if they are a time followed by four prices.

    A table is left alone where any `wanted` column is already in it, as `column_1` is once the user has mapped it.
    """
    columns = list(table.frame.columns.drop("split", errors="ignore"))
    if columns != numbered_names(len(columns)) or set(columns) & set(wanted) or len(columns) < 5:
        return table
    has_clock = len(columns) > 5 and holds_times_of_day(table.frame[columns[1]], as_numbers=False)
    times = ["date", "time"] if has_clock else ["time"]
    prices = np.stack([read_numbers(table.frame[name]) for name in columns[len(times) :][:4]], axis=1)
    extremes = _high_and_low(prices)
    if extremes is None:
        return table
    time = read_times(table, columns[len(times) - 1], time_format, columns[0] if has_clock else None)
    names = [*times, *_price_names(prices[np.argsort(time)], *extremes), "volume"]
    if table.frame[columns].notna().any().sum() == len(KLINE + KLINE_END) and tuple(names[1:]) == KLINE[1:6]:
        names = [*KLINE, *KLINE_END]
    renamed = dict(zip(columns, names, strict=False))
    options.warnings.add(
        f"{table.name} has no header, so its columns are taken to be {listing(renamed.values())}. To choose, map "
        "column_1, column_2 and so on with data.columns."
    )
    return replace(table, frame=table.frame.rename(columns=renamed))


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


def _price_names(prices: Array, high: int, low: int) -> list[str]:
    """Name four columns of prices, whose rows are in time order. A bar opens near the close before it."""
    first, second = (position for position in range(4) if position not in (high, low))
    jumps_if_first_opens = np.nansum(np.abs(prices[1:, first] - prices[:-1, second]))
    jumps_if_second_opens = np.nansum(np.abs(prices[1:, second] - prices[:-1, first]))
    if jumps_if_second_opens < jumps_if_first_opens:
        first, second = second, first
    names = {first: "open", high: "high", low: "low", second: "close"}
    return [names[position] for position in range(4)]

"""Turn a user's table of bars into a checked `Panel`."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from litpolicy.data.readers.cells import read_numbers
from litpolicy.data.readers.files import FileOptions, column_key
from litpolicy.data.readers.tables import Table, read_table
from litpolicy.data.readers.times import MISSING, read_times
from litpolicy.data.roles import RoleFinder, require_role
from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.types import Array, Json
from litpolicy.tasks.market.reading import roles as market_roles
from litpolicy.tasks.market.reading.headerless import with_bar_names
from litpolicy.tasks.market.reading.roles import Roles
from litpolicy.tasks.market.reading.rows import (
    RowFilter,
    TableReading,
    other_column,
    read_features,
    repeated_rows,
    separating_column,
)
from litpolicy.tasks.market.reading.symbols import FILES, hidden_symbols
from litpolicy.tasks.market.series.calendar import Closure

from .panel import Panel
from .settings import PositionSettings

ROLES = {role: market_roles.ROLES[role] for role in ("time", "date", "split", *market_roles.BAR)}
ADJUSTED = ("adj_close", "adjclose", "adjusted_close", "adjustedclose", "close_adj", "closeadj", "adjusted")
ROLES["close"] = (*ADJUSTED, "close")  # a holder gets the dividends, and no split hurts
ROLES["asset"] = market_roles.ASSET_NAMES
NO_ASSET = -1
_LONG_FORM = (
    "A panel has one row for each asset and time. Reshape a table with columns for each asset first, as pandas' melt "
    "and stack do."
)


@dataclass(frozen=True)
class PanelReading(TableReading):
    """A panel, and how it was found in its table."""

    panel: Panel
    symbols: Array  # the asset's name for every row of the table; empty where it has none

    def identify(self, rows: Array) -> Json:
        """Make the columns `row`, `time` and, for a table that has one, `asset`, for some of the table's rows."""
        columns = {"row": rows, "time": pd.to_datetime(self.time[rows].view("datetime64[ns]"), utc=True)}
        return columns | ({"asset": self.symbols[rows]} if "asset" in self.roles else {})


def read_bars(
    source: str | pd.DataFrame, roles: Mapping[str, str | None], time_format: str | None, options: FileOptions
) -> Table:
    """Read a file or a frame, of which some columns' roles may be known. Symbols stay as they are written."""
    known = {role: column_key(name) for role, name in roles.items() if name is not None}
    options = replace(options, verbatim=(known["asset"],) if "asset" in known else market_roles.ASSET_NAMES)
    table = read_table(source, options) if isinstance(source, str) else Table.of(source, "The table", options)
    return with_bar_names(table, known.values(), time_format, options)


def discover_panel(table: Table, settings: PositionSettings) -> PanelReading:
    """Find the roles and the features of a table that no policy has been trained on, and read it."""
    settings.require_listed_columns(table)
    given = settings.columns
    finder = RoleFinder(ROLES, given)
    finder.check(table)
    roles = finder.find(table.frame.columns)
    roles = market_roles.time_roles(table, roles, given) | roles
    if "close" not in roles:
        roles |= market_roles.bar_roles(table, roles, given)
    if "close" not in given and roles.get("close") not in ADJUSTED:
        roles |= _adjusted_close(table, roles)
    hint = market_roles.suggest_flags(table, roles, "close")
    require_role(table, "time", "time" in roles, hint=hint)
    require_role(table, "close", "close" in roles, hint=hint or _LONG_FORM)

    listed = market_roles.find_features(table, roles) if settings.features is None else settings.features
    others = {column for role, column in roles.items() if role not in market_roles.BAR}
    features = [name for name in dict.fromkeys([roles["close"], *listed]) if name not in others]
    roles = {role: name for role, name in roles.items() if name in others or name in features}
    return read_panel(
        table,
        roles,
        features,
        time_format=settings.time_format,
        max_gap=settings.max_gap,
        is_one_asset=settings.is_one_asset,
    )


def _adjusted_close(table: Table, roles: Roles) -> Roles:
    """Find an adjusted close that is named like the close, as in `AAPL.Adjusted` or `5. adjusted close`."""
    stem = roles.get("close", "").removesuffix("close")
    names = market_roles.free_columns(table, roles)
    own = [name for name in names if re.sub(r"^\d_", "", name).removeprefix(stem) in ADJUSTED]
    return {"close": own[0]} if len(own) == 1 else {}


def read_panel(
    table: Table,
    roles: Roles,
    features: list[str],
    *,
    time_format: str | None,
    max_gap: float,
    is_one_asset: bool,
    trained_closures: tuple[Closure, ...] | None = None,
) -> PanelReading:
    """Check the rows, and sort them by asset and time. The features include the close."""
    close = roles["close"]
    time = read_times(table, roles["time"], time_format, roles.get("date"))
    columns = read_features(table, features)
    price = read_numbers(table.frame[close])
    if "asset" not in roles and not is_one_asset:
        table, roles = _with_files_as_assets(table, roles, time)
    asset, names = _assets(table, roles)

    usable = RowFilter(table)
    usable.leave_out(time == MISSING, f"there is no time in '{roles['time']}'", other_column("time"))
    usable.leave_out(asset == NO_ASSET, f"there is no asset in '{roles.get('asset')}'", other_column("asset"))
    usable.leave_out(_copies(table, roles, time, asset, usable.keep), "they are exact copies of earlier rows")
    is_price = (price > 0) & (price < 1e30)
    if len(names) > 1 and is_price[usable.keep].any():
        is_unlisted = table.frame[close].isna().to_numpy() & _outside_listing(time, asset, usable.keep & is_price)
        usable.set_aside(is_unlisted, "they are empty, and lie before their asset's first price or after its last")
    usable.leave_out(~is_price, f"'{close}' is not a price above 0", other_column("close"))
    for name, values in columns.items():
        usable.require_number(name, values)

    rows = np.flatnonzero(usable.keep)
    require(len(rows), f"{table.name} has no rows.")
    rows = rows[np.lexsort((time[rows], asset[rows]))]
    present, numbers = np.unique(asset[rows], return_inverse=True)
    panel = Panel(
        names=[names[index] for index in present],
        asset=numbers,
        time=time[rows],
        price=price[rows],
        columns={name: values[rows] for name, values in columns.items()},
        max_gap=max_gap,
        trained_closures=trained_closures,
    )
    return PanelReading(roles, rows, time, usable.left_out, panel, np.array([*names, ""], object)[asset])


def _with_files_as_assets(table: Table, roles: Roles, time: Array) -> tuple[Table, Roles]:
    """Name the assets after the files, if those hold different ones. Symbols in an unknown column are refused."""
    symbols = hidden_symbols(table, roles, time, time != MISSING)
    if symbols is None:
        return table, roles
    require(
        symbols.name == FILES,
        f"{table.name} seems to hold the prices of several assets. If '{symbols.name}' tells the assets apart, set "
        "data.columns.asset to it, and else to null.",
    )
    return replace(table, frame=table.frame.assign(**{FILES: symbols})), roles | {"asset": FILES}


def _assets(table: Table, roles: Roles) -> tuple[Array, list[str]]:
    """Number each row's asset in the order of their names, and list those."""
    if "asset" not in roles:
        return np.zeros(len(table.frame), np.int64), [""]
    codes, cells = pd.factorize(table.frame[roles["asset"]])
    spelled = [asset_name(cell) for cell in cells]
    numbers = {name: number for number, name in enumerate(sorted(set(spelled) - {""}))}
    by_code = np.array([*(numbers.get(name, NO_ASSET) for name in spelled), NO_ASSET])  # an empty cell's code is -1
    return by_code[codes], list(numbers)


def asset_name(cell: object) -> str:
    """Spell a symbol. One that is a whole number is the same whether or not its column has blanks."""
    is_whole = isinstance(cell, float) and cell.is_integer()
    return f"{cell:.0f}" if is_whole else unicodedata.normalize("NFKC", str(cell)).strip()


def _copies(table: Table, roles: Roles, time: Array, asset: Array, keep: Array) -> Array:
    """Flag the rows that copy an earlier one. Rows of one asset that differ at one time are refused."""
    copies, clashes = repeated_rows(table, time, asset, keep)
    if not clashes.any():
        return copies
    row = clashes.argmax()
    whose = f" of '{brief(table.frame[roles['asset']][row], 40)}'" if "asset" in roles else ""
    column = separating_column(table, roles, time, keep & ~copies)
    remedy = "Keep one or, in a panel, name the column of symbols with data.columns.asset."
    if column is not None:
        remedy = f"If '{column}' tells the assets apart, set data.columns.asset to it."
    raise UsageError(
        f"{table.where(row)}: duplicate time {pd.Timestamp(time[row])}{whose} in column '{roles['time']}', with other "
        f"values than its first row. {remedy}"
    )


def _outside_listing(time: Array, asset: Array, has_price: Array) -> Array:
    """Flag the rows that come before their asset's first price, or after its last."""
    first = np.full(asset.max() + 2, np.iinfo(np.int64).max)  # with a spare place for `NO_ASSET`
    last = np.full(asset.max() + 2, np.iinfo(np.int64).min)
    np.minimum.at(first, asset[has_price], time[has_price])
    np.maximum.at(last, asset[has_price], time[has_price])
    flags: Array = (time < first[asset]) | (time > last[asset])
    return flags

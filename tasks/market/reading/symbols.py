"""Notice several assets in a table that is read as one."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from litpolicy.data.readers.archives import as_unpacked
from litpolicy.data.readers.cells import is_mostly_numbers, read_numbers
from litpolicy.data.readers.sources import ending
from litpolicy.data.readers.tables import Table
from litpolicy.data.roles import first_of
from litpolicy.errors import UsageError, brief, listing
from litpolicy.runtime.types import Array

from .roles import ASSET_NAMES, Roles, free_columns
from .rows import separating_column

FILES = "(file)"  # stands for the names of a table's files as a column. Brackets never survive in a real one's name.
MIN_TURNS = 20
OWN_PRICE_SHARE = 0.75  # of the turns; in one series it is under a half, since the latest price is the nearest
_PERIOD = re.compile(r"([-_ .](19|20)\d\d([-_]?\d\d){0,2})+$")  # as in BTCUSDT-1h-2024-01


def refuse_several_symbols(table: Table, roles: Roles, time: Array, rows: Array, *, has_clashes: bool) -> None:
    """Refuse the flagged rows if symbols share their times, or if they are bars whose symbols take turns.

    Symbols that follow each other, as futures contracts do, are one series. Markets with ids may be on any asset.
    """
    if "market" in roles and "outcome" in roles:
        return
    named = first_of(ASSET_NAMES, free_columns(table, roles))
    column = separating_column(table, roles, time, rows) if has_clashes else None
    if column is None and named and "outcome" not in roles and _take_turns(table.frame[named[0]][rows], time[rows]):
        column = named[0]
    cells = None if column is None else table.frame[column]
    if cells is None and "outcome" not in roles and "market" not in roles:
        cells = hidden_symbols(table, roles, time, rows)
    if cells is None:
        return
    symbols = [brief(symbol, 20) for symbol in cells[rows].dropna().unique()]
    source = "the names of its files" if cells.name == FILES else f"column '{cells.name}'"
    remedy = "Keep one symbol's rows, or trade them all with --config positions.yaml."
    if "outcome" in roles:
        remedy = "Keep one symbol's rows, or give each market an id of its own in data.columns.market."
    raise UsageError(
        f"{table.name} has {len(symbols):,} symbols in {source} ({listing(symbols, 4)}), but up/down markets "
        f"are read as one series. {remedy}"
    )


def _take_turns(symbols: pd.Series, time: Array) -> bool:
    """Whether a symbol comes back after another."""
    codes = pd.factorize(symbols)[0][np.argsort(time, kind="stable")]
    codes = codes[codes >= 0]
    return bool(len(codes) and np.count_nonzero(np.diff(codes)) > codes.max())


def hidden_symbols(table: Table, roles: Roles, time: Array, rows: Array) -> pd.Series | None:
    """Find a column of text, or else the names of files, under which the flagged rows are several series of closes."""
    frame = table.frame
    price = read_numbers(frame[roles["close"]])
    order = np.flatnonzero(rows & (price > 0))
    order = order[np.argsort(time[order], kind="stable")]
    texts = [frame[name] for name in free_columns(table, roles) if not is_mostly_numbers(frame[name])]
    found = []
    for cells in (*texts, *_file_names(table)):
        codes = pd.factorize(cells.astype(str))[0][order]
        if _keep_their_own_prices(codes, price[order]):
            found.append((pd.DataFrame({"time": time[order], "code": codes}).duplicated().sum(), cells))
    return min(found, key=lambda pair: pair[0])[1] if found else None


def _file_names(table: Table) -> list[pd.Series]:
    """Name each row after its folder, and after its file without any period, if the table has several files."""
    if len(table.files) < 2:
        return []
    files = [as_unpacked(Path(label.rpartition(", ")[0])) for _, label in table.files]
    counts = np.diff([*(first for first, _ in table.files), len(table.frame)])
    folders = [file.parent.name.rpartition("=")[2] for file in files]  # as in symbol=AAPL/part-0.parquet
    stems = [re.sub(rf"(?i){re.escape(ending(file))}(\.\w+)?$", "", file.name) for file in files]
    by_file = (folders, [_PERIOD.sub("", stem) for stem in stems])
    return [pd.Series(np.repeat(np.array(names, object), counts), name=FILES) for names in by_file]


def _keep_their_own_prices(codes: Array, price: Array) -> bool:
    """Whether names take turns in time, and each takes up its own last price rather than that of the row before."""
    own = pd.Series(price).groupby(codes).shift().to_numpy()
    turns = np.flatnonzero((codes != np.roll(codes, 1)) & np.isfinite(own))
    is_own = abs(price[turns] - own[turns]) < abs(price[turns] - price[turns - 1])
    return bool(len(turns) >= MIN_TURNS and is_own.mean() > OWN_PRICE_SHARE)

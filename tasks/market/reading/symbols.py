"""Notice several assets in a table that is read as the up/down markets of one."""

import numpy as np
import pandas as pd

from litpolicy.data.readers.tables import Table
from litpolicy.data.roles import first_of
from litpolicy.errors import UsageError, brief, listing
from litpolicy.runtime.types import Array

from .roles import ASSET_NAMES, Roles, free_columns
from .rows import separating_column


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
    if column is None:
        return
    symbols = [brief(symbol, 20) for symbol in table.frame[column][rows].dropna().unique()]
    remedy = "Keep one symbol's rows, or trade them all with --config positions.yaml."
    if "outcome" in roles:
        remedy = "Keep one symbol's rows, or give each market an id of its own in data.columns.market."
    raise UsageError(
        f"{table.name} has {len(symbols):,} symbols in column '{column}' ({listing(symbols, 4)}), but up/down markets "
        f"are read as one series. {remedy}"
    )


def _take_turns(symbols: pd.Series, time: Array) -> bool:
    """Whether a symbol comes back after another."""
    codes = pd.factorize(symbols)[0][np.argsort(time, kind="stable")]
    codes = codes[codes >= 0]
    return bool(len(codes) and np.count_nonzero(np.diff(codes)) > codes.max())

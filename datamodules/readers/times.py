"""Read a column of times."""

import re
import warnings
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from litpolicy.errors import UsageError, brief

from .tables import Table, first_row

MISSING = np.iinfo(np.int64).min


def read_times(table: Table, column: str, time_format: str | None) -> np.ndarray[Any, Any]:
    """Nanoseconds since 1970 in UTC, `MISSING` for an empty cell. A time without a zone is taken as UTC."""
    cells = table.frame[column]
    if pd.api.types.is_datetime64_any_dtype(cells):
        times = pd.to_datetime(cells, utc=True)
    elif time_format is None and (numbers := pd.to_numeric(cells, errors="coerce")).count() > cells.count() / 2:
        times = _from_epoch(numbers, table, column)
    else:
        if pd.api.types.is_float_dtype(cells) and (cells.dropna() % 1 == 0).all():
            cells = cells.astype("Int64")
        cells = cells.astype("string").str.strip().replace({"": pd.NA})
        times = _parse(cells, time_format) if time_format else _from_text(cells, table, column)
    unread = cells.notna() & ~times.between(pd.Timestamp("1700", tz="UTC"), pd.Timestamp("2250", tz="UTC"))
    if unread.any():
        row = first_row(unread)
        raise UsageError(
            f"{table.where(row)}: '{brief(cells[row], 40)}' in column '{column}' is not a time like the others. "
            "Correct it, or set data.time_format (such as '%d/%m/%Y %H:%M')."
        )
    return times.dt.tz_localize(None).to_numpy("datetime64[ns]").view(np.int64)


def _from_epoch(numbers: "pd.Series[Any]", table: Table, column: str) -> "pd.Series[Any]":
    typical = abs(float(numbers.median()))
    if 20_000 < typical < 80_000 and (numbers.dropna() % 1 != 0).any():  # a spreadsheet's days since 1900
        return pd.to_datetime(((numbers - 25_569) * 86_400).round(), unit="s", utc=True, errors="coerce")
    if 1.9e13 < typical < 2.2e13 or 1.9e11 < typical < 2.2e11 or 1.9e7 < typical < 2.2e7:
        raise UsageError(
            f"{table.name}: column '{column}' looks like dates without separators. "
            "Set data.time_format, such as '%Y%m%d%H%M%S'."
        )
    unit: Any = "s" if typical < 1e11 else "ms" if typical < 1e14 else "us" if typical < 1e17 else "ns"
    return pd.to_datetime(numbers.where(np.isfinite(numbers)), unit=unit, utc=True, errors="coerce")


def _parse(cells: "pd.Series[Any]", time_format: str) -> "pd.Series[Any]":
    try:
        return pd.to_datetime(cells, format=time_format, utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise UsageError(f"data.time_format: {brief(error)}") from error


def _from_text(cells: "pd.Series[Any]", table: Table, column: str) -> "pd.Series[Any]":
    """ISO times, or else the one format that fits. Day and month are never guessed."""
    readings = [_parse(cells, "ISO8601")]
    if readings[0].count() == cells.count():
        return readings[0]
    present = cells.dropna()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = present.iloc[:: max(1, len(present) // 20)]
        formats = {guess_datetime_format(cell, dayfirst=first) for cell in samples for first in (False, True)}
    readings += [_parse(cells, form) for form in sorted(filter(None, formats)) if not re.match(r"%Y.%d", form)]
    best = max(readings, key=lambda times: times.count())
    if best.count() == cells.count() and any(r.count() == best.count() and not r.equals(best) for r in readings):
        raise UsageError(
            f"{table.name}: day and month cannot be told apart in column '{column}' ('{brief(present.iloc[0], 40)}'). "
            "Set data.time_format, such as '%d/%m/%Y %H:%M'."
        )
    return best

"""Read a table's cells as numbers or as times, in the forms that spreadsheets and exports give them."""

import re
import unicodedata
import warnings
from typing import Literal

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from litpolicy.errors import UsageError, brief
from litpolicy.runtime.types import Array

from .tables import Table, first_row

MISSING = np.iinfo(np.int64).min  # the time of an empty cell
SPREADSHEET_1970 = 25_569  # spreadsheets count days since 1900
_CURRENCY = re.compile(r"\s?[$€£¥₹₩]\s?")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([, ']\d{3})+(\.\d+)?")
_TRUTH_VALUES = {"true": "1", "false": "0"}


# Numbers


def read_numbers(cells: pd.Series) -> Array:
    """Read a column as floats, with NaN for whatever is not a number."""
    if pd.api.types.is_datetime64_any_dtype(cells) or pd.api.types.is_timedelta64_dtype(cells):
        return np.full(len(cells), np.nan)
    if pd.api.types.is_numeric_dtype(cells):
        return cells.to_numpy(np.float64, na_value=np.nan)
    codes, distinct = pd.factorize(cells.astype("string"))
    values: Array = np.array([*map(parse_number, distinct), np.nan])[codes]  # an empty cell's code is -1
    return values


def is_mostly_numbers(cells: pd.Series) -> bool:
    """Whether at least half of a column's cells are finite numbers."""
    return bool(np.isfinite(read_numbers(cells)).mean() >= 0.5)


def parse_number(cell: str) -> float:
    """Parse a number as a spreadsheet may show it: `$1,234.5`, `(0.3)`, `−0.3` or `TRUE`. Anything else is NaN."""
    text = unicodedata.normalize("NFKC", cell).strip().lower().replace("−", "-")
    text = _CURRENCY.sub("", text, count=1)
    if (text.startswith("(") and text.endswith(")")) or text.endswith("-"):
        text = "-" + text.strip("()-")
    if _GROUPED.fullmatch(text):
        text = re.sub("[, ']", "", text)
    try:
        return float(_TRUTH_VALUES.get(text, text))
    except ValueError:
        return np.nan


# Times


def read_times(table: Table, column: str, time_format: str | None) -> Array:
    """Read a column as nanoseconds since 1970 in UTC, or `MISSING`. A time without a zone is taken as UTC."""
    cells = table.frame[column]
    times: pd.Series | None = None
    if pd.api.types.is_datetime64_any_dtype(cells):
        times = pd.to_datetime(cells, utc=True)
    elif time_format is None:
        times = _from_epoch(cells, table, column)
    if times is None:
        cells = _as_text(cells)
        times = _parse_times(cells, time_format) if time_format else _from_text(cells, table, column)
    plausible = times.between(pd.Timestamp("1700", tz="UTC"), pd.Timestamp("2250", tz="UTC"))
    unread = cells.notna() & ~plausible
    if unread.any():
        row = first_row(unread)
        raise UsageError(
            f"{table.where(row)}: '{brief(cells[row], 40)}' in column '{column}' is not a time like the others. "
            "Correct it, or set data.time_format (such as '%d/%m/%Y %H:%M')."
        )
    nanoseconds: Array = times.dt.tz_localize(None).to_numpy("datetime64[ns]").view(np.int64)
    return nanoseconds


def _from_epoch(cells: pd.Series, table: Table, column: str) -> pd.Series | None:
    """Read numbers as times, in the unit that their size suggests. Return None unless most cells are numbers."""
    numbers = pd.to_numeric(cells, errors="coerce")
    if numbers.count() <= cells.count() / 2:
        return None
    typical = abs(float(numbers.median()))
    if 20_000 < typical < 80_000 and (numbers.dropna() % 1 != 0).any():
        seconds = ((numbers - SPREADSHEET_1970) * 86_400).round()
        return pd.to_datetime(seconds, unit="s", utc=True, errors="coerce")
    if 1.9e13 < typical < 2.2e13 or 1.9e11 < typical < 2.2e11 or 1.9e7 < typical < 2.2e7:
        raise UsageError(
            f"{table.name}: column '{column}' looks like dates without separators. "
            "Set data.time_format, such as '%Y%m%d%H%M%S'."
        )
    return pd.to_datetime(numbers.where(np.isfinite(numbers)), unit=_epoch_unit(typical), utc=True, errors="coerce")


def _epoch_unit(typical: float) -> Literal["s", "ms", "us", "ns"]:
    if typical < 1e11:
        return "s"
    if typical < 1e14:
        return "ms"
    return "us" if typical < 1e17 else "ns"


def _as_text(cells: pd.Series) -> pd.Series:
    if pd.api.types.is_float_dtype(cells) and (cells.dropna() % 1 == 0).all():
        cells = cells.astype("Int64")  # 20240131, and not 20240131.0
    return cells.astype("string").str.strip().replace({"": pd.NA})


def _parse_times(cells: pd.Series, time_format: str) -> pd.Series:
    try:
        return pd.to_datetime(cells, format=time_format, utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise UsageError(f"data.time_format: {brief(error)}") from error


def _from_text(cells: pd.Series, table: Table, column: str) -> pd.Series:
    """Read ISO times, or else those of the one format that fits. Day and month are never guessed."""
    as_iso = _parse_times(cells, "ISO8601")
    if as_iso.count() == cells.count():
        return as_iso
    present = cells.dropna()
    readings = [as_iso, *(_parse_times(cells, time_format) for time_format in _likely_formats(present))]
    best = max(readings, key=lambda times: times.count())
    complete = [times for times in readings if times.count() == cells.count()]
    if any(not times.equals(best) for times in complete):
        raise UsageError(
            f"{table.name}: day and month cannot be told apart in column '{column}' ('{brief(present.iloc[0], 40)}'). "
            "Set data.time_format, such as '%d/%m/%Y %H:%M'."
        )
    return best


def _likely_formats(cells: pd.Series) -> list[str]:
    """Guess formats from about twenty cells, with the day first and with the month first. Year-day-month is none."""
    samples = cells.iloc[:: max(1, len(cells) // 20)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        guesses = {guess_datetime_format(cell, dayfirst=first) for cell in samples for first in (False, True)}
    return sorted(guess for guess in guesses if guess and not re.match(r"%Y.%d", guess))

"""Read a table's cells as times, in the forms that spreadsheets and exports give them."""

import re
import warnings
from collections import Counter
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from litpolicy.errors import UsageError, brief
from litpolicy.runtime.types import Array

from .tables import DATE, Table, are_labels_of_totals, first_row

MISSING = np.iinfo(np.int64).min  # the time of an empty cell
SPREADSHEET_1970 = 25_569  # spreadsheets count days since 1900
EPOCH_UNITS: tuple[Literal["s", "ms", "us", "ns"], ...] = ("s", "ms", "us", "ns")
_COMPACT_FORMATS = {"%Y%m%d": 1e7, "%Y%m%d%H%M": 1e11, "%Y%m%d%H%M%S": 1e13}  # each with its order of magnitude
_UNGUESSED_FORMATS = ("%b %Y", "%B %Y", "%Y年%m月%d日")  # pandas reads these, but does not propose them
_GROUPED_EPOCH = re.compile(r"\d{1,3}(\W\d{3}){3,}")
_CLOCK = re.compile(r"\d{1,2}:\d\d.*|\d{1,2}\W?[AaPp][Mm]|0 days .*")
_TWELVE_HOURS = re.compile(r"\d{1,2}(?P<rest>(:\d\d){0,2}(\.\d+)?)(?P<space>[\W_]?)[ap]m\b", re.IGNORECASE)
_SHORT_YEAR = re.compile(r"\d{1,2}([-/. ])\w{1,3}\1(?=\d\d\b)")  # all that stands before a year of two digits


def read_times(table: Table, column: str, time_format: str | None, date_column: str | None = None) -> Array:
    """Read a column as nanoseconds since 1970 in UTC, or `MISSING`. A time without a zone is taken as UTC.

    With a `date_column`, the column holds only the time of day. A row that says `Total` in its place has no time.
    """
    cells = table.frame[column]
    times: pd.Series | None = None
    if date_column is not None:
        cells = _as_text(table.frame[date_column]) + " " + _as_clock(cells)
    elif pd.api.types.is_datetime64_any_dtype(cells):
        times = pd.to_datetime(cells, utc=True)
    elif time_format is None:
        times = _from_numbers(cells, column)
    if times is None:
        cells = _as_text(cells)
        times = _parse_times(cells, time_format) if time_format else _from_text(cells, table, column)
    plausible = times.between(pd.Timestamp("1700", tz="UTC"), pd.Timestamp("2250", tz="UTC"))
    unread = cells.notna() & ~plausible
    if unread.any() and date_column is None and are_labels_of_totals(cells[unread]):
        return read_times(replace(table, frame=table.frame[column].mask(unread).to_frame()), column, time_format)
    if unread.any():
        row = first_row(unread)
        raise UsageError(
            f"{table.where(row)}: '{brief(cells[row], 40)}' in column '{column}' is not a time like the others. "
            "Correct it, or set data.time_format (such as '%d/%m/%Y %H:%M')."
        )
    nanoseconds: Array = times.dt.tz_localize(None).to_numpy("datetime64[ns]").view(np.int64)
    return nanoseconds


def holds_dates(cells: pd.Series) -> bool:
    """Whether most of a column's first cells are dates, in any form but a plain number."""
    return _mostly_match(cells, DATE)


def holds_times_of_day(cells: pd.Series, *, as_numbers: bool) -> bool:
    """Whether a column has times without dates: `09:30` or, `as_numbers`, such as 93000 that come round again."""
    if as_numbers and pd.api.types.is_integer_dtype(cells):
        is_clock = cells.between(0, 235_959) & (cells % 100 < 60) & (cells // 100 % 100 < 60)
        return bool(is_clock.all() and cells.duplicated().any())
    return _mostly_match(cells, _CLOCK)


def _mostly_match(cells: pd.Series, pattern: re.Pattern[str]) -> bool:
    first = cells.dropna().head(50)
    return 2 * sum(bool(pattern.fullmatch(str(cell).strip())) for cell in first) > len(first)


def _as_text(cells: pd.Series) -> pd.Series:
    if pd.api.types.is_float_dtype(cells) and (cells.dropna() % 1 == 0).all():
        cells = cells.astype("Int64")  # 20240131, and not 20240131.0
    return cells.astype("string").str.strip().replace({"": pd.NA})


def _as_clock(cells: pd.Series) -> pd.Series:
    """Write times of day as text, with the leading zeros that a number has lost."""
    text = _as_text(cells).str.removeprefix("0 days ")
    if pd.api.types.is_numeric_dtype(cells):
        return text.str.zfill(4 if cells.max() < 2400 else 6)
    return text


# Times that are numbers


def in_one_unit(numbers: Array) -> Array:
    """Restate epoch times whose unit changes along the way in the coarsest of their units. Others stay as they are."""
    units = _mixed_units(numbers)
    return numbers if units is None else numbers // 1000 ** (units - units.min())


def _mixed_units(numbers: Array) -> Array | None:
    """Find each number's index into `EPOCH_UNITS`, if all are times from 1973 on, and not all in one unit."""
    known = np.isfinite(numbers)
    units = _epoch_unit(np.where(known, numbers, numbers[known].max(initial=0)))
    seconds = numbers[known] / 1000.0 ** units[known]
    if len(np.unique(units)) < 2 or not ((seconds > 1e8) & (seconds < 1e10)).all():
        return None
    return units


def _epoch_unit(size: Array | float) -> Array:
    return np.asarray(np.searchsorted([1e11, 1e14, 1e17], size, side="right"))


def _from_numbers(cells: pd.Series, column: str) -> pd.Series | None:
    """Read numbers as times, in the unit that their size suggests. Return None unless most cells are numbers."""
    if _mostly_match(cells, _GROUPED_EPOCH):
        cells = _as_text(cells).str.replace(r"\D", "", regex=True)
    numbers = pd.to_numeric(cells, errors="coerce")
    if numbers.count() <= cells.count() / 2:
        return None
    numbers = numbers.where(np.isfinite(numbers))
    typical = abs(float(numbers.quantile(0.5, "lower")))
    if 20_000 < typical < 80_000 and _are_day_numbers(numbers.dropna(), column):
        seconds = ((numbers - SPREADSHEET_1970) * 86_400).round()
        return pd.to_datetime(seconds, unit="s", utc=True, errors="coerce")
    for time_format, size in _COMPACT_FORMATS.items():
        if 1.9 < typical / size < 2.2:
            return _parse_times(_as_text(numbers), time_format)
    units = _mixed_units(numbers.to_numpy(np.float64, na_value=np.nan))
    if units is None:
        return pd.to_datetime(numbers, unit=EPOCH_UNITS[int(_epoch_unit(typical))], utc=True, errors="coerce")
    parts = [pd.to_datetime(numbers[units == unit], unit=EPOCH_UNITS[unit], utc=True) for unit in np.unique(units)]
    times: pd.Series = pd.concat(parts).reindex(numbers.index)
    return times


def _are_day_numbers(numbers: pd.Series, column: str) -> bool:
    """Whether numbers that could be a spreadsheet's days, or seconds, have a fraction, a telling name or no weekend."""
    weekdays = set(numbers % 7)  # 0 is Saturday
    return "date" in column or bool((numbers % 1 != 0).any()) or weekdays == {2, 3, 4, 5, 6}


# Times that are text


def _parse_times(cells: pd.Series, time_format: str) -> pd.Series:
    try:
        return pd.to_datetime(cells, format=time_format, utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise UsageError(f"data.time_format: {brief(error)}") from error


def _from_text(cells: pd.Series, table: Table, column: str) -> pd.Series:
    """Read ISO times, or else those of the one date format that fits. Day and month are never guessed."""
    as_iso = _parse_times(cells, "ISO8601")
    if as_iso.count() == cells.count():
        return as_iso
    readings = {formats[0]: _parse_with_any(cells, formats) for formats in _likely_formats(cells.dropna())}
    complete = {name: times for name, times in readings.items() if times.count() == cells.count()}
    if not complete:
        return max([as_iso, *readings.values()], key=lambda times: times.count())

    # A year of two digits may stand first or last. Taken for the day, it would scatter the rows over decades.
    chosen = min(complete, key=lambda name: complete[name].max() - complete[name].min())
    times = complete[chosen]
    for other, other_times in complete.items():
        differs = times.notna() & (times != other_times)
        if differs.any() and other.startswith("%y") == chosen.startswith("%y"):
            row = first_row(differs)
            raise UsageError(
                f"{table.where(row)}: '{brief(cells[row], 40)}' in column '{column}' could be {times[row]:%d %B %Y} "
                f"or {other_times[row]:%d %B %Y}. Set data.time_format to '{chosen}' or '{other}'."
            )
    return times


def _parse_with_any(cells: pd.Series, formats: list[str]) -> pd.Series:
    """Read each cell with the first format that fits it."""
    times = _parse_times(cells, formats[0])
    for time_format in formats[1:]:
        times = times.combine_first(_parse_times(cells[times.isna()], time_format))
    return times


def _likely_formats(cells: pd.Series) -> list[list[str]]:
    """Guess formats from a few dozen cells, and group those that write the date alike.

    The formats of a group differ in their time of day, which a spreadsheet leaves out at midnight.
    """
    of_each_length = cells[~cells.str.len().duplicated()].head(20)
    samples = [*cells.iloc[:: max(1, len(cells) // 20)], *of_each_length]
    guesses = Counter(guess for cell in samples for guess in _guess_formats(cell))
    groups: dict[str, list[str]] = {name: [name] for name in _UNGUESSED_FORMATS}
    for guess, _ in guesses.most_common():
        date = re.sub(r"[\sT,]*%[HI].*", "", guess) or guess
        groups.setdefault(date, []).append(guess)
    return list(groups.values())


def _guess_formats(cell: str) -> list[str]:
    """Have pandas guess a cell's format, with the day first and with the month first. Year-day-month is none.

    It knows twelve-hour times only as `11:30 AM`, and years only with four digits, so it is shown such a stand-in.
    """
    twelve_hours = _TWELVE_HOURS.search(cell)
    meridiem = f"{twelve_hours['space']}%p" if twelve_hours else " %p"
    cell = _TWELVE_HOURS.sub(r"11\g<rest> AM", cell)
    short_year = _SHORT_YEAR.match(cell)
    stand_ins = [f"{short_year[0]}20{cell[short_year.end() :]}", f"20{cell}"] if short_year else [cell]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        guesses = [guess_datetime_format(text, dayfirst=first) for text in stand_ins for first in (False, True)]
    formats = [guess.replace(" %p", meridiem) for guess in guesses if guess and not re.match(r"%Y.%d", guess)]
    return [name.replace("%Y", "%y") for name in formats] if short_year else formats

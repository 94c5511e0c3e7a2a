"""Find a table's decimal mark, and rewrite its numbers with a decimal point.

Most numbers show their mark: `0,5`, `1234.567` or `1,234,567`. Those such as `1,234` and `65.825` do not, and follow
the rest of their column, or else the rest of their file.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from litpolicy.data.readers.cells import NUMBER, WITH_COMMA, WITH_POINT
from litpolicy.data.readers.files import FileOptions
from litpolicy.errors import UsageError, brief

SAMPLED_CELLS = 200
STRAY_SHARE = 0.05  # where a point is to be expected, fewer decimal commas than this are slips


@dataclass(frozen=True)
class Origin:
    """Where a frame came from.

    Attributes:
        place: The start of a row's place, which the frame's index completes.
        delimiter: That of a text table. Other formats write their numbers as a CSV with commas does.
        read_as_text: Reads the columns at some positions again, as the file spells them.
    """

    place: str
    delimiter: str = ","
    read_as_text: Callable[[list[int]], pd.DataFrame] | None = None


class _Column:
    """The cells of a column of numbers that is still text, and the decimal mark that they show, if any."""

    def __init__(self, text: pd.Series, origin: Origin) -> None:
        fits_point = text.str.fullmatch(WITH_POINT, na=False)
        self.text = text
        self.fits_comma = text.str.fullmatch(WITH_COMMA, na=False)
        has_mark = text.str.contains("[.,]", na=False)
        self.ambiguous = text[fits_point & self.fits_comma & has_mark]
        self.has_whole_numbers = bool((fits_point & ~has_mark).any())
        points = (fits_point & ~self.fits_comma).sum()
        commas = (self.fits_comma & ~fits_point).sum()
        strays = STRAY_SHARE * len(self.ambiguous) if origin.delimiter == "," else 0
        self.mark: str | None = None
        if commas > points + strays:
            self.mark = ","
        elif points:
            self.mark = "."


def use_decimal_points(frame: pd.DataFrame, origin: Origin, options: FileOptions) -> None:
    """Rewrite, in place, the columns whose numbers have decimal commas: `1.234,5 €` becomes `1234.5 €`."""
    columns, votes = _examine(frame, origin, options.decimal)
    file_mark = options.decimal
    if votes[","] != votes["."]:
        file_mark = file_mark or votes.most_common(1)[0][0]
    elif origin.delimiter == ",":
        file_mark = file_mark or "."
    for position, column in columns.items():
        name = brief(frame.columns[position], 40)
        mark = options.decimal or _choose_mark(column, name, file_mark, origin, options)
        if mark == ",":
            frame.isetitem(position, _with_points(frame.iloc[:, position], column.text, column.fits_comma).array)


def _examine(frame: pd.DataFrame, origin: Origin, stated: str | None) -> tuple[dict[int, _Column], Counter[str]]:
    """Find the columns that may need rewriting, by position, and count the columns that show each mark."""
    columns = {}
    floats = []
    for position, dtype in enumerate(frame.dtypes):
        if pd.api.types.is_float_dtype(dtype):
            floats.append(position)
        elif pd.api.types.is_object_dtype(dtype) or isinstance(dtype, pd.StringDtype):
            cells = frame.iloc[:, position]
            if _holds_numbers(cells):
                columns[position] = _Column(_only_text(cells), origin)
    marks = [column.mark for column in columns.values()]
    shown = [position for position in floats if stated is None and _shows_a_point(frame.iloc[:, position])]
    hidden = [position for position in floats if position not in shown]
    votes = Counter({".": len(shown) + marks.count("."), ",": marks.count(",")})

    # pandas has read `65.825` as a decimal. Unless that is sure to be right, look at how it was spelled.
    is_sure = stated == "." or (stated is None and not votes[","] and (votes["."] or origin.delimiter == ","))
    if origin.read_as_text is None:
        votes["."] += sum(bool((frame.iloc[:, position] % 1 > 0).any()) for position in hidden)
    elif hidden and not is_sure:
        for position, (_, cells) in zip(hidden, origin.read_as_text(hidden).items(), strict=True):
            columns[position] = _Column(_only_text(cells), origin)
            votes.update(columns[position].mark)
    return columns, votes


def _holds_numbers(cells: pd.Series) -> bool:
    filled = cells.dropna()
    sample = filled.iloc[:: max(1, len(filled) // SAMPLED_CELLS)]
    numbers = sum(isinstance(cell, float | int) or bool(NUMBER.fullmatch(str(cell)[:100])) for cell in sample)
    return 2 * numbers >= len(sample) > 0


def _only_text(cells: pd.Series) -> pd.Series:
    """Blank the cells of a mixed column that are numbers already."""
    if pd.api.types.is_object_dtype(cells):
        cells = cells.where(cells.map(lambda cell: isinstance(cell, str)))
    return cells.astype("string[pyarrow]")


def _shows_a_point(cells: pd.Series) -> bool:
    """Whether any of the floats has a fraction that cannot have been a group of thousands."""
    sizes = np.abs(cells.to_numpy(np.float64, na_value=np.nan))
    sizes = sizes[sizes < 1e15]
    fractional = sizes[sizes % 1 > 0]
    return bool(((fractional < 1) | (fractional > 1000) | (fractional.round(3) != fractional)).any())


def _choose_mark(column: _Column, name: str, file_mark: str | None, origin: Origin, options: FileOptions) -> str:
    """Choose a column's decimal mark. Refuse it, or warn, where a number could be a thousand times another."""
    if column.ambiguous.empty:
        return file_mark or "."  # among decimal points, `0,1` is more likely a pair than a number
    if column.mark is None and file_mark is not None:
        return file_mark
    if column.mark is not None and column.mark == file_mark:
        return file_mark
    readings = _both_readings(column.ambiguous, name, origin)
    only_points = not column.ambiguous.str.contains(",").any()
    # Three fixed decimals are common. They leave no whole numbers, as thousands do, and seldom come with semicolons.
    has_three_decimals = only_points and not column.has_whole_numbers and origin.delimiter != ";"
    if column.mark is None and not has_three_decimals:
        raise UsageError(f"{readings}, and nothing in the file settles it. Set data.decimal to one of the two.")
    mark = column.mark or "."
    options.warnings.add(f"{readings}. It is read with '{mark}'. If that is wrong, set data.decimal.")
    return mark


def _both_readings(ambiguous: pd.Series, name: str, origin: Origin) -> str:
    cell = brief(ambiguous.iloc[0], 40)
    with_point = cell.replace(",", "")
    with_comma = cell.replace(".", "").replace(",", ".")
    return (
        f"{origin.place} {ambiguous.index[0]}: '{cell}' in column '{name}' is {with_point} with the decimal mark '.' "
        f"and {with_comma} with ','"
    )


def _with_points(cells: pd.Series, text: pd.Series, chosen: pd.Series) -> pd.Series:
    """Replace the chosen cells by their text with a decimal point. Where all are then plain, they become numbers."""
    rewritten = text.str.replace(".", "", regex=False).str.replace(",", ".", regex=False)
    cells = pd.Series(np.where(chosen.to_numpy(bool), rewritten.to_numpy(object), cells.to_numpy(object)))
    with suppress(ValueError, TypeError):
        return pd.to_numeric(cells)
    return cells

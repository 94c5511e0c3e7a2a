"""Find the rows of a table that only sum up others, as a spreadsheet's totals and averages do."""

import re
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import pandas as pd

from litpolicy.data.readers.cells import is_mostly_numbers, read_numbers
from litpolicy.runtime.types import Array

from .table import Table

TOTALS_REASON = "they are totals or averages of other rows"
MIN_ROWS = 5  # below an unlabelled total; among fewer, a point may well be the sum of the others
MAX_LABELS = 1000  # with more of them in a file, those words are ordinary cells
TOLERANCE = 5e-3  # what rounding may have changed, as a share of the numbers' size
_SUMS = (
    r"(sub|grand)?tota(l|le|ls|al|ux)|sums?|summe|suma|somme|soma|gesamt\w*|razem"
    r"|итого|всего|合计|合計|总计|總計|합계|Σ|∑"
)
_OTHERS = (
    r"mean|average|avg|median|min(imum)?|max(imum)?|std|st ?dev|sd|standard deviation|count|overall"
    r"|mittelwert|durchschnitt|moyenne|promedio|media|среднее|平均值?"
)
_TOTAL = re.compile(rf"(?<![^\W_])({_SUMS})(?![^\W_])", re.IGNORECASE)
_STATISTIC = re.compile(rf"(?<![^\W_])({_OTHERS})(?![^\W_])", re.IGNORECASE)
_STATISTICS: tuple[Callable[[Array], float], ...] = (
    *(np.mean, np.median, np.min, np.max, np.std, len),
    lambda values: values.std(ddof=1),
)


def total_rows(table: Table) -> Array:
    """Flag each file's totals. A label such as `Total` needs numbers that bear it out, and a plain sum needs none."""
    flags = np.zeros(len(table.frame), bool)
    for start, stop in pairwise([*(first for first, _ in table.files), len(flags)]):
        flags[start:stop] = _totals_of_file(table.frame.iloc[start:stop])
    return flags


def are_labels_of_totals(cells: pd.Series) -> bool:
    """Whether each of some cells is a word such as `Total` or `Average`."""
    frame = cells.to_frame()
    return len(cells) <= MAX_LABELS and bool((_labelled(frame, _TOTAL) | _labelled(frame, _STATISTIC)).all())


def _totals_of_file(frame: pd.DataFrame) -> Array:
    flags = np.zeros(len(frame), bool)
    columns = [read_numbers(frame[name]) for name in frame.columns if is_mostly_numbers(frame[name].head(200))]
    if not columns:
        return flags
    numbers = np.column_stack(columns)
    says_total = _labelled(frame, _TOTAL)
    is_labelled = says_total | _labelled(frame, _STATISTIC)
    if is_labelled.sum() > MAX_LABELS:
        is_labelled[:] = False
    plain = np.flatnonzero(~is_labelled)
    if len(plain) < 2:
        return flags
    plain_numbers = numbers[plain]
    runs = np.split(plain_numbers, np.flatnonzero(np.diff(plain) > 1) + 1)
    run_ends = plain[np.cumsum([len(run) for run in runs]) - 1]
    for row in np.flatnonzero(is_labelled):
        is_at_an_end = not plain[0] < row < plain[-1]
        above = int(np.searchsorted(run_ends, row))
        blocks = runs[max(0, above - 1) : above + 1] + [plain_numbers] * is_at_an_end
        statistics = (np.sum,) if says_total[row] else _STATISTICS
        flags[row] = any(_mostly(_matches(numbers[row], block, of)) for block in blocks for of in statistics)
        flags[row] |= says_total[row] and is_at_an_end and _lies_outside(numbers[row], plain_numbers)
    flags[plain[-1]] = _ends_in_its_sum(plain_numbers)
    flags[plain[0]] = _ends_in_its_sum(plain_numbers[::-1])
    return flags


def _labelled(frame: pd.DataFrame, label: re.Pattern[str]) -> Array:
    flags = np.zeros(len(frame), bool)
    for name in frame.columns:
        if not pd.api.types.is_numeric_dtype(frame[name]):
            codes, cells = pd.factorize(frame[name].astype("string"))
            flags |= np.array([*(len(cell) <= 40 and bool(label.search(cell)) for cell in cells.tolist()), False])[
                codes
            ]
    return flags


def _matches(row: Array, others: Array, statistic: Callable[[Array], float]) -> list[bool]:
    """Tell, for each number in a row, whether it is a statistic of its column in other rows."""
    matches = []
    for number, column in zip(row, others.T, strict=True):
        values = column[np.isfinite(column)]
        if np.isfinite(number) and len(values) > 1 and np.ptp(values):
            size = max(abs(number), np.abs(values).mean())
            matches.append(bool(abs(number - statistic(values)) <= TOLERANCE * size))
    return matches


def _mostly(matches: list[bool]) -> bool:
    return any(matches) and 2 * sum(matches) >= len(matches)


def _lies_outside(row: Array, others: Array) -> bool:
    """Whether one of a row's numbers is missing, or farther from the others' range than that range is wide."""
    low = np.fmin.reduce(others)
    high = np.fmax.reduce(others)
    return bool((np.isnan(row) & np.isfinite(others).all(0) | (row > 2 * high - low) | (row < 2 * low - high)).any())


def _ends_in_its_sum(numbers: Array) -> bool:
    """Whether the last row is the sum of the others, and not merely the next in a series that doubles."""

    def is_sum(row: Array, others: Array) -> bool:
        matches = _matches(row, others, np.sum)
        is_beyond = ((row > np.fmax.reduce(others)) | (row < np.fmin.reduce(others))).any()
        return len(matches) >= 2 and all(matches) and bool(is_beyond)

    if len(numbers) <= MIN_ROWS or not is_sum(numbers[-1], numbers[:-1]):
        return False
    return not np.allclose(numbers[-1], 2 * numbers[-2], rtol=4 * TOLERANCE, atol=0)

"""Tell the columns that hold dates, which say nothing of rows that come later."""

import re

import numpy as np
import pandas as pd

from litpolicy.data.readers.cells import read_numbers
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.raw_columns import FEW_VALUES

NAMED_DAYS = (10_000, 60_000)  # as a spreadsheet counts them: from 1927 to 2064
RECENT_DAYS = (40_000, 49_000)  # from 2009 to 2034
MAX_SPAN = 2000  # days, in a column whose name does not say that it holds dates
EPOCH_SECONDS = (9e8, 2.2e9)  # from 1998 to 2039
_WRITTEN = re.compile(r"(\w+,? )?(\d{1,4}([-/. ])(\d\d?|[A-Za-z]{3,9})\3\d{2,4}\b|[A-Za-z]{3,9} \d\d?,? \d{4})")
_NAME = re.compile(
    r"(?!.*_to_date$)(.*(date|datum|time|timestamp)|(date|datum|fecha|timestamp)_?.*"
    r"|(.*_)?(day|week|month|dt|ts|at|on|when|sent|created|updated|dob))"
)
_CODE_NAME = re.compile(r"(.*_)?(id|zip|plz)|.*code")


def holds_written_dates(text: pd.Series) -> bool:
    """Whether cells, of which none is blank, are dates such as `2024-01-31` or `31 Jan 2024`."""
    return all(map(_WRITTEN.match, text.head(100)))


def holds_numbered_dates(name: str, cells: pd.Series) -> bool:
    """Whether a column holds a spreadsheet's serial days, dates such as 20240131, or times since 1970."""
    values = read_numbers(cells)
    values = np.unique(values[np.isfinite(values) & (values != 0)])
    if not len(values) or _CODE_NAME.fullmatch(name):
        return False
    is_whole = not (values % 1).any()
    if is_whole and _within(values, (19_000_101, 21_001_231)):
        return bool(pd.to_datetime(values.astype(int).astype(str), format="%Y%m%d", errors="coerce").notna().all())
    is_epoch = any(_within(values / 1000**unit, EPOCH_SECONDS) for unit in range(4))
    if _NAME.fullmatch(name):
        return is_epoch or _within(values, NAMED_DAYS)
    is_a_run_of_days = is_whole and len(values) > FEW_VALUES and np.ptp(values) < min(MAX_SPAN, 8 * len(values))
    return bool(is_a_run_of_days and _within(values, RECENT_DAYS))


def _within(ordered: Array, bounds: tuple[float, float]) -> bool:
    return bool(bounds[0] <= ordered[0] and ordered[-1] <= bounds[1])

"""Find the column that says whom a row is about, where the same customers recur."""

import re

import numpy as np
import pandas as pd

from litpolicy.data.readers.cells import is_mostly_numbers
from litpolicy.data.readers.tables import Table
from litpolicy.data.readers.times import holds_dates
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.raw_columns import FEW_VALUES, MAX_CATEGORIES, as_categories, as_usual_categories

PLACEHOLDER_SHARE = 0.2  # among many ids, one that fills more of the rows stands for nobody, as `guest` or 0 does
MIN_REPEATS = 0.1  # the share of rows that must repeat an id whose name does not say that it is a person's
_PEOPLE = (
    "customer|cust|client|user|patient|member|visitor|subscriber|person|subject|participant|student|player|shopper"
)
_PERSON = re.compile(rf"(.*_)?({_PEOPLE})_?(id|uuid|guid|key|no|nr|num|number|code|hash|name)|{_PEOPLE}|uid|e_?mail")
_ANY_ID = re.compile(r"(.*_)?(id|uuid|guid)|(account|household|device|session|cookie)_?(id|no|number)?")
_CODE = re.compile(r"[\w.+-]*[\d@][\w.@+-]*")


def find_id(table: Table, free: list[str]) -> list[str]:
    """Name the free column whose ids recur, if there is one. That of a person comes before any other."""
    people = {}
    others = {}
    for name in free:
        cells = table.frame[name]
        is_person = _PERSON.fullmatch(name) is not None
        is_named = is_person or _ANY_ID.fullmatch(name) is not None
        if not (is_named or _holds_codes(cells)) or cells.is_unique:
            continue
        text = as_usual_categories(cells)
        counts = text[text != ""].value_counts()
        if is_person and FEW_VALUES < len(counts) < counts.sum():
            people[name] = len(counts)
        is_category = not is_named and 2 * counts.head(MAX_CATEGORIES).sum() > counts.sum()
        if not is_category and MAX_CATEGORIES < len(counts) <= (1 - MIN_REPEATS) * counts.sum():
            others[name] = len(counts)
    return sorted(people, key=people.__getitem__)[:1] or sorted(others, key=others.__getitem__)[-1:]


def read_ids(cells: pd.Series) -> Array:
    """Number each row by the first row that has its id. A row without one stands alone."""
    text = as_usual_categories(cells).to_numpy()
    codes, distinct = pd.factorize(text)
    _, first_rows, counts = np.unique(codes, return_index=True, return_counts=True)
    is_placeholder = (counts > PLACEHOLDER_SHARE * len(text)) & (len(distinct) > FEW_VALUES)
    return np.where((text == "") | is_placeholder[codes], np.arange(len(text)), first_rows[codes])


def _holds_codes(cells: pd.Series) -> bool:
    """Whether a column begins with text such as `C104` or an e-mail address."""
    first = cells.dropna().head(100)
    if first.empty or is_mostly_numbers(first) or holds_dates(first):
        return False
    return bool(as_categories(first).map(lambda cell: _CODE.fullmatch(cell) is not None).mean() > 0.5)

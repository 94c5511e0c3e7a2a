"""Numbers as spreadsheets show them."""

import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd

from litpolicy.lm.packing import Array

_GROUPED = re.compile(r"-?[1-9]\d{0,2}([, ']\d{3})+(\.\d+)?")


def numbers(cells: "pd.Series[Any]") -> Array:
    """A column as floats, with NaN for whatever is not a number."""
    if pd.api.types.is_datetime64_any_dtype(cells) or pd.api.types.is_timedelta64_dtype(cells):
        return np.full(len(cells), np.nan)
    if not pd.api.types.is_numeric_dtype(cells):
        codes, distinct = pd.factorize(cells.astype("string"))
        values: Array = np.array([*map(number, distinct), np.nan])[codes]
        return values
    return cells.to_numpy(np.float64, na_value=np.nan)


def number(cell: str) -> float:
    """A number as a spreadsheet may show it: `$1,234.5`, `(0.3)`, `−0.3` or `TRUE`."""
    text = unicodedata.normalize("NFKC", cell).strip().lower().replace("−", "-")
    text = re.sub(r"\s?[$€£¥₹₩]\s?", "", text, count=1)
    if text[:1] + text[-1:] == "()" or text.endswith("-"):
        text = "-" + text.strip("()-")
    if _GROUPED.fullmatch(text):
        text = re.sub("[, ']", "", text)
    try:
        return float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        return np.nan

"""Read a table's cells as numbers, in the forms that spreadsheets and exports give them."""

import re
import unicodedata

import numpy as np
import pandas as pd

from litpolicy.runtime.types import Array

_CURRENCIES = "$€£¥₹₩"
# A small m could be minutes, metres or thousandths.
_EXPONENTS = {"%": -2, "¢": -2, "k": 3, "K": 3, "M": 6, "B": 9, "T": 12}
_CURRENCY = re.compile(rf"\s?[{_CURRENCIES}]\s?")
_GROUPED = re.compile(r"[-+]?[1-9](\d{0,2}((,\d{3})+|([ '’]\d{3})+)|\d?(,\d\d)+,\d{3})(\.\d+)?")  # or as in India
_TRUTH_VALUES = {"true": "1", "false": "0"}
_SPACES = " \u00a0\u202f"


def _number_pattern(decimal: str, thousands: str) -> str:
    """Describe the numbers that have these marks, with whatever `parse_number` allows around them."""
    around = f"[-+−(){_CURRENCIES}{''.join(_EXPONENTS)}{_SPACES}]*"
    by_threes = rf"\d{{0,2}}(?:(?:[{thousands}]\d{{3}})+|(?:[{_SPACES}'’]\d{{3}})+)"
    as_in_india = rf"\d?(?:[{thousands}]\d\d)+[{thousands}]\d{{3}}"
    grouped = f"[1-9](?:{by_threes}|{as_in_india})"
    plain = rf"(?:\d+(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?"
    return rf"{around}(?:{grouped}(?:[{decimal}]\d+)?|{plain}){around}"


WITH_POINT = _number_pattern(".", ",")
WITH_COMMA = _number_pattern(",", ".")
NUMBER = re.compile(f"{WITH_POINT}|{WITH_COMMA}")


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


def parse_small_number(cell: object) -> float:
    """Parse a number too small to have thousands, such as a weight or a grade. A comma in one is its decimal mark."""
    return parse_number(str(cell).replace(",", "."))


def parse_number(cell: str) -> float:
    """Parse a number with a decimal point, such as `$1,234.5`, `(0.3)`, `4.96K`, `5%` or `TRUE`, or else give NaN."""
    text = unicodedata.normalize("NFKC", cell).strip().replace("−", "-")
    text = _CURRENCY.sub("", text, count=1)
    if (text.startswith("(") and text.endswith(")")) or text.endswith("-"):
        text = "-" + text.strip("()-")
    exponent = ""
    if text[-1:] in _EXPONENTS and text[:-1].rstrip()[-1:].isdigit():
        exponent = f"e{_EXPONENTS[text[-1]]}"
        text = text[:-1].rstrip()
    if _GROUPED.fullmatch(text):
        text = re.sub("[, '’]", "", text)
    try:
        return float(_TRUTH_VALUES.get(text.lower(), text) + exponent)
    except ValueError:
        return np.nan

"""Write a table as CSV, so that its text stays text."""

import csv
import json
from pathlib import Path
from typing import Any

import pandas as pd

FORMULA_SIGNS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def write_csv(table: pd.DataFrame, file: Path) -> None:
    """Write a table without its index."""
    texts = table.select_dtypes(exclude=["number", "bool", "datetime", "datetimetz"]).columns
    table = table.assign(**{name: table[name].map(_cell) for name in texts})
    # The writer quotes a line feed by itself, but not a carriage return, at which readers also end the row.
    has_return = any("\r" in str(cell) for cells in (table.columns, *(table[name] for name in texts)) for cell in cells)
    quoting: Any = csv.QUOTE_NONNUMERIC if has_return else csv.QUOTE_MINIMAL
    table.rename(columns=_cell).to_csv(file, index=False, quoting=quoting)


def _cell(value: object) -> Any:
    """Prepare a cell for a CSV file. An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and (value.startswith(("\t", "\r")) or value.lstrip().startswith(FORMULA_SIGNS)):
        return f"'{value}"
    return value

"""Read a whole table into memory, from text, JSON, Parquet or Feather files as people save them."""

from .header import DATE, numbered_names
from .reading import read_table
from .table import Table, first_row
from .totals import TOTALS_REASON, are_labels_of_totals, total_rows

__all__ = [
    "DATE",
    "TOTALS_REASON",
    "Table",
    "are_labels_of_totals",
    "first_row",
    "numbered_names",
    "read_table",
    "total_rows",
]

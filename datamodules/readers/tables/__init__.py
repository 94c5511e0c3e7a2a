"""Read a whole table into memory, from text, JSON, Parquet or Feather files as people save them."""

from .header import DATE, numbered_names
from .reading import read_table
from .table import Table, first_row

__all__ = ["DATE", "Table", "first_row", "numbered_names", "read_table"]

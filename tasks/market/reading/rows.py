"""Choose the usable rows of a table of markets or bars, and count the others."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from litpolicy.data.account import Entry
from litpolicy.data.readers.cells import is_mostly_numbers, read_numbers
from litpolicy.data.readers.tables import Table
from litpolicy.data.readers.times import in_one_unit
from litpolicy.errors import require
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Array

from .roles import Roles, free_columns


@dataclass(frozen=True)
class TableReading:
    """How a series was found in its table."""

    roles: Roles
    rows: Array  # each of the series' rows' row in the table
    time: Array  # of every row of the table, those left out included
    left_out: list[Entry]

    def warn(self, warnings: Warnings) -> None:
        """Say what was left out, for a command that prints no account of its input."""
        for entry in self.left_out:
            share = f"{entry.count:,} of {len(self.time):,} rows"
            warnings.add(f"{share} are left out: {entry.reason} (first at {entry.first}).")


class RowFilter:
    """Counts the rows that are left out, and refuses a table in which over half of the rows are bad."""

    def __init__(self, table: Table) -> None:
        self.keep = np.ones(len(table.frame), bool)
        self.left_out: list[Entry] = []
        self._table = table
        self._bad_rows = 0

    def set_aside(self, flags: Array, reason: str, remedy: str = "") -> int:
        """Drop the flagged rows, and return their number. A row is counted under the first reason that it meets."""
        flags = flags & self.keep
        count = int(flags.sum())
        if count:
            self.keep[flags] = False
            self.left_out.append(Entry(count, reason, self._table.where(flags.argmax()), remedy))
        return count

    def leave_out(self, bad: Array, reason: str, remedy: str = "") -> None:
        """Drop the flagged rows as bad ones."""
        count = self.set_aside(bad, reason, remedy)
        self._bad_rows += count
        if count:
            cause = f"{self.left_out[-1].first}: {reason}, as in {count:,} of {len(bad):,} rows."
            require(self._bad_rows <= self.keep.sum(), f"{cause} Too few are left. {remedy}".strip())

    def require_number(self, name: str, values: Array, matters: Array | bool = True) -> None:
        """Drop the rows in which a feature matters, and has no number."""
        remedy = f"List the features without '{name}' in data.features."
        self.leave_out(~(np.abs(values) < 1e30) & matters, f"'{name}' is empty, infinite or not a number", remedy)


def other_column(role: str) -> str:
    """Write the remedy for bad cells in a role's column."""
    return f"Correct them, or name another column with data.columns.{role}."


def read_features(table: Table, names: list[str]) -> dict[str, Array]:
    """Read some columns as numbers. Times among them are put in one unit."""
    columns = {name: read_numbers(table.frame[name]) for name in names}
    return columns | {name: in_one_unit(values) for name, values in columns.items() if "time" in name.split("_")}


def repeated_rows(table: Table, time: Array, ids: Array, keep: Array) -> tuple[Array, Array]:
    """Flag the rows with an earlier row's time and id: those that are exact copies, and those that differ from it."""
    keys = pd.DataFrame({"time": time, "id": ids})[keep]
    suspects = keys.index[keys.duplicated(keep=False)]
    copies = np.zeros(len(time), bool)
    copies[suspects] = table.frame.loc[suspects].astype(str).duplicated()
    distinct = suspects[~copies[suspects]]
    clashes = np.zeros(len(time), bool)
    clashes[distinct] = keys.loc[distinct].duplicated()
    return copies, clashes


def separating_column(table: Table, roles: Roles, time: Array, rows: Array) -> str | None:
    """Find a column of a few names that tells apart all those of some rows which have one time, as symbols do."""
    for name in free_columns(table, roles):
        cells = table.frame[name][rows]
        if cells.nunique() <= len(cells) / 2 and not is_mostly_numbers(cells):
            keys = pd.DataFrame({"time": time[rows], "name": cells.astype(str).to_numpy()})
            if not keys.duplicated().any():
                return name
    return None

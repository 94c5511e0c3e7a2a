"""A market table, read and split, for training or as a trained policy saw it."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..errors import UsageError, brief, require
from ..notices import Warnings
from ..tasks.market.splits import split_rows
from ..tasks.market.states import OUTCOME, Layout
from .base import SPLITS
from .market_table import Reading, need_columns, read_market
from .sources import SPLIT_NAMES
from .tables import Table


@dataclass(frozen=True)
class Schema:
    """All that is needed to turn another table into the same states."""

    roles: dict[str, str]
    layout: Layout
    max_gap: float

    def as_dict(self) -> dict[str, Any]:
        """For a checkpoint or an export."""
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Schema":
        """The reverse of `as_dict`."""
        return cls(stored["roles"], Layout(**stored["layout"]), stored["max_gap"])

    def read(self, table: Table, warnings: Warnings, time_format: str | None, *, to_act: bool) -> Reading:
        """Read a table the way the training table was read."""
        asks = (self.roles.get("up_ask"), self.roles.get("down_ask"))
        features = [name for name in (*self.layout.known, *self.layout.past) if name not in (OUTCOME, *asks)]
        roles = {role: name for role, name in self.roles.items() if role != "split" or name in table.frame.columns}
        need_columns(table, list(dict.fromkeys([*roles.values(), *features])), "the policy was trained with")
        needed_now = list(self.layout.known) if to_act else None
        return read_market(
            table, roles, features, warnings, time_format=time_format, max_gap=self.max_gap, needed_now=needed_now
        )


def split_market(
    table: Table, reading: Reading, val_fraction: float, test_fraction: float, embargo: int
) -> dict[str, range]:
    """The rows of each split that was asked for: train first, then validation, then test."""
    count = len(reading.market)
    test_start = round(count * (1 - test_fraction))
    val_start = max(0, test_start - round(count * val_fraction))
    if "split" in reading.roles:
        val_start, test_start = _stated_cuts(table, reading)
        if val_start == test_start:
            val_start = round(test_start * (1 - val_fraction))
    cuts = zip(SPLITS, (0, val_start, test_start), (val_start, test_start, count), strict=True)
    return {split: split_rows(reading.market, start, stop, embargo) for split, start, stop in cuts if start < stop}


def _stated_cuts(table: Table, reading: Reading) -> tuple[int, int]:
    cells = table.frame[reading.roles["split"]].iloc[reading.rows]
    names = cells.astype("string").str.strip().str.lower().map(SPLIT_NAMES)
    if (unknown := names.isna()).any():
        row = int(unknown.idxmax())
        raise UsageError(f"{table.where(row)}: unknown split '{brief(cells[row], 40)}'. Use train, val or test.")
    order = pd.Categorical(names, SPLITS).codes
    backwards = np.flatnonzero(np.diff(order) < 0)
    require(
        not len(backwards),
        f"{table.where(reading.rows[backwards[0] + 1 if len(backwards) else 0])}: the splits are not in time order "
        "(train, val, test), which would leak the future. Correct them, or set data.columns.split to null.",
    )
    return int(np.sum(order < 1)), int(np.sum(order < 2))

"""Up/down markets: a timeline with the price of a share on each side."""

from dataclasses import dataclass, replace

import numpy as np

from litpolicy.runtime.types import Array

from .series.timeline import Timeline

ASSUMED_ASK = 0.51


@dataclass(frozen=True, kw_only=True)
class Market(Timeline):
    """A checked market table in time order. Each event is one market, whose winning share pays 1."""

    up_ask: Array
    down_ask: Array
    is_flat: Array | None = None  # where the rows are bars: those that closed at their open, and count as Up

    @property
    def lean(self) -> Array:
        """For each row, the outcome that its asks expect, from -1 to 1."""
        lean: Array = (self.up_ask - self.down_ask) / (self.up_ask + self.down_ask)
        return lean

    def with_next_market(self) -> "Market":
        """Add a row for the market that opens one step after the last row. It has the assumed ask, and no values."""
        time = self.time[-1] + round(self.step)
        return replace(
            self,
            time=np.append(self.time, time),
            event=np.append(self.event, len(self.last_row)),
            end=np.append(self.end, max(time, self.end.max()) + 1),
            outcome=np.append(self.outcome, np.int8(0)),
            up_ask=np.append(self.up_ask, ASSUMED_ASK),
            down_ask=np.append(self.down_ask, ASSUMED_ASK),
            columns={name: np.append(values, np.nan) for name, values in self.columns.items()},
            is_flat=None,
        )


def are_payouts(up_ask: Array, down_ask: Array, outcome: Array) -> bool:
    """Whether two "asks" are really what the shares paid in the end."""
    usable = (outcome != 0) & np.isfinite(up_ask) & np.isfinite(down_ask)
    settled = (np.abs(up_ask - (outcome > 0)) <= 0.02) & (np.abs(down_ask - (outcome < 0)) <= 0.02)
    return bool(usable.any() and settled[usable].mean() >= 0.95)

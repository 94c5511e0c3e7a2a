"""The state at a row: stationary feature history, without anything that is not known yet."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from litpolicy.runtime.types import Array

from .market import Market
from .simulator import fee_at

ACCOUNT = ("drawdown", "max_drawdown", "staked_up", "staked_down")
COSTS = ("up_cost", "down_cost")
OUTCOME = "(outcome)"  # brackets never survive in a column's name, so this cannot clash with one


@dataclass(frozen=True)
class Layout:
    """What a state is made of. It is chosen on the training rows and stored with the weights.

    Each map goes from a column to its form: `value`, `change`, `return` (of the logarithm),
    `log_change` (of log(1 + x)) or `vs_open` (log ratio to the bar's open).
    """

    history_length: int
    known: dict[str, str]  # seen for each of the latest rows, the current one included
    past: dict[str, str]  # seen for each of the latest resolved markets, as of its last row
    open_column: str | None = None
    fee: list[float] | None = None  # the fee's rate and exponent, where a state shows what each side costs now

    @property
    def names(self) -> list[str]:
        """The name of each number in a state. `[0]` is the current row, `[-1]` the one before."""
        length = self.history_length
        known = [f"{name}:{form}[{lag}]" for lag in range(1 - length, 1) for name, form in self.known.items()]
        past = [f"{name}:{form}[{lag}]" for lag in range(-length, 0) for name, form in self.past.items()]
        return [*known, *past, *(COSTS if self.fee else ()), *ACCOUNT]

    def inputs_of(self, column: str) -> list[int]:
        """List the places in a state that show a column."""
        columns = [*list(self.known) * self.history_length, *list(self.past) * self.history_length]
        return [place for place, name in enumerate(columns) if name == column]

    @property
    def is_past(self) -> list[bool]:
        """For each number in a state, whether a later value of its column is in the state too."""
        older = self.history_length - 1
        flags = [
            flag for forms in (self.known, self.past) for flag in [True] * (older * len(forms)) + [False] * len(forms)
        ]
        return flags + [False] * (len(self.names) - len(flags))


def wanders(values: Array) -> bool:
    """Whether a series is a level, such as a price: most of its variance lies between distant periods."""
    periods = min(20, len(values) // 10)
    if periods < 2 or values.var() == 0:
        return False
    means = np.array([part.mean() for part in np.array_split(values, periods)])
    return bool(means.var() > 0.5 * values.var())


def stationary(market: Market, name: str, form: str, rows: Array | slice, open_column: str | None) -> Array:
    """Compute a column at the given rows in one of `Layout`'s forms."""
    column = market.outcome if name == OUTCOME else market.columns[name]
    values: Array = column[rows].astype(np.float64)
    with np.errstate(all="ignore"):
        if form == "vs_open":
            assert open_column is not None
            values = np.log(values / market.columns[open_column][rows])
        elif form == "return":
            values = _differences(np.log(values), market.stretch_start[rows])
        elif form == "log_change":
            values = _differences(np.log1p(values), market.stretch_start[rows])
        elif form != "value":
            values = _differences(values, market.stretch_start[rows])
        return np.nan_to_num(values.astype(np.float32), nan=0.0, posinf=0.0, neginf=0.0)


def _differences(level: Array, stretch_start: Array) -> Array:
    """Subtract from each value the one before it. A difference is 0 where it would span a long gap."""
    same_stretch = np.diff(stretch_start, prepend=-1) == 0
    return np.where(same_stretch, np.diff(level, prepend=level[:1]), 0.0)


class States:
    """The states of a market's rows. Each feature is stored once: a state is two windows, plus the account."""

    def __init__(self, market: Market, layout: Layout) -> None:
        def table(forms: dict[str, str], rows: Array | slice, count: int) -> Tensor:
            values = np.empty((count, len(forms)), np.float32)
            for index, (name, form) in enumerate(forms.items()):
                values[:, index] = stationary(market, name, form, rows, layout.open_column)
            return torch.from_numpy(values)

        self.length = layout.history_length
        self.known = table(layout.known, slice(None), len(market))  # (rows, known columns)
        self.past = table(layout.past, market.last_row, len(market.last_row))  # (markets, past columns)
        self.resolved = torch.from_numpy(market.resolved)
        costs = np.empty((len(market), 0))
        if layout.fee:
            asks = np.column_stack([market.up_ask, market.down_ask])
            costs = asks + fee_at(asks, *layout.fee)
        self._host_costs = costs.astype(np.float32)
        self.costs = torch.from_numpy(self._host_costs)  # (rows, 2 or 0)
        self._host = (self.known.numpy(), self.past.numpy(), market.resolved)  # these stay on the CPU

    def to(self, device: torch.device) -> None:
        """Keep the store on the device where batches are gathered."""
        self.known = self.known.to(device)
        self.past = self.past.to(device)
        self.resolved = self.resolved.to(device)
        self.costs = self.costs.to(device)

    def gather(self, rows: Tensor, accounts: Tensor) -> Tensor:
        """Gather the states (batch, size) of ready rows (batch,) with their accounts (batch, 4)."""
        known = self._windows(self.known).index_select(0, rows + 1 - self.length)
        past = self._windows(self.past).index_select(0, self.resolved[rows] - self.length)
        return torch.cat([known, past, self.costs[rows], accounts], dim=1)

    def features(self, rows: Array) -> Array:
        """Gather the states of ready rows without an account, on the CPU."""
        known, past, resolved = self._host
        latest_rows = self._windows(torch.from_numpy(known)).numpy()[rows + 1 - self.length]
        latest_markets = self._windows(torch.from_numpy(past)).numpy()[resolved[rows] - self.length]
        return np.concatenate([latest_rows, latest_markets, self._host_costs[rows]], axis=1)

    def at(self, row: int, account: tuple[float, ...]) -> Array:
        """Return the state (size,) of one ready row, for the simulator's row-by-row loop."""
        known, past, resolved = self._host
        latest_rows = known[row + 1 - self.length : row + 1]
        latest_markets = past[resolved[row] - self.length : resolved[row]]
        parts = (latest_rows.ravel(), latest_markets.ravel(), self._host_costs[row], account)
        return np.concatenate(parts, dtype=np.float32)

    def moments(self, stop: int, accounts: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the mean and deviation of each number in a state, from the rows before `stop` alone."""
        known, past, resolved = self._host
        blocks = [(known[:stop], self.length), (past[: resolved[stop - 1]], self.length)]
        blocks += [(self._host_costs[:stop], 1), (accounts.cpu().numpy(), 1)]
        mean = []
        std = []
        for block, repeats in blocks:  # column by column, so that the float64 copy stays small
            mean.append(np.tile([column.mean(dtype=np.float64) for column in block.T], repeats))
            std.append(np.tile([column.std(dtype=np.float64) for column in block.T], repeats))
        return torch.tensor(np.concatenate(mean)).float(), torch.tensor(np.concatenate(std)).float()

    def _windows(self, table: Tensor) -> Tensor:
        """Return a view whose row i holds the table's rows i to i + length, flattened. Nothing is copied."""
        count, width = table.shape
        return table.as_strided((count - self.length + 1, self.length * width), (width, 1))

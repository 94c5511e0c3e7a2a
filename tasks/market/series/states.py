"""The state at a row: stationary feature history, without anything that is not known yet."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from litpolicy.errors import require
from litpolicy.runtime.types import Array

from .timeline import Timeline

OUTCOME = "(outcome)"  # brackets never survive in a column's name, so this cannot clash with one


@dataclass(frozen=True)
class Layout:
    """The history that a state begins with. It is chosen on the training rows and stored with the weights.

    Each map goes from a column to its form: `value`, `change`, `return` (of the logarithm),
    `log_change` (of log(1 + x)) or `vs_open` (log ratio to the bar's open).
    """

    history_length: int
    known: dict[str, str]  # seen for each of the latest rows, the current one included
    past: dict[str, str]  # seen for each of the latest resolved events, as of its last row
    open_column: str | None = None

    @property
    def names(self) -> list[str]:
        """The name of each number in a state. `[0]` is the current row, `[-1]` the one before."""
        length = self.history_length
        known = [f"{name}:{form}[{lag}]" for lag in range(1 - length, 1) for name, form in self.known.items()]
        past = [f"{name}:{form}[{lag}]" for lag in range(-length, 0) for name, form in self.past.items()]
        return [*known, *past]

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


def choose_layout(
    timeline: Timeline,
    roles: dict[str, str],
    stop: int,
    history_length: int,
    *,
    quotes: Collection[str] = (),
    known: Collection[str] = (),
    levels: Collection[str] | None = None,
) -> Layout:
    """Sort the columns into those known at once and those known later, and give each a stationary form.

    Only the rows before `stop` are looked at. `known` and `levels` are `data.known_at_decision` and `.level_columns`.
    `quotes` are the prices on offer at a row, which are shown at once and as they are.
    """
    role_of = {column: role for role, column in roles.items()}
    open_column = roles["open"] if roles.get("open") in timeline.columns else None
    last_rows = timeline.last_row[timeline.last_row < stop]
    known_forms = {}
    past_forms = {OUTCOME: "value"}
    for name, column in sorted(timeline.columns.items()):
        role = role_of.get(name)
        if name in quotes:
            known_forms[name] = "value"
            continue
        is_level = None if levels is None else name in levels
        if name in known:
            known_forms[name] = _form(column[:stop], role, is_level, has_open=bool(open_column))
        else:
            past_forms[name] = _form(column[last_rows], role, is_level, has_open=bool(open_column))
    if "vs_open" in known_forms.values():
        require(open_column in known, f"List '{open_column}' in data.known_at_decision too: prices are relative to it.")
    return Layout(history_length, known_forms, past_forms, open_column)


def _form(values: Array, role: str | None, is_level: bool | None, *, has_open: bool) -> str:
    """Choose one of `Layout`'s forms for a column. Where `is_level` is None, its values decide that."""
    positive = bool((values > 0).all())
    if role in ("high", "low", "close") and has_open and positive:
        return "vs_open"
    if role == "volume" and (values >= 0).all():
        return "log_change"
    if role in ("open", "close") or is_level or (is_level is None and wanders(values)):
        return "return" if positive else "change"
    return "value"


def wanders(values: Array) -> bool:
    """Whether a series is a level, such as a price: most of its variance lies between distant periods."""
    periods = min(20, len(values) // 10)
    if periods < 2 or values.var() == 0:
        return False
    means = np.array([part.mean() for part in np.array_split(values, periods)])
    return bool(means.var() > 0.5 * values.var())


def stationary(timeline: Timeline, name: str, form: str, rows: Array | slice, open_column: str | None) -> Array:
    """Compute a column at the given rows in one of `Layout`'s forms."""
    column = timeline.outcome if name == OUTCOME else timeline.columns[name]
    values: Array = column[rows].astype(np.float64)
    with np.errstate(all="ignore"):
        if form == "vs_open":
            assert open_column is not None
            values = np.log(values / timeline.columns[open_column][rows])
        elif form == "return":
            values = _differences(np.log(values), timeline.stretch_start[rows])
        elif form == "log_change":
            values = _differences(np.log1p(values), timeline.stretch_start[rows])
        elif form != "value":
            values = _differences(values, timeline.stretch_start[rows])
        return np.nan_to_num(values.astype(np.float32), nan=0.0, posinf=0.0, neginf=0.0)


def _differences(level: Array, stretch_start: Array) -> Array:
    """Subtract from each value the one before it. A difference is 0 where it would span a long gap."""
    same_stretch = np.diff(stretch_start, prepend=-1) == 0
    return np.where(same_stretch, np.diff(level, prepend=level[:1]), 0.0)


class States:
    """The states of a timeline's rows. Each feature is stored once: a state is two windows, `current` and the account.

    Args:
        current: Numbers that a state shows for its own row alone (rows, any number).
    """

    def __init__(self, timeline: Timeline, layout: Layout, current: Array | None = None) -> None:
        def table(forms: dict[str, str], rows: Array | slice, count: int) -> Tensor:
            values = np.empty((count, len(forms)), np.float32)
            for index, (name, form) in enumerate(forms.items()):
                values[:, index] = stationary(timeline, name, form, rows, layout.open_column)
            return torch.from_numpy(values)

        self.length = layout.history_length
        self.known = table(layout.known, slice(None), len(timeline))  # (rows, known columns)
        self.past = table(layout.past, timeline.last_row, len(timeline.last_row))  # (events, past columns)
        self.resolved = torch.from_numpy(timeline.resolved)
        self._host_current = np.empty((len(timeline), 0), np.float32) if current is None else current.astype(np.float32)
        self.current = torch.from_numpy(self._host_current)
        self._host = (self.known.numpy(), self.past.numpy(), timeline.resolved)  # these stay on the CPU

    def to(self, device: torch.device) -> None:
        """Keep the store on the device where batches are gathered."""
        self.known = self.known.to(device)
        self.past = self.past.to(device)
        self.resolved = self.resolved.to(device)
        self.current = self.current.to(device)

    def gather(self, rows: Tensor, accounts: Tensor) -> Tensor:
        """Gather the states (batch, size) of ready rows (batch,) with their accounts (batch, any size)."""
        known = self._windows(self.known).index_select(0, rows + 1 - self.length)
        past = self._windows(self.past).index_select(0, self.resolved[rows] - self.length)
        return torch.cat([known, past, self.current[rows], accounts], dim=1)

    def features(self, rows: Array) -> Array:
        """Gather the states of ready rows without an account, on the CPU."""
        known, past, resolved = self._host
        latest_rows = self._windows(torch.from_numpy(known)).numpy()[rows + 1 - self.length]
        latest_events = self._windows(torch.from_numpy(past)).numpy()[resolved[rows] - self.length]
        return np.concatenate([latest_rows, latest_events, self._host_current[rows]], axis=1)

    def at(self, row: int, account: tuple[float, ...]) -> Array:
        """Return the state (size,) of one ready row, for the simulator's row-by-row loop."""
        known, past, resolved = self._host
        latest_rows = known[row + 1 - self.length : row + 1]
        latest_events = past[resolved[row] - self.length : resolved[row]]
        parts = (latest_rows.ravel(), latest_events.ravel(), self._host_current[row], account)
        return np.concatenate(parts, dtype=np.float32)

    def moments(self, stop: int, accounts: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the mean and deviation of each number in a state, from the rows before `stop` alone."""
        known, past, resolved = self._host
        blocks = [(known[:stop], self.length), (past[: resolved[stop - 1]], self.length)]
        blocks += [(self._host_current[:stop], 1), (accounts.cpu().numpy(), 1)]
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

"""Unroll a table whose rows each hold many steps, as RLlib's sample batches and most episode files do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from litpolicy.data.readers.files import column_key
from litpolicy.data.readers.tables import Table
from litpolicy.errors import brief, require
from litpolicy.runtime.types import Array

from .lists import first_list, list_in
from .roles import END_FLAGS, GivenRoles, named_roles

NEVER_REPEATED = ("action", "candidate", "observation")  # in the row of an episode's last state


@dataclass(frozen=True, kw_only=True)
class UnrolledTable(Table):
    """A table with one row for each step, of which several came from one row of a file."""

    steps: Array  # each row's place within that row

    def where(self, row: int | np.integer) -> str:
        """Name a step's place, for a message."""
        return f"{super().where(row)}, step {self.steps[row]}"


def row_ends(table: Table) -> Array:
    """Flag the steps that were the last in a row of many."""
    if isinstance(table, UnrolledTable):
        ends: Array = np.roll(table.steps, -1) == 0
        return ends
    return np.zeros(len(table.frame), bool)


def unroll_log(table: Table, given: GivenRoles) -> Table:
    """Give each step a row, where a row has a list of rewards and of actions, or a list of steps as objects.

    One observation more than there are rewards is the episode's last state, which gets a row without an action.
    """
    table = _with_lists_for_objects(table, given)
    roles = named_roles(list(table.frame.columns), given)
    lists = _list_columns(table, [name for name, role in roles.items() if role in ("reward", "action")])
    rewards = [name for name in lists if roles[name] == "reward"]
    if not rewards or len(lists) == len(rewards):
        return table
    counts = _lengths(lists[rewards[0]])
    if counts.max() <= 1 and not _has_nested_observations(table, roles):  # as a vector of one environment gives them
        return table
    return _unrolled(table, roles, counts)


def unroll_observations(table: Table, given: GivenRoles) -> Table:
    """Give each step a row, where a row may have nothing but a list of the given observations."""
    table = _with_lists_for_objects(table, given)
    unrolled = unroll_log(table, given)
    if unrolled is not table:
        return unrolled
    roles = {name: role for name, role in named_roles(list(table.frame.columns), given).items() if role in given}
    wanted = list(given["observation"] or ())
    for name, cells in _list_columns(table, [name for name, role in roles.items() if role == "observation"]).items():
        size = sum(name in (column, column.rpartition("_")[0]) for column in wanted)
        first = first_list(table.frame[name])
        is_one_step = name not in wanted and sum(np.size(item) for item in first) == size
        if not is_one_step and len(first) and np.size(first[0]) == size:
            return _unrolled(table, roles, _lengths(cells))
    return table


def _with_lists_for_objects(table: Table, given: GivenRoles) -> Table:
    """Turn a column such as `steps`, whose cells list an object for each step, into a column of lists for each key."""
    if "action" in named_roles(list(table.frame.columns), given).values():
        return table
    for name in table.frame.columns:
        first = first_list(table.frame[name])
        if first is None or not len(first) or not isinstance(first[0], dict):
            continue
        if not {"observation", "action"} & set(named_roles(list(map(column_key, first[0])), given).values()):
            continue
        episodes = _list_columns(table, [name])[name]
        for row, steps in enumerate(episodes):
            is_objects = steps is not None and all(isinstance(step, dict) for step in steps)
            require(is_objects, f"{table.where(row)}: '{name}' is not a list of objects, as the first is.")
        keys = dict.fromkeys(key for steps in episodes for step in steps for key in step)
        columns = {column_key(key): [[step.get(key) for step in steps] for steps in episodes] for key in keys}
        frame = table.frame.drop(columns=[name, *columns], errors="ignore").join(pd.DataFrame(columns))
        return replace(table, frame=frame)
    return table


def _list_columns(table: Table, names: Sequence[str]) -> dict[str, list[Any]]:
    """Read those of some columns that hold lists. A cell without a list is None."""
    return {name: list(map(list_in, table.frame[name])) for name in names if first_list(table.frame[name]) is not None}


def _lengths(cells: list[Any]) -> Array:
    return np.array([0 if cell is None else len(cell) for cell in cells])


def _has_nested_observations(table: Table, roles: dict[str, str]) -> bool:
    firsts = (first_list(table.frame[name]) for name, role in roles.items() if role == "observation")
    return any(first is not None and len(first) and list_in(first[0]) is not None for first in firsts)


def _unrolled(table: Table, roles: dict[str, str], counts: Array) -> Table:
    """Unroll rows of `counts` steps. A value that is not a list holds for all of them, but an end flag for the last."""
    require(counts.all(), f"{table.where(counts.argmin())} has no list of steps, as the other rows have.")
    lists = _list_columns(table, list(table.frame.columns))
    surplus = {name: _lengths(cells) - counts for name, cells in lists.items()}
    fitting = [name for name in lists if np.isin(surplus[name], (0, 1)).all()]
    for name in roles:
        _require_steps(table, name, roles[name], surplus.get(name), counts)
    states = [name for name in fitting if roles.get(name) == "observation"]
    states = states or [name for name in fitting if name not in roles]
    totals = counts + np.any([surplus[name] > 0 for name in states], axis=0)
    origin = np.repeat(np.arange(len(counts)), totals)
    starts = np.cumsum(totals) - totals
    steps = np.arange(len(origin)) - starts[origin]

    frame = table.frame.iloc[origin].reset_index(drop=True)
    for name in frame.columns:
        role = roles.get(name)
        if name in fitting:
            frame[name] = pd.Series(_items(lists[name], totals, repeat_last=role not in NEVER_REPEATED))
        elif name in lists:
            frame[name] = None  # it is neither one value nor one for each step
        elif role in END_FLAGS:
            frame[name] = frame[name].astype(object).where(steps == totals[origin] - 1, None)
    files = [(int(starts[first]), label) for first, label in table.files]
    return UnrolledTable(frame, table.name, files, table.places[origin], steps=steps)


def _require_steps(table: Table, name: str, role: str, surplus: Array | None, counts: Array) -> None:
    """Refuse a column that has a role, but no value for each step. `surplus` is by how much its lists are longer."""
    if surplus is None:
        cell = table.frame[name].iloc[0]
        is_packed = role == "observation" and isinstance(cell, str) and len(cell) > 40
        require(
            not is_packed,
            f"{table.where(0)}: '{name}' is '{brief(cell, 20)}', not a list of numbers. RLlib packs it as a pickle, "
            "which is never loaded: write the log with output_compress_columns=[].",
        )
        return
    wrong = (surplus < 0) | (surplus > int(role not in ("action", "reward")))
    row = int(wrong.argmax())
    require(
        not wrong.any(), f"{table.where(row)}: '{name}' has {counts[row] + surplus[row]} items for {counts[row]} steps."
    )


def _items(cells: list[Any], totals: Array, *, repeat_last: bool) -> list[object]:
    """Put lists end to end, each cut or filled to its total."""
    items: list[object] = []
    for cell, total in zip(cells, totals.tolist(), strict=True):
        items.extend(cell[:total])
        items += [cell[-1] if repeat_last else None] * (total - len(cell))
    return items

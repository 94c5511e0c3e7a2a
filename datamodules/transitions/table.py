"""A log as a table with one row for each step."""

import re
from collections.abc import Mapping
from dataclasses import replace
from string import digits
from typing import Any

import numpy as np
import pandas as pd

from litpolicy.datamodules.readers.cells import numbers
from litpolicy.datamodules.readers.files import column_key
from litpolicy.datamodules.readers.records import structured
from litpolicy.datamodules.readers.splits import stated_splits
from litpolicy.datamodules.readers.tables import Table
from litpolicy.datamodules.readers.times import read_times
from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.lm.packing import Array
from litpolicy.runtime.messages import Warnings
from litpolicy.tasks.transitions.environment import refuse_images

from .arrays import NAMES, end_flags
from .log import Facts, Steps, checked_steps

SINGLE = {
    "episode": ("episode", "episode_id", "ep", "trajectory", "trajectory_id", "traj_id", "session_id"),
    "step": ("step", "t", "timestep", "time_step", "step_id", "time", "timestamp"),
    **{role: NAMES[role] for role in ("reward", "terminal", "timeout", "done")},
    "split": ("split",),
}
# A name, or a name and more: obs_0, obs_1, state_angle.
SEVERAL = {role: NAMES[role] for role in ("mask", "next_observation", "action", "observation")}
SEVERAL["mask"] += ("mask",)
END_WORDS = {"terminal": NAMES["terminal"], "timeout": (*NAMES["timeout"], "time_limit")}
Roles = dict[str, list[str]]


def spread_lists(table: Table) -> Table:
    """A column of lists becomes a column for each place: `obs` gives `obs_0`, `obs_1` and so on."""
    columns: dict[str, Any] = {}
    for name, cells in table.frame.items():
        first = structured(next(iter(cells.dropna()[:1]), None))
        if not isinstance(first, list | np.ndarray):
            columns[str(name)] = cells
            continue
        first = _nested(first)
        refuse_images(first.shape, None, table.name)
        values = np.full((len(cells), first.size), np.nan)
        for row, cell in cells.dropna().items():
            try:
                values[row] = _nested(structured(cell)).reshape(first.size)  # type: ignore[call-overload]
            except (TypeError, ValueError):
                place = table.where(int(str(row)))
                raise UsageError(f"{place}: '{name}' is not a list of {first.size} numbers, as the first is.") from None
        columns |= {f"{name}_{index}": values[:, index] for index in range(first.size)}
    return replace(table, frame=pd.DataFrame(columns))


def _nested(cell: Any) -> Array:
    """Parquet gives a list of lists as an array of arrays."""
    return np.array([_nested(part) for part in cell]) if getattr(cell, "dtype", None) == np.object_ else np.array(cell)


def find_roles(table: Table, given: Mapping[str, str | list[str] | None], warnings: Warnings) -> Roles:
    """The columns of each role: as mapped, or else by name. Observations default to all the remaining numbers."""
    every = [*SINGLE, *SEVERAL]
    free = list(table.frame.columns)
    roles = Roles()
    require(set(given) <= set(every), f"data.columns has no role {listing(set(given) - set(every))}: {listing(every)}.")
    has = f"It has: {listing(free)}."
    for role, names in given.items():
        roles[role] = []
        for name in map(column_key, [names] if isinstance(names, str) else names or []):
            found = [name] if name in free else [key for key in free if re.fullmatch(rf"{name}_\d+", key)]
            require(found, f"{table.name} lacks {name}, which data.columns.{role} names. {has}")
            roles[role] += found
    free = [name for name in free if not any(name in names for names in roles.values())]
    for role in (role for role in every if role not in given):
        if role in SINGLE:
            roles[role] = [name for name in SINGLE[role] if name in free][:1]
        else:
            found = [name for name in free if re.fullmatch(rf"({'|'.join(SEVERAL[role])})(_.+|\d+)?", name)]
            if all(name[-1] in digits for name in found):  # an environment gives obs_0 first, wherever it was saved
                found.sort(key=lambda name: (stem := name.rstrip(digits), int(name[len(stem) :])))
            exact = [name for name in found if name in SEVERAL[role]]  # `action` beside `action_prob`
            roles[role] = exact[:1] if role == "action" and exact else found
        free = [name for name in free if name not in roles[role]]
    if not roles["observation"]:
        free = [name for name in free if name not in SINGLE["step"] and not name.startswith("next_")]
        roles["observation"] = [name for name in free if np.isfinite(numbers(table.frame[name])).mean() >= 0.5]
    if unused := [name for name in table.frame.columns if not any(name in names for names in roles.values())]:
        warnings.add(f"These columns are not used: {listing(unused)}. To change that, set data.columns.observation.")
    for role in ("observation", "action", "reward"):
        require(roles[role], f"{table.name} has no {role} column; name it with data.columns.{role}. {has}")
    require(
        roles["terminal"] or roles["timeout"] or roles["done"],
        f"{table.name} has no end flags. Add a terminal or timeout column, or set data.columns.terminal. {has}",
    )
    return roles


def matrix(table: Table, names: list[str], optional: Array | None = None) -> Array:
    """(rows, names). In the `optional` rows an empty cell is 0."""
    values = np.stack([numbers(table.frame[name]) for name in names], 1)
    if optional is not None:
        values[optional[:, None] & table.frame[names].isna().to_numpy()] = 0
    for row, column in np.argwhere(~np.isfinite(values))[:1]:
        cell = table.frame[names[column]].iloc[row]
        what = "is empty or NaN" if pd.isna(cell) else f"is '{brief(cell, 40)}', not a finite number"
        raise UsageError(f"{table.where(row)}: '{names[column]}' {what}.")
    return values


def table_steps(table: Table, roles: Roles, time_format: str | None, labels: list[str] | None) -> Steps:
    """Rows are put in order by episode and step. A last row without an action holds the episode's final state."""
    split = stated_splits(table, next(iter(roles["split"]), None))
    count = len(table.frame)
    order, ends = _order(table, roles, split, time_format)
    final = table.frame[roles["action"]].isna().all(axis="columns").to_numpy()
    action, labels = _actions(table, roles["action"], final, labels)
    terminal, timeout = (np.zeros(count) if flags is None else flags.ravel()[order] for flags in _flags(table, roles))
    # The flag may stand beside the last action or beside the final state.
    early = np.roll(final[order], -1) & ~ends
    terminal, timeout = (np.where(early, 0, np.maximum(f, np.roll(f * early, 1))) for f in (terminal, timeout))
    last = ends if roles["episode"] else (terminal > 0) | (timeout > 0) | (np.arange(count) == count - 1)
    for row in np.flatnonzero(final[order] & ~last)[:1]:
        raise UsageError(f"{table.where(order[row])}: the action is empty, but the episode goes on.")
    for row in np.flatnonzero(((terminal == 1) | (timeout == 1)) & ~last)[:1]:
        raise UsageError(
            f"{table.where(order[row])}: an end flag is set, but its episode goes on. If the rows are not in order, "
            "name the column that orders them with data.columns.step."
        )
    others: dict[str, Any] = {
        role: matrix(table, roles[role], final)[order] for role in ("next_observation", "mask") if roles[role]
    }
    steps = checked_steps(
        table.name,
        matrix(table, roles["observation"])[order],
        action[order],
        matrix(table, roles["reward"], final)[order],
        terminal,
        np.maximum(timeout, ends),
        **others,
        where=lambda row: table.where(order[row]),
        facts=Facts(roles["observation"], roles["action"], labels),
    )
    return replace(steps, split=split[order]).without_final_rows(final[order])


def _order(table: Table, roles: Roles, split: Array, time_format: str | None) -> tuple[Array, Array]:
    """The rows in order, and which of those end an episode by their id alone."""
    count = len(table.frame)
    if not roles["episode"]:
        return np.arange(count), np.zeros(count, bool)
    episode = pd.factorize(table.frame[roles["episode"][0]].convert_dtypes(), sort=True)[0]
    for row in np.flatnonzero(episode < 0)[:1]:
        raise UsageError(f"{table.where(row)}: '{roles['episode'][0]}' is empty.")
    step = np.arange(count)
    if roles["step"]:
        counted = np.isfinite(numbers(table.frame[roles["step"][0]])).mean() >= 0.5
        step = matrix(table, roles["step"])[:, 0] if counted else read_times(table, roles["step"][0], time_format)
    order = np.lexsort((step, episode, split))
    ends = np.append((np.diff(episode[order]) != 0) | (np.diff(split[order]) != 0), True)
    for row in np.flatnonzero((np.diff(step[order]) == 0) & ~ends[:-1])[:1]:
        raise UsageError(
            f"{table.where(order[row + 1])} repeats a step of its episode, that of {table.where(order[row])}."
        )
    return order, ends


def _flags(table: Table, roles: Roles) -> tuple[Array | None, Array | None]:
    everywhere = np.ones(len(table.frame), bool)
    if roles["done"]:
        words = table.frame[roles["done"][0]].astype("string").fillna("").map(column_key)
        stated = {cause: words.isin(names).to_numpy() for cause, names in END_WORDS.items()}
        if (worded := stated["terminal"] | stated["timeout"]).any():
            for row in np.flatnonzero(~worded & ~words.isin(("", "0", "no", "false", "none")))[:1]:
                raise UsageError(f"{table.where(row)}: '{roles['done'][0]}' must be terminal, timeout or empty.")
            return stated["terminal"], stated["timeout"]
    given = (
        matrix(table, roles[role], everywhere) if roles[role] else None for role in ("terminal", "timeout", "done")
    )
    return end_flags(*given)


def _actions(table: Table, names: list[str], final: Array, labels: list[str] | None) -> tuple[Array, list[str] | None]:
    """Words are numbered in sorted order, or as a trained policy numbered them."""
    cells = table.frame[names[0]]
    if len(names) > 1 or np.isfinite(numbers(cells)[~final]).sum() * 2 >= (~final).sum():
        return matrix(table, names, final), None
    words = cells.astype("string").str.strip()
    labels = labels or sorted(words.dropna().unique())
    codes = pd.Index(labels).get_indexer(pd.Index(words))
    for row in np.flatnonzero((codes < 0) & ~final)[:1]:
        raise UsageError(f"{table.where(row)}: the action '{brief(cells.iloc[row], 40)}' is none of {listing(labels)}.")
    return codes[:, None], labels

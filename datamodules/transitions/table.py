"""Read a log from a table with one row for each step."""

from dataclasses import replace

import numpy as np
import pandas as pd

from litpolicy.datamodules.readers.cells import is_mostly_numbers, read_numbers, read_times
from litpolicy.datamodules.readers.files import column_key
from litpolicy.datamodules.readers.records import structured
from litpolicy.datamodules.readers.splits import stated_splits
from litpolicy.datamodules.readers.tables import Table
from litpolicy.errors import UsageError, brief, listing
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.observations import refuse_images

from .arrays import NAMES, end_flags
from .log import Log, Metadata, build_log
from .roles import Roles

# What a `done` column may hold in place of flags.
TERMINAL_WORDS = NAMES["terminal"]
TIMEOUT_WORDS = (*NAMES["timeout"], "time_limit")
NO_END_WORDS = ("", "0", "no", "false", "none")


def spread_lists(table: Table) -> Table:
    """Turn each column of lists into a column for each place: `obs` gives `obs_0`, `obs_1` and so on."""
    columns: dict[str, pd.Series | Array] = {}
    for name in table.frame.columns:
        cells = table.frame[name]
        filled = cells.dropna()
        first = structured(filled.iloc[0]) if len(filled) else None
        if isinstance(first, list | np.ndarray):
            values = _list_values(table, name, _as_array(first))
            columns |= {f"{name}_{index}": column for index, column in enumerate(values.T)}
        else:
            columns[name] = cells
    return replace(table, frame=pd.DataFrame(columns))


def _list_values(table: Table, name: str, first: Array) -> Array:
    """Read a column of lists as (rows, size), with NaN in the rows that are empty."""
    refuse_images(first.shape, None, table.name)
    cells = table.frame[name].dropna()
    values = np.full((len(table.frame), first.size), np.nan)
    for row, cell in zip(cells.index, cells, strict=True):
        try:
            values[row] = _as_array(structured(cell)).reshape(first.size)
        except (TypeError, ValueError):
            place = table.where(row)
            raise UsageError(f"{place}: '{name}' is not a list of {first.size} numbers, as the first is.") from None
    return values


def _as_array(cell: object) -> Array:
    """Convert a cell to one array. Parquet gives a list of lists as an array of arrays."""
    if isinstance(cell, np.ndarray) and cell.dtype == np.object_:
        return np.array([_as_array(part) for part in cell])
    return np.array(cell)


def read_matrix(table: Table, names: list[str], optional: Array | None = None) -> Array:
    """Read columns as (rows, names) of finite numbers. In the `optional` rows an empty cell is 0."""
    values = np.stack([read_numbers(table.frame[name]) for name in names], 1)
    if optional is not None:
        values[optional[:, None] & table.frame[names].isna().to_numpy()] = 0
    bad = np.argwhere(~np.isfinite(values))
    if len(bad):
        row, column = bad[0]
        cell = table.frame[names[column]].iloc[row]
        fault = "is empty or NaN" if pd.isna(cell) else f"is '{brief(cell, 40)}', not a finite number"
        raise UsageError(f"{table.where(row)}: '{names[column]}' {fault}.")
    return values


def log_from_table(table: Table, roles: Roles, time_format: str | None, labels: list[str] | None) -> Log:
    """Order a table's rows by episode and step. A last row without an action holds the episode's final state.

    `labels` are the action words of a trained policy, if there is one.
    """
    split = stated_splits(table, roles["split"][0] if roles["split"] else None)
    order, id_ends = _order(table, roles, split, time_format)
    final = table.frame[roles["action"]].isna().all(axis="columns").to_numpy()
    action, labels = _read_actions(table, roles["action"], final, labels)
    terminal, timeout = _ordered_flags(table, roles, order, id_ends, final[order])
    next_observation = None
    mask = None
    if roles["next_observation"]:
        next_observation = read_matrix(table, roles["next_observation"], final)[order]
    if roles["mask"]:
        mask = read_matrix(table, roles["mask"], final)[order]
    log = build_log(
        table.name,
        observation=read_matrix(table, roles["observation"])[order],
        action=action[order],
        reward=read_matrix(table, roles["reward"], final)[order],
        terminal=terminal,
        timeout=np.maximum(timeout, id_ends),
        next_observation=next_observation,
        mask=mask,
        where=lambda row: table.where(order[row]),
        metadata=Metadata(roles["observation"], roles["action"], labels),
    )
    return replace(log, split=split[order]).without_final_rows(final[order])


def _order(table: Table, roles: Roles, split: Array, time_format: str | None) -> tuple[Array, Array]:
    """Return the rows in order, and flag those of them that end an episode by their id alone."""
    count = len(table.frame)
    if not roles["episode"]:
        return np.arange(count), np.zeros(count, bool)
    episode_column = roles["episode"][0]
    episode, _ = pd.factorize(table.frame[episode_column].convert_dtypes(), sort=True)
    if (episode < 0).any():
        raise UsageError(f"{table.where(np.argmax(episode < 0))}: '{episode_column}' is empty.")
    step: Array
    if not roles["step"]:
        step = np.arange(count)
    elif is_mostly_numbers(table.frame[roles["step"][0]]):
        step = read_matrix(table, roles["step"])[:, 0]
    else:
        step = read_times(table, roles["step"][0], time_format)
    order = np.lexsort((step, episode, split))
    changes = (np.diff(episode[order]) != 0) | (np.diff(split[order]) != 0)
    repeated = (np.diff(step[order]) == 0) & ~changes
    if repeated.any():
        at = repeated.argmax()
        raise UsageError(
            f"{table.where(order[at + 1])} repeats a step of its episode, that of {table.where(order[at])}."
        )
    return order, np.append(changes, True)


def _ordered_flags(table: Table, roles: Roles, order: Array, id_ends: Array, final: Array) -> tuple[Array, Array]:
    """Read terminals and timeouts in order, each on its episode's last row. `id_ends` and `final` are in order too."""
    count = len(order)
    before_final = np.roll(final, -1) & ~id_ends

    def on_last_row(flags: Array | None) -> Array:
        """Move a flag that stands beside the last action to the final state after it."""
        flags = np.zeros(count) if flags is None else flags.ravel()[order]
        return np.where(before_final, 0, np.maximum(flags, np.roll(flags * before_final, 1)))

    stated_terminal, stated_timeout = _read_flags(table, roles)
    terminal = on_last_row(stated_terminal)
    timeout = on_last_row(stated_timeout)
    last = id_ends if roles["episode"] else (terminal > 0) | (timeout > 0) | (np.arange(count) == count - 1)
    early_final = order[final & ~last]
    if len(early_final):
        raise UsageError(f"{table.where(early_final[0])}: the action is empty, but the episode goes on.")
    early_flag = order[((terminal == 1) | (timeout == 1)) & ~last]
    if len(early_flag):
        raise UsageError(
            f"{table.where(early_flag[0])}: an end flag is set, but its episode goes on. If the rows are not in order, "
            "name the column that orders them with data.columns.step."
        )
    return terminal, timeout


def _read_flags(table: Table, roles: Roles) -> tuple[Array | None, Array | None]:
    """Read terminals and timeouts from the words of a `done` column, or else from columns of flags."""
    if roles["done"]:
        column = roles["done"][0]
        words = table.frame[column].astype("string").fillna("").map(column_key)
        terminal = words.isin(TERMINAL_WORDS).to_numpy()
        timeout = words.isin(TIMEOUT_WORDS).to_numpy()
        if terminal.any() or timeout.any():
            unknown = ~(terminal | timeout | words.isin(NO_END_WORDS).to_numpy())
            if unknown.any():
                raise UsageError(f"{table.where(unknown.argmax())}: '{column}' must be terminal, timeout or empty.")
            return terminal, timeout

    def flags(role: str) -> Array | None:
        return read_matrix(table, roles[role], optional=np.ones(len(table.frame), bool)) if roles[role] else None

    return end_flags(flags("terminal"), flags("timeout"), flags("done"))


def _read_actions(
    table: Table, names: list[str], final: Array, labels: list[str] | None
) -> tuple[Array, list[str] | None]:
    """Read actions as numbers, with the words that they stand for. Words are numbered as `labels`, or else sorted."""
    cells = table.frame[names[0]]
    acted = ~final
    if len(names) > 1 or np.isfinite(read_numbers(cells)[acted]).sum() * 2 >= acted.sum():
        return read_matrix(table, names, final), None
    words = cells.astype("string").str.strip()
    labels = labels or sorted(words.dropna().unique())
    codes = pd.Index(labels).get_indexer(pd.Index(words))
    unknown = (codes < 0) & acted
    if unknown.any():
        row = int(unknown.argmax())
        raise UsageError(f"{table.where(row)}: the action '{brief(cells.iloc[row], 40)}' is none of {listing(labels)}.")
    return codes[:, None], labels

"""Read a log from a table with one row for each step."""

from dataclasses import replace

import numpy as np
import pandas as pd

from litpolicy.data.readers.cells import is_mostly_numbers
from litpolicy.data.readers.files import column_key
from litpolicy.data.readers.tables import Table
from litpolicy.data.readers.times import read_times
from litpolicy.data.splits import stated_splits
from litpolicy.errors import UsageError, listing, require
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.log import Log, LogMetadata, build_log
from litpolicy.tasks.transitions.raw_columns import RawColumn, as_text, encode_rows
from litpolicy.tasks.transitions.reading.arrays import NAMES, end_flags

from .cells import read_actions, read_candidate, read_matrix, read_propensities
from .features import choose_columns, unknown_cells
from .ids import read_ids
from .roles import Roles, masks_by_part, unused_columns
from .settings import TableSettings
from .unrolling import row_ends

Flags = tuple[Array | None, Array | None]  # terminals and timeouts, where a table has them
# What a `done` column may hold in place of flags.
TERMINAL_WORDS = NAMES["terminal"]
TIMEOUT_WORDS = (*NAMES["timeout"], "time_limit")
NO_END_WORDS = ("", "0", "no", "false", "none")


def log_from_table(table: Table, roles: Roles, settings: TableSettings) -> tuple[Log, list[RawColumn]]:
    """Order a table's rows by episode and step. A last row without an action holds the episode's final state.

    Return the log, and how its raw columns are encoded if it has them.
    """
    split = stated_splits(table, roles["split"][0] if roles["split"] else None)
    final = _final_rows(table, roles["action"], settings)
    order, id_ends = _order(table, roles, split, final, settings.time_format)
    actions = read_actions(table, roles, final, settings)
    candidate = None
    respelt = actions.respelt
    if roles["candidate"]:
        candidate, more = read_candidate(table, roles["candidate"], actions, final, settings)
        respelt = [*respelt, *more]
    if settings.one_step:
        terminal = np.ones(len(order))
        timeout = np.zeros(len(order))
        has_only_done = False
    else:
        stated = _read_flags(table, roles)
        has_only_done = not roles["terminal"] and stated[1] is None
        terminal, timeout = _ordered_flags(table, roles, stated, order, id_ends, final[order])
    reward = read_matrix(table, roles["reward"], final)[order]
    mask_names = masks_by_part(roles, actions.part_labels) if actions.part_labels else roles["mask"]
    mask = read_matrix(table, mask_names, final)[order] if mask_names else None
    propensity = read_propensities(table, roles["propensity"][0], final)[order] if roles["propensity"] else None
    ids = read_ids(table.frame[roles["id"][0]])[order] if roles["id"] else None

    def log_of(observation: Array, next_observation: Array | None, names: list[str]) -> Log:
        log = build_log(
            table.name,
            observation=observation[order],
            action=actions.values[order],
            reward=reward,
            terminal=terminal,
            timeout=np.maximum(timeout, id_ends),
            next_observation=None if next_observation is None else next_observation[order],
            mask=mask,
            where=lambda row: table.where(order[row]),
            metadata=LogMetadata(
                names, roles["action"], mask_names, actions.labels, actions.part_labels, has_only_done=has_only_done
            ),
        )
        account = replace(log.account, partly_used=respelt)
        log = replace(log, split=split[order], propensity=propensity, ids=ids, account=account)
        if candidate is not None:
            following = np.where(log.last[:, None], np.nan, np.roll(candidate[order], -1, 0))
            log = replace(log, candidate=candidate[order], next_candidate=following)
        return log.without_final_rows(final[order])

    columns: list[RawColumn] = []
    if settings.raw:
        without_observations = log_of(np.zeros((len(order), 1)), None, [])
        columns = settings.columns or choose_columns(table, roles, without_observations, order[~final[order]], settings)
        log = log_of(*_raw_observations(table, roles, columns), [name for column in columns for name in column.inputs])
        log.account.partly_used += unknown_cells(table, columns, order)
        roles = {**roles, "observation": [column.name for column in columns]}
    else:
        following = read_matrix(table, roles["next_observation"], final) if roles["next_observation"] else None
        log = log_of(read_matrix(table, roles["observation"]), following, roles["observation"])
    idle = [] if roles["episode"] else roles["step"]  # steps order the rows only within an episode's id
    return log.with_unread([*idle, *roles["outcome"], *unused_columns(table, roles)]), columns


def order_episodes(table: Table, roles: Roles, final: Array, time_format: str | None) -> tuple[Array, Array]:
    """Return the rows in order, and flag those of them that end an episode. The `final` rows have no action."""
    split = stated_splits(table, roles["split"][0] if roles["split"] else None)
    order, id_ends = _order(table, roles, split, final, time_format)
    terminal, timeout = _ordered_flags(table, roles, _read_flags(table, roles), order, id_ends, final[order])
    last = id_ends | (terminal > 0) | (timeout > 0)
    last[-1] = True
    return order, last


def _final_rows(table: Table, names: list[str], settings: TableSettings) -> Array:
    """Flag the rows without an action, which a one-step log cannot have."""
    if not settings.one_step:
        return table.frame[names].isna().all(axis="columns").to_numpy()
    is_empty = (as_text(table.frame[names[0]]) == "").to_numpy()
    if is_empty.any():
        raise UsageError(f"{table.where(is_empty.argmax())}: '{names[0]}' is empty. Give doing nothing a name too.")
    return is_empty


def _raw_observations(table: Table, roles: Roles, columns: list[RawColumn]) -> tuple[Array, Array | None]:
    """Encode the observations, and any next observations, whose columns stand in the same order."""
    observation = encode_rows(table.frame, columns)
    following = roles["next_observation"]
    if not following:
        return observation, None
    names = [column.name for column in columns]
    require(
        len(following) == len(names),
        f"{table.name}: the next observations, {listing(following)}, do not pair up with {listing(names)}.",
    )
    return observation, encode_rows(table.frame[following].set_axis(names, axis="columns"), columns)


def _order(table: Table, roles: Roles, split: Array, final: Array, time_format: str | None) -> tuple[Array, Array]:
    """Return the rows in order, and flag those of them that end an episode without any end flag."""
    count = len(table.frame)
    if not roles["episode"]:
        return np.arange(count), row_ends(table)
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
    repeated = (np.diff(step[order]) == 0) & ~changes & ~final[order[1:]]
    if repeated.any():
        at = repeated.argmax()
        raise UsageError(
            f"{table.where(order[at + 1])} repeats a step of its episode, that of {table.where(order[at])}."
        )
    return order, np.append(changes, True)


def _ordered_flags(
    table: Table, roles: Roles, stated: Flags, order: Array, id_ends: Array, final: Array
) -> tuple[Array, Array]:
    """Read terminals and timeouts in order, each on its episode's last row. `id_ends` and `final` are in order too."""
    count = len(order)
    before_final = np.roll(final, -1) & ~id_ends

    def on_last_row(flags: Array | None) -> Array:
        """Move a flag that stands beside the last action to the final state after it."""
        flags = np.zeros(count) if flags is None else flags.ravel()[order]
        return np.where(before_final, 0, np.maximum(flags, np.roll(flags * before_final, 1)))

    stated_terminal, stated_timeout = stated
    terminal = on_last_row(stated_terminal)
    timeout = on_last_row(stated_timeout)
    last = id_ends
    if not roles["episode"]:
        last = id_ends | (terminal > 0) | (timeout > 0) | (np.arange(count) == count - 1)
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


def _read_flags(table: Table, roles: Roles) -> Flags:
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

"""Read the rows that `predict` chooses actions for. They need no rewards."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from litpolicy.data.decisions import Spaces
from litpolicy.data.readers.files import FileOptions
from litpolicy.data.readers.tables import Table, read_table
from litpolicy.errors import listing, require
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.log import Log, LogMetadata, Where, build_log
from litpolicy.tasks.transitions.raw_columns import encode_rows

from .actions import encode_actions
from .arrays import NamedArrays, end_flags, opened_arrays, optional_array, required_array
from .minari import minari_folder, read_minari
from .sources import array_files, observed_columns, read_array_files
from .tables.cells import read_actions, read_matrix
from .tables.features import unknown_cells
from .tables.lists import spread_lists
from .tables.roles import END_FLAGS, GivenRoles, find_order_roles, in_order_of_parts
from .tables.settings import TableSettings
from .tables.steps import order_episodes
from .tables.unrolling import UnrolledTable, unroll_observations

NEEDS_EPISODES = "does not say where its episodes end, which a policy with data.history_length needs."


class RowEpisodes(NamedTuple):
    """The episodes that some rows make up.

    Attributes:
        order: The rows, by episode and step. The other arrays are in that order.
        first: Whether a row begins an episode.
        action: What was done, encoded, if the rows say. That of an episode's last row has no meaning.
    """

    order: Array
    first: Array
    action: Array | None


class UndecidedRows(NamedTuple):
    """Observations and their masks, in the order of their file. Only a policy with history gets their episodes."""

    observation: Array
    mask: Array | None
    episodes: RowEpisodes | None = None


def read_undecided(
    path: str, options: FileOptions, given: GivenRoles, settings: TableSettings, mask_columns: list[str]
) -> UndecidedRows:
    """Read rows for the trained policy of `settings`. A table or a single array file needs only what that observes."""
    spaces = settings.trained
    assert spaces is not None
    folder = minari_folder(path)
    files = {} if folder else array_files(path)
    if not folder and not files:
        table = read_table(path, replace(options, keeps_lists=not settings.one_step))
        return _table_rows(table, given, settings, spaces, mask_columns)
    require(not settings.columns, f"{path} is no table, and the policy was trained on a table's raw columns.")
    if len(files) == 1:
        with opened_arrays(next(iter(files))) as arrays:
            if "version" not in arrays:  # d3rlpy's files are read as whole logs
                return _array_rows(arrays, path, spaces)
    return _rows_of_log(read_minari(folder, path) if folder else read_array_files(files), spaces)


def _rows_of_log(log: Log, spaces: Spaces, *, has_actions: bool = True) -> UndecidedRows:
    if spaces.history_length == 1:
        return UndecidedRows(log.observation, log.mask)
    action = _earlier_actions(log.action, log.last, log.metadata, spaces, log.where) if has_actions else None
    return UndecidedRows(log.observation, log.mask, RowEpisodes(np.arange(len(log.last)), log.first, action))


def _array_rows(arrays: NamedArrays, name: str, spaces: Spaces) -> UndecidedRows:
    observation = required_array(arrays, "observation", name)
    mask = optional_array(arrays, "mask", name)
    count = len(observation)
    if spaces.history_length == 1:
        return UndecidedRows(observation.reshape(count, -1), None if mask is None else mask.reshape(len(mask), -1))
    terminal, timeout = end_flags(*(optional_array(arrays, role, name) for role in END_FLAGS))
    require(terminal is not None or timeout is not None, f"{name} {NEEDS_EPISODES} Add terminals or timeouts.")
    timeout = np.zeros(count) if timeout is None else timeout.copy()
    timeout.flat[-1:] = True  # the only episode may still be running
    action = optional_array(arrays, "action", name)
    zeros = np.zeros(count)
    log = build_log(name, observation, zeros if action is None else action, zeros, terminal, timeout, mask=mask)
    return _rows_of_log(log, spaces, has_actions=action is not None)


def _table_rows(
    table: Table, given: GivenRoles, settings: TableSettings, spaces: Spaces, mask_columns: list[str]
) -> UndecidedRows:
    columns = settings.columns
    names = observed_columns(spaces, columns)
    has_history = spaces.history_length > 1
    given = {**(given if has_history else {}), "observation": names, "mask": mask_columns}
    table = spread_lists(unroll_observations(table, given), given, settings)
    missing = [name for name in (*names, *mask_columns) if name not in table.frame]
    require(not missing, f"{table.name} lacks {listing(missing)}, which the policy was trained with.")
    after_blanks = np.flatnonzero(np.diff(table.places) > 1) + 1
    if columns and len(after_blanks):
        settings.warnings.add(
            f"Rows in which every cell is empty get no action and no number, as before {table.where(after_blanks[0])}. "
            "To keep them, add a column such as an id."
        )
    for entry in unknown_cells(table, columns, np.arange(len(table.frame))):
        settings.warnings.add(f"{entry}.")
    return UndecidedRows(
        encode_rows(table.frame, columns) if columns else read_matrix(table, names),
        read_matrix(table, mask_columns) if mask_columns else None,
        _table_episodes(table, given, settings, spaces) if has_history else None,
    )


def _table_episodes(table: Table, given: GivenRoles, settings: TableSettings, spaces: Spaces) -> RowEpisodes:
    roles = in_order_of_parts(find_order_roles(table, given), spaces)
    require(
        isinstance(table, UnrolledTable) or any(roles[role] for role in ("episode", *END_FLAGS)),
        f"{table.name} {NEEDS_EPISODES} Add a column named episode, or name one with data.columns.episode.",
    )
    is_blank = table.frame[roles["action"]].isna().all(axis="columns").to_numpy()
    has_actions = not is_blank.all()
    order, last = order_episodes(table, roles, is_blank & has_actions, settings.time_format)
    first = np.roll(last, 1)
    if not has_actions:
        return RowEpisodes(order, first, None)
    is_unused = last[order.argsort()]
    actions = read_actions(table, roles, is_unused, settings)
    metadata = LogMetadata(labels=actions.labels, part_labels=actions.part_labels)
    action = _earlier_actions(actions.values[order], last, metadata, spaces, lambda row: table.where(order[row]))
    return RowEpisodes(order, first, action)


def _earlier_actions(values: Array, last: Array, metadata: LogMetadata, spaces: Spaces, where: Where) -> Array:
    """Encode the actions that a later row of their episode looks back on. The others become zeros."""
    rows = np.flatnonzero(~last)
    encoded = encode_actions(values[rows], metadata, spaces, lambda row: where(int(rows[row])))
    action = np.zeros((len(last), *encoded.shape[1:]), encoded.dtype)
    action[rows] = encoded
    return action

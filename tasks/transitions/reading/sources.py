"""Read the log at `data.path`, in whichever format it is, or record one of random play."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from litpolicy.data.account import Entry
from litpolicy.data.decisions import Spaces
from litpolicy.data.readers.files import TABLE_FILES, FileOptions
from litpolicy.data.readers.sources import ending, find_files
from litpolicy.data.readers.tables import TOTALS_REASON, Table, read_table, total_rows
from litpolicy.data.splits import SPLITS
from litpolicy.errors import listing, require
from litpolicy.runtime.messages import progress
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.environment import GymEnvironment
from litpolicy.tasks.transitions.log import Log, LogMetadata, build_log, join_logs
from litpolicy.tasks.transitions.raw_columns import RawColumn, as_text, encode_rows

from .arrays import ARRAY_FILES, log_from_arrays, opened_arrays, optional_array, required_array
from .minari import minari_folder, read_minari
from .tables.cells import read_matrix
from .tables.features import unknown_cells
from .tables.lists import spread_lists
from .tables.roles import GivenRoles, Roles, find_raw_roles, find_roles, require_end_flags, require_roles
from .tables.settings import TableSettings
from .tables.steps import log_from_table
from .tables.unrolling import unroll_log, unroll_observations


class SourceLog(NamedTuple):
    """A log as it was read. Only a table has roles, and only one with raw columns has their encoding."""

    log: Log
    roles: Roles
    columns: list[RawColumn]


def read_log(
    path: str, options: FileOptions, given: GivenRoles, settings: TableSettings, trained: Spaces | None
) -> SourceLog:
    """Read a log. A table's observations and actions are read as a `trained` policy knows them, if there is one."""
    folder = minari_folder(path)
    files = {} if folder else _array_files(path)
    if folder or files:
        require(not settings.raw, f"{path} is no table, which data.one_step and data.raw_columns are for.")
        is_mapped = trained is None and any(given.values())
        require(not is_mapped, f"{path} is no table, which data.columns is for. Unset it, and rename the arrays.")
        return SourceLog(read_minari(folder, path) if folder else _read_array_files(files), {}, [])
    if trained is not None:
        given = {**given, "observation": _observed(trained, settings.columns)}
        if trained.discrete and (settings.one_step or not trained.numbered):
            settings = replace(settings, labels=trained.actions, action_type="discrete")
        elif not trained.discrete:
            settings = replace(settings, action_type="continuous")
    if settings.one_step:
        table = spread_lists(read_table(path, replace(options, keeps_words=True)), given)
    else:
        table = spread_lists(unroll_log(read_table(path, options), given), given)
    roles = _roles(table, given, settings)
    totals = _totals(table, roles, settings)
    log, columns = log_from_table(table.without(totals), roles, settings)
    if totals.any():
        log.account.read += int(totals.sum())
        log.account.dropped.append(Entry(int(totals.sum()), TOTALS_REASON, table.where(totals.argmax())))
    return SourceLog(log, roles, columns)


def _totals(table: Table, roles: Roles, settings: TableSettings) -> Array:
    """Flag the rows of a one-step log that sum up others, and have none of the log's or a trained policy's actions."""
    if not settings.one_step:
        return np.zeros(len(table.frame), bool)
    flags = total_rows(table)
    actions = as_text(table.frame[roles["action"][0]])
    totals: Array = flags & ~actions.isin([*actions[~flags].unique(), *(settings.labels or ())]).to_numpy()
    return totals


def _roles(table: Table, given: GivenRoles, settings: TableSettings) -> Roles:
    roles = find_raw_roles(table, given, one_step=settings.one_step) if settings.raw else find_roles(table, given)
    require_roles(table, roles, ("action", "reward"))
    if not settings.one_step:
        require_end_flags(table, roles)
    return roles


def _observed(trained: Spaces, columns: list[RawColumn]) -> list[str]:
    """List the columns of a table that a trained policy reads."""
    return [column.name for column in columns] or trained.observations


def read_observations(
    path: str, options: FileOptions, trained: Spaces, mask_columns: list[str], columns: list[RawColumn]
) -> tuple[Array, Array | None]:
    """Read observations to act on, with their masks. A table or a single array file needs nothing else."""
    folder = minari_folder(path)
    files = {} if folder else _array_files(path)
    if not folder and not files:
        return _table_observations(path, options, _observed(trained, columns), mask_columns, columns)
    require(not columns, f"{path} is no table, and the policy was trained on a table's raw columns.")
    if folder:
        log = read_minari(folder, path)
        return log.observation, log.mask
    if len(files) == 1:
        with opened_arrays(next(iter(files))) as arrays:
            if "version" not in arrays:  # d3rlpy's files are read as whole logs
                observation = required_array(arrays, "observation", path)
                return observation.reshape(len(observation), -1), optional_array(arrays, "mask", path)
    log = _read_array_files(files)
    return log.observation, log.mask


def _table_observations(
    path: str, options: FileOptions, names: list[str], mask_columns: list[str], columns: list[RawColumn]
) -> tuple[Array, Array | None]:
    given = {"observation": names, "mask": mask_columns}
    table = spread_lists(unroll_observations(read_table(path, options), given), given)
    missing = [name for name in (*names, *mask_columns) if name not in table.frame]
    require(not missing, f"{path} lacks {listing(missing)}, which the policy was trained with.")
    after_blanks = np.flatnonzero(np.diff(table.places) > 1) + 1
    if columns and len(after_blanks):
        options.warnings.add(
            f"Rows in which every cell is empty get no action and no number, as before {table.where(after_blanks[0])}. "
            "To keep them, add a column such as an id."
        )
    for entry in unknown_cells(table, columns, np.arange(len(table.frame))):
        options.warnings.add(f"{entry}.")
    observation = encode_rows(table.frame, columns) if columns else read_matrix(table, names)
    return observation, read_matrix(table, mask_columns) if mask_columns else None


def record_random_play(environment: GymEnvironment, count: int, seed: int) -> Log:
    """Record the built-in log."""
    play = environment.random_play(seed)
    steps = [next(play) for _ in progress(range(count), "Recording", "step")]
    timeout = np.array([step.timeout for step in steps])
    timeout[-1] = True
    has_masks = steps[0].before.mask is not None
    return build_log(
        "The random play",
        observation=np.array([step.before.observation for step in steps]),
        action=np.array([step.action for step in steps]),
        reward=np.array([step.reward for step in steps]),
        terminal=np.array([step.terminal for step in steps]),
        timeout=timeout,
        next_observation=np.array([step.after.observation for step in steps]),
        mask=np.array([step.before.mask for step in steps]) if has_masks else None,
        metadata=LogMetadata(environment=environment),
    )


def _array_files(path: str) -> dict[Path, str | None]:
    """Find a path's HDF5 and NPZ files. Where a folder has tables as well, those are taken to be notes."""
    require(
        Path(path).suffix.lower() not in (".pkl", ".pickle", ".pt", ".npy"),
        f"{path} is not read: loading pickles can run code. Save its arrays with numpy.savez.",
    )
    files = find_files(path, (*ARRAY_FILES, *TABLE_FILES))
    return {file: split for file, split in files.items() if ending(file) in ARRAY_FILES}


def _read_array_files(files: dict[Path, str | None]) -> Log:
    parts = []
    for file, split in files.items():
        with opened_arrays(file) as arrays:
            log = log_from_arrays(arrays, str(file))
        if split is not None:
            log.split[:] = SPLITS.index(split)
        parts.append(log)
    return join_logs(parts)

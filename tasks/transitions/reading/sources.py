"""Read the log at `data.path`, in whichever format it is, or record one of random play."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from litpolicy.data.account import Entry
from litpolicy.data.decisions import Spaces
from litpolicy.data.readers.archives import PartPath
from litpolicy.data.readers.files import TABLE_FILES, FileOptions
from litpolicy.data.readers.sources import ending, find_files
from litpolicy.data.readers.tables import TOTALS_REASON, Table, read_table, total_rows
from litpolicy.data.splits import SPLITS
from litpolicy.errors import require
from litpolicy.runtime.messages import progress
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.environment import GymEnvironment
from litpolicy.tasks.transitions.history import StepHistory
from litpolicy.tasks.transitions.log import Log, LogMetadata, build_log, join_logs
from litpolicy.tasks.transitions.raw_columns import RawColumn, as_text

from .arrays import ARRAY_FILES, log_from_arrays, opened_arrays
from .minari import minari_folder, read_minari
from .tables.lists import spread_lists
from .tables.roles import (
    GivenRoles,
    Roles,
    find_raw_roles,
    find_roles,
    in_order_of_parts,
    require_end_flags,
    require_own_candidate,
    require_roles,
)
from .tables.settings import TableSettings
from .tables.steps import log_from_table
from .tables.unrolling import unroll_log


class SourceLog(NamedTuple):
    """A log as it was read. Only a table has roles, and only one with raw columns has their encoding."""

    log: Log
    roles: Roles
    columns: list[RawColumn]


def read_log(path: str, options: FileOptions, given: GivenRoles, settings: TableSettings) -> SourceLog:
    """Read a log. A table's observations and actions are read as any trained policy of `settings` knows them."""
    trained = settings.trained
    folder = minari_folder(path)
    files = {} if folder else array_files(path)
    if folder or files:
        require(not settings.raw, f"{path} is no table, which data.one_step and data.raw_columns are for.")
        require(not given.get("candidate"), f"{path} is no table, which data.columns.candidate is for.")
        is_mapped = trained is None and any(given.values())
        require(not is_mapped, f"{path} is no table, which data.columns is for. Unset it, and rename the arrays.")
        return SourceLog(read_minari(folder, path) if folder else read_array_files(files), {}, [])
    if trained is not None:
        given = {**given, "observation": observed_columns(trained, settings.columns)}
    if settings.one_step:
        table = spread_lists(read_table(path, replace(options, keeps_words=True)), given, settings)
    else:
        table = spread_lists(unroll_log(read_table(path, replace(options, keeps_lists=True)), given), given, settings)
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
    totals: Array = flags & ~actions.isin([*actions[~flags].unique(), *(settings.labels(0) or ())]).to_numpy()
    return totals


def _roles(table: Table, given: GivenRoles, settings: TableSettings) -> Roles:
    roles = find_raw_roles(table, given, one_step=settings.one_step) if settings.raw else find_roles(table, given)
    require_roles(table, roles, ("action", "reward"))
    if not settings.one_step:
        require_end_flags(table, roles)
    require_own_candidate(roles)
    return in_order_of_parts(roles, settings.trained)


def observed_columns(trained: Spaces, columns: list[RawColumn]) -> list[str]:
    """List the columns of a table that a trained policy reads."""
    return [column.name for column in columns] or StepHistory(trained).observation_names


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


def array_files(path: str) -> dict[Path, str | None]:
    """Find a path's HDF5 and NPZ files. Where a folder has tables as well, those are taken to be notes."""
    require(
        Path(path).suffix.lower() not in (".pkl", ".pickle", ".pt", ".npy"),
        f"{path} is not read: loading pickles can run code. Save its arrays with numpy.savez.",
    )
    files = find_files(path, (*ARRAY_FILES, *TABLE_FILES))
    arrays = {file: split for file, split in files.items() if ending(file) in ARRAY_FILES}
    require(not any(isinstance(file, PartPath) for file in arrays), f"{path} holds packed arrays. Unpack it first.")
    return arrays


def read_array_files(files: dict[Path, str | None]) -> Log:
    """Join the logs of some files, each of which may be named after a split."""
    parts = []
    for file, split in files.items():
        with opened_arrays(file) as arrays:
            log = log_from_arrays(arrays, str(file))
        if split is not None:
            log.split[:] = SPLITS.index(split)
        parts.append(log)
    return join_logs(parts)

"""Read the log at `data.path`, in whichever format it is, or record one of random play."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from litpolicy.datamodules.offline import Spaces
from litpolicy.datamodules.readers.files import TABLE_FILES, FileOptions
from litpolicy.datamodules.readers.sources import ending, find_files
from litpolicy.datamodules.readers.splits import SPLITS
from litpolicy.datamodules.readers.tables import read_table
from litpolicy.errors import listing, require
from litpolicy.runtime.messages import progress
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.environment import Environment

from .arrays import ARRAY_FILES, log_from_arrays, opened_arrays, optional_array, required_array
from .episodes import unroll_log, unroll_observations
from .lists import spread_lists
from .log import Log, Metadata, build_log, join_logs
from .minari import minari_folder, read_minari
from .roles import GivenRoles, Roles, find_roles
from .table import TableSettings, log_from_table, read_matrix


def read_log(
    path: str, options: FileOptions, columns: GivenRoles, settings: TableSettings, trained: Spaces | None
) -> tuple[Log, Roles]:
    """Read a log, and for a table also return the columns that were used.

    With the spaces of a `trained` policy, a table's observations and action words are read as it knows them.
    """
    folder = minari_folder(path)
    if folder:
        return read_minari(folder, path), {}
    files = _array_files(path)
    if files:
        return _read_array_files(files), {}
    if trained is not None:
        columns = {**columns, "observation": trained.observations}
        if trained.discrete and not trained.numbered:
            settings = replace(settings, labels=trained.actions)
    table = spread_lists(unroll_log(read_table(path, options), columns), columns)
    roles = find_roles(table, columns)
    return log_from_table(table, roles, settings), roles


def read_observations(
    path: str, options: FileOptions, trained: Spaces, mask_columns: list[str]
) -> tuple[Array, Array | None]:
    """Read observations to act on, with their masks. A table or a single array file needs nothing else."""
    folder = minari_folder(path)
    if folder:
        log = read_minari(folder, path)
        return log.observation, log.mask
    files = _array_files(path)
    if not files:
        columns = {"observation": trained.observations, "mask": mask_columns}
        table = spread_lists(unroll_observations(read_table(path, options), columns), columns)
        missing = [name for name in (*trained.observations, *mask_columns) if name not in table.frame]
        require(not missing, f"{path} lacks {listing(missing)}, which the policy was trained with.")
        observation = read_matrix(table, trained.observations)
        return observation, read_matrix(table, mask_columns) if mask_columns else None
    if len(files) == 1:
        with opened_arrays(next(iter(files))) as arrays:
            if "version" not in arrays:  # d3rlpy's files are read as whole logs
                observation = required_array(arrays, "observation", path)
                return observation.reshape(len(observation), -1), optional_array(arrays, "mask", path)
    log = _read_array_files(files)
    return log.observation, log.mask


def record_random_play(environment: Environment, count: int, seed: int) -> Log:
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
        metadata=Metadata(environment=environment),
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

"""From `data.path` to a log, in whichever format it is, or to a recording of random play."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from litpolicy.datamodules.base import SPLITS
from litpolicy.datamodules.offline import Spaces
from litpolicy.datamodules.readers.files import DATA_FILES
from litpolicy.datamodules.readers.sources import ending, find_files
from litpolicy.datamodules.readers.tables import read_table
from litpolicy.errors import listing, require
from litpolicy.lm.packing import Array
from litpolicy.runtime.messages import Warnings, progress
from litpolicy.tasks.transitions.environment import Environment

from .arrays import ARRAY_FILES, find, opened_arrays, read_arrays
from .log import Facts, Steps, checked_steps, joined
from .minari import minari_folder, read_minari
from .table import Roles, find_roles, matrix, spread_lists, table_steps


def read_steps(keys: Any, trained: Spaces | None, warnings: Warnings) -> tuple[Steps, Roles]:
    """The log, and for a table the columns that were used."""
    path = keys["path"]
    if folder := minari_folder(path):
        return read_minari(folder, path), {}
    if files := _array_files(path):
        parts = []
        for file, split in files.items():
            with opened_arrays(file) as arrays:
                parts.append(read_arrays(arrays, str(file)))
            if split is not None:
                parts[-1].split[:] = SPLITS.index(split)
        return joined(parts), {}
    table = spread_lists(read_table(path))
    given = keys["columns"] or {}
    roles = find_roles(table, {**given, "observation": trained.observations} if trained else given, warnings)
    labels = trained.actions if trained and trained.discrete and not trained.numbered else None
    return table_steps(table, roles, keys["time_format"], labels), roles


def read_observations(path: str, trained: Spaces, mask_columns: list[str]) -> tuple[Array, Array | None]:
    """Observations to act on, with their masks. A table or an NPZ file needs nothing else."""
    files = None if minari_folder(path) else _array_files(path)
    if files == {}:
        table = spread_lists(read_table(path))
        missing = [name for name in (*trained.observations, *mask_columns) if name not in table.frame]
        require(not missing, f"{path} lacks {listing(missing)}, which the policy was trained with.")
        return matrix(table, trained.observations), matrix(table, mask_columns) if mask_columns else None
    if files and len(files) == 1:
        with opened_arrays(next(iter(files))) as arrays:
            if "version" not in arrays:
                found = find(arrays, "observation", path, needed=True)
                return found.reshape(len(found), -1), find(arrays, "mask", path)
    steps = read_steps({"path": path}, trained, Warnings())[0]
    return steps.observation, steps.mask


def record_random_play(environment: Environment, count: int, seed: int) -> Steps:
    """The built-in log."""
    rows = [
        step
        for _, step in zip(progress(range(count), "Recording", "step"), environment.random_play(seed), strict=False)
    ]
    arrays: dict[str, Any] = {key: np.array([row[key] for row in rows]) for key in rows[0] if rows[0][key] is not None}
    arrays["timeout"][-1] = True
    return replace(checked_steps("The random play", **arrays), facts=Facts(environment=environment))


def _array_files(path: str) -> dict[Path, str | None]:
    """Where a folder has tables as well, those are taken to be notes."""
    require(
        Path(path).suffix.lower() not in (".pkl", ".pickle", ".pt", ".npy"),
        f"{path} is not read: loading pickles can run code. Save its arrays with numpy.savez.",
    )
    files = find_files(path, (*ARRAY_FILES, *DATA_FILES))
    return {file: split for file, split in files.items() if ending(file) in ARRAY_FILES}

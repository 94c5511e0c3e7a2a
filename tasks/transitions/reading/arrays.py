"""Read logs that are stored as named arrays: D4RL-style HDF5 and NPZ, and d3rlpy's files of every version."""

import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.machine.memory import available_bytes
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.log import Log, LogMetadata, build_log, join_logs
from litpolicy.tasks.transitions.observations import refuse_images

Node = Any  # an array or a group of arrays, as h5py, NumPy's NPZ reader or a dict holds it
NamedArrays = Mapping[str, Node]
ARRAY_FILES = (".h5", ".hdf5", ".npz")
NAMES = {
    "observation": ("observations", "observation", "obs", "states", "state"),
    "next_observation": ("next_observations", "next_observation", "next_obs", "next_states", "next_state", "new_obs"),
    "action": ("actions", "action", "act"),
    "reward": ("rewards", "reward", "rew"),
    "terminal": ("terminals", "terminal", "terminations", "termination", "terminated", "terminateds", "is_terminal"),
    "timeout": ("timeouts", "timeout", "truncations", "truncation", "truncated", "truncateds"),
    "done": ("dones", "done", "end", "is_last"),  # by either cause
    "mask": ("action_masks", "action_mask"),  # a bare `masks` often means "not terminal"
}
_READ_ERRORS = (OSError, ValueError, KeyError, IndexError, RuntimeError, MemoryError, zipfile.BadZipFile, zlib.error)


@contextmanager
def opened_arrays(file: Path) -> Iterator[Node]:
    """Open an HDF5 or NPZ file as a mapping. Nothing in it is unpickled."""
    import h5py

    try:
        if file.suffix.lower() == ".npz":
            require(zipfile.is_zipfile(file), f"{file} is cut off, or is no NPZ file.")
            archive = np.load(file, allow_pickle=False)
        else:
            archive = h5py.File(file)
        with archive:
            yield archive
    except UsageError:
        raise
    except _READ_ERRORS as error:
        pickled = "allow_pickle" in str(error)
        require(not pickled, f"{file} holds pickled objects, which are never loaded. Save numbers.")
        raise UsageError(f"{file} is cut off, damaged or incomplete: {brief(error)}") from error


def load_array(node: Node, name: str) -> Array:
    """Load an array that fits in memory. A group of arrays is joined side by side, in the order of their names."""
    if isinstance(node, Mapping):
        return _side_by_side([load_array(node[key], name) for key in sorted(node)], name)
    elsewhere = getattr(node, "external", None) or getattr(node, "is_virtual", False)
    require(not elsewhere, f"{name} keeps an array in another file, which is not followed.")
    require(node.nbytes < available_bytes(torch.device("cpu")) / 4, f"{name} has an array too large for the memory.")
    return np.asarray(node[()])


def optional_array(arrays: NamedArrays, role: str, name: str) -> Array | None:
    """Load the array for a role, under any of its usual names."""
    key = _key(arrays, role)
    if key is None:
        return None
    node = arrays[key]
    if role.endswith("observation") and not isinstance(arrays, np.lib.npyio.NpzFile):
        # HDF5 states a shape without reading the array, so pictures are refused before they fill the memory.
        refuse_images(getattr(node, "shape", ())[1:], getattr(node, "dtype", None), name)
    return load_array(node, name)


def required_array(arrays: NamedArrays, role: str, name: str) -> Array:
    """Load the array for a role, and refuse a file that has none."""
    array = optional_array(arrays, role, name)
    if array is None:
        raise UsageError(f"{name} has no array called {NAMES[role][0]}. It has: {listing(arrays)}.")
    return array


def end_flags(terminal: Array | None, timeout: Array | None, done: Array | None) -> tuple[Array | None, Array | None]:
    """Return terminals and timeouts. `done` stands for whichever of the two the other does not account for."""
    if done is None or (terminal is not None and timeout is not None):
        return terminal, timeout
    if terminal is not None:
        return terminal, done
    if timeout is None or timeout.size != done.size:
        return done, timeout
    return np.where(timeout.ravel() > 0, 0, done.ravel()), timeout


def log_from_arrays(arrays: NamedArrays, name: str) -> Log:
    """Read a log in whichever layout its keys show."""
    if "columns" in arrays and "version" in arrays:
        return _d3rlpy_2(arrays, name)
    observation = required_array(arrays, "observation", name)
    action = required_array(arrays, "action", name)
    reward = required_array(arrays, "reward", name)
    if "discrete_action" in arrays:
        read = {"discrete_action", "episode_terminals", "version"}
        read |= _keys(arrays, ("observation", "action", "reward", "terminal"))
        log = _d3rlpy_1(arrays, name, observation, action, reward)
        return log.with_unread(key for key in arrays if key not in read)
    terminal, timeout = end_flags(
        optional_array(arrays, "terminal", name),
        optional_array(arrays, "timeout", name),
        optional_array(arrays, "done", name),
    )
    next_observation = optional_array(arrays, "next_observation", name)
    mask = optional_array(arrays, "mask", name)
    log = build_log(name, observation, action, reward, terminal, timeout, next_observation=next_observation, mask=mask)
    log = replace(log, metadata=LogMetadata(has_only_done=not _keys(arrays, ("terminal", "timeout"))))
    read = _keys(arrays, NAMES)
    return log.with_unread(key for key in arrays if key not in read)


def _key(arrays: NamedArrays, role: str) -> str | None:
    return next((key for key in NAMES[role] if key in arrays), None)


def _keys(arrays: NamedArrays, roles: Iterable[str]) -> set[str]:
    return {key for key in (_key(arrays, role) for role in roles) if key is not None}


def _side_by_side(parts: list[Array], name: str) -> Array:
    """Join the parts of a composite observation as (rows, size)."""
    for part in parts:
        refuse_images(part.shape[1:], part.dtype, name)
    require(len({len(part) for part in parts}) == 1, f"{name} has arrays of unequal length within an observation.")
    return np.concatenate([part.reshape(len(part), -1) for part in parts], 1)


def _d3rlpy_1(arrays: NamedArrays, name: str, observation: Array, action: Array, reward: Array) -> Log:
    """Read a file of d3rlpy before version 2.

    Episodes end at `episode_terminals`. `terminals` counts only there, because some files also set it a row early.
    """
    terminal = required_array(arrays, "terminal", name)
    end = load_array(arrays["episode_terminals"], name) if "episode_terminals" in arrays else terminal
    metadata = LogMetadata(discrete=bool(load_array(arrays["discrete_action"], name)))
    if terminal.size == end.size:
        terminal = terminal.ravel() * end.ravel()
    log = build_log(name, observation, action, reward, terminal, end, metadata=metadata)
    if "version" in arrays:
        return log
    # Before release 1.1, a reward stood beside the state that it led to, and the last state had a row to itself.
    return replace(log, reward=np.roll(log.reward, -1)).without_final_rows(log.last)


def _d3rlpy_2(arrays: NamedArrays, name: str) -> Log:
    """Read a file of d3rlpy 2. Version 2.0 stacks episodes of one length, and 2.1 has arrays for each episode."""
    stacked = "total_size" in arrays

    def read(key: str, episode: int) -> Array:
        keys = _part_keys(arrays, key if stacked else f"{key}_{episode}", name)
        parts = [load_array(arrays[part][episode] if stacked else arrays[part], name) for part in keys]
        return parts[0] if len(parts) == 1 else _side_by_side(parts, name)

    episodes = []
    count = int(load_array(arrays["total_size" if stacked else "num_episodes"], name))
    for episode in range(count):
        observation = read("observations", episode)
        action = read("actions", episode)
        reward = read("rewards", episode)
        last = np.arange(len(reward)) == len(reward) - 1
        terminal = last & bool(read("terminated", episode))
        episodes.append(build_log(f"{name}, episode {episode}", observation, action, reward, terminal, last))
    require(episodes, f"{name} has no episodes.")
    return join_logs(episodes)


def _part_keys(arrays: NamedArrays, key: str, name: str) -> list[str]:
    """List the keys that hold a value: its own, or `key_0`, `key_1` and so on for the parts of a tuple."""
    if key in arrays:
        return [key]
    keys: list[str] = []
    while f"{key}_{len(keys)}" in arrays:
        keys.append(f"{key}_{len(keys)}")
    require(keys, f"{name} is incomplete: it lacks {key}.")
    return keys

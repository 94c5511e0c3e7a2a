"""Logs stored as named arrays: D4RL-style HDF5 and NPZ, and d3rlpy's files of every version."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.lm.packing import Array
from litpolicy.runtime.memory import available_bytes
from litpolicy.tasks.transitions.environment import refuse_images

from .log import Facts, Steps, checked_steps, joined

ARRAY_FILES = (".h5", ".hdf5", ".npz")
NAMES = {
    "observation": ("observations", "observation", "obs", "states", "state"),
    "next_observation": ("next_observations", "next_observation", "next_obs", "next_states", "next_state"),
    "action": ("actions", "action", "act"),
    "reward": ("rewards", "reward", "rew"),
    "terminal": ("terminals", "terminal", "terminations", "termination", "terminated", "is_terminal"),
    "timeout": ("timeouts", "timeout", "truncations", "truncation", "truncated"),
    "done": ("dones", "done", "end", "is_last"),  # by either cause
    "mask": ("action_masks", "action_mask"),  # a bare `masks` often means "not terminal"
}


@contextmanager
def opened_arrays(file: Path) -> Iterator[Any]:
    """An HDF5 or NPZ file as a mapping. Nothing in it is unpickled."""
    import h5py

    try:
        require(file.suffix.lower() != ".npz" or zipfile.is_zipfile(file), f"{file} is cut off, or is no NPZ file.")
        with np.load(file, allow_pickle=False) if file.suffix.lower() == ".npz" else h5py.File(file) as arrays:
            yield arrays
    except UsageError:
        raise
    except (
        OSError,
        ValueError,
        KeyError,
        IndexError,
        RuntimeError,
        MemoryError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        require(
            "allow_pickle" not in str(error), f"{file} holds pickled objects, which are never loaded. Save numbers."
        )
        raise UsageError(f"{file} is cut off, damaged or incomplete: {brief(error)}") from error


def array(node: Any, what: str) -> Array:
    """Read an array that fits in memory. A group of arrays is joined side by side, in the order of their names."""
    if isinstance(node, Mapping):
        return side_by_side([array(node[key], what) for key in sorted(node)], what)
    elsewhere = getattr(node, "external", None) or getattr(node, "is_virtual", False)
    require(not elsewhere, f"{what} keeps an array in another file, which is not followed.")
    require(node.nbytes < available_bytes(torch.device("cpu")) / 4, f"{what} has an array too large for the memory.")
    return np.asarray(node[()])


def side_by_side(parts: list[Array], what: str) -> Array:
    """The parts of a composite observation as (rows, size)."""
    for part in parts:
        refuse_images(part.shape[1:], part.dtype, what)
    require(len({len(part) for part in parts}) == 1, f"{what} has arrays of unequal length within an observation.")
    return np.concatenate([part.reshape(len(part), -1) for part in parts], 1)


def find(arrays: Any, role: str, name: str, *, needed: bool = False) -> Any:
    """The array for a role, under any of its usual names."""
    key = next((key for key in NAMES[role] if key in arrays), None)
    require(key or not needed, f"{name} has no array called {NAMES[role][0]}. It has: {listing(arrays)}.")
    if key and role.endswith("observation") and not isinstance(arrays, np.lib.npyio.NpzFile):
        refuse_images(getattr(arrays[key], "shape", ())[1:], getattr(arrays[key], "dtype", None), name)  # unread
    return None if key is None else array(arrays[key], name)


def end_flags(terminal: Array | None, timeout: Array | None, done: Array | None) -> tuple[Array | None, Array | None]:
    """Terminals and timeouts. `done` is whichever of the two the other does not account for."""
    if done is None or (terminal is not None and timeout is not None):
        return terminal, timeout
    if terminal is not None:
        return terminal, done
    if timeout is None or timeout.size != done.size:
        return done, timeout
    return np.where(timeout.ravel() > 0, 0, done.ravel()), timeout


def read_arrays(arrays: Any, name: str) -> Steps:
    """Tell the layouts apart by their keys."""
    if "columns" in arrays and "version" in arrays:
        return _d3rlpy_2(arrays, name)
    steps = [find(arrays, role, name, needed=True) for role in ("observation", "action", "reward")]
    if "discrete_action" in arrays:
        return _d3rlpy_1(arrays, name, *steps)
    flags = end_flags(*(find(arrays, role, name) for role in ("terminal", "timeout", "done")))
    others = {role: find(arrays, role, name) for role in ("next_observation", "mask")}
    return checked_steps(name, steps[0], steps[1], steps[2], *flags, **others)


def _d3rlpy_1(arrays: Any, name: str, observation: Array, action: Array, reward: Array) -> Steps:
    """Episodes end at `episode_terminals`, and `terminals` counts only there: some files also set it a row early."""
    terminal = find(arrays, "terminal", name, needed=True)
    end = array(arrays["episode_terminals"], name) if "episode_terminals" in arrays else terminal
    facts = Facts(discrete=bool(array(arrays["discrete_action"], name)))
    terminal = terminal.ravel() * end.ravel() if terminal.size == end.size else terminal
    steps = checked_steps(name, observation, action, reward, terminal, end, facts=facts)
    if "version" in arrays:
        return steps
    # Before release 1.1, a reward stood beside the state that it led to, and the last state had a row to itself.
    return replace(steps, reward=np.roll(steps.reward, -1)).without_final_rows(steps.last)


def _d3rlpy_2(arrays: Any, name: str) -> Steps:
    """Version 2.0 stacks episodes of one length, and 2.1 has arrays for each episode."""
    stacked = "total_size" in arrays
    episodes = []

    def read(key: str, episode: int) -> Array:
        key = key if stacked else f"{key}_{episode}"
        keys = [key] if key in arrays else list(takewhile(arrays.__contains__, (f"{key}_{i}" for i in count())))
        require(keys, f"{name} is incomplete: it lacks {key}.")
        parts = [array(arrays[part][episode] if stacked else arrays[part], name) for part in keys]
        return parts[0] if len(parts) == 1 else side_by_side(parts, name)

    for episode in range(int(array(arrays["total_size" if stacked else "num_episodes"], name))):
        observation, action, reward = (read(key, episode) for key in ("observations", "actions", "rewards"))
        last = np.arange(len(reward)) == len(reward) - 1
        terminal = last & bool(read("terminated", episode))
        episodes.append(checked_steps(f"{name}, episode {episode}", observation, action, reward, terminal, last))
    require(episodes, f"{name} has no episodes.")
    return joined(episodes)

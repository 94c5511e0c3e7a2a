"""Read Minari data sets, as HDF5, Arrow or Parquet. The code that their metadata names is never imported."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet

from litpolicy.data.readers.sources import find_files
from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.messages import progress
from litpolicy.runtime.types import Array, Json
from litpolicy.tasks.transitions.environment import GymEnvironment
from litpolicy.tasks.transitions.log import Log, LogMetadata, build_log, join_logs
from litpolicy.tasks.transitions.observations import Nested, flatten, refuse_images

from .arrays import NamedArrays, Node, load_array, opened_arrays

if TYPE_CHECKING:
    from litpolicy.tasks.transitions.observations import Space

MAIN = "main_data.hdf5"
METADATA = "metadata.json"
_ID = re.compile(r"(?:hf://(?P<owner>[\w-]+)/(?<!/datasets/))?(?P<id>(?:[\w-]+/)*[\w-]+-v\d+)")
_TABLE_READERS = {".arrow": pyarrow.feather.read_table, ".parquet": pyarrow.parquet.read_table}


def minari_folder(path: str) -> Path | None:
    """Find the `data` folder that a path or a Minari id stands for. An id is looked up locally, then on the Hub."""
    local = Path(path).expanduser()
    named = None if local.exists() else _ID.fullmatch(path)
    if named is None:
        places = [local / "data", local]
        if local.name in (MAIN, METADATA):
            places.append(local.parent)
        return next(filter(_is_data_folder, places), None)
    home = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()
    installed = home / named["id"] / "data"
    if _is_data_folder(installed):
        return installed
    url = f"hf://datasets/{named['owner'] or 'farama-minari'}/{named['id']}/data"
    files = find_files(url, (".json", ".hdf5", ".arrow", ".parquet"))
    return min(files, key=lambda file: len(file.parts)).parent


def read_minari(folder: Path, name: str) -> Log:
    """Read a data set's episodes, in the order of their numbers."""
    try:
        stated = json.loads((folder / METADATA).read_bytes()) if (folder / METADATA).is_file() else {}
        if not (folder / MAIN).is_file():
            return _join_episodes(stated, _arrow_episodes(folder), name)
        with opened_arrays(folder / MAIN) as file:
            numbers = sorted((key.removeprefix("episode_") for key in file if key.startswith("episode_")), key=int)
            episodes = ((number, file[f"episode_{number}"]) for number in numbers)
            # Up to release 0.4, the metadata was in the file's attributes.
            return _join_episodes({**file.attrs, **stated}, episodes, name)
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError, pa.ArrowException) as error:
        raise UsageError(f"{name} is not a complete Minari data set: {brief(error)}") from error


def _is_data_folder(folder: Path) -> bool:
    return (folder / MAIN).is_file() or ((folder / METADATA).is_file() and (folder / "0").is_dir())


def _join_episodes(stated: Json, episodes: Iterable[tuple[str, NamedArrays]], name: str) -> Log:
    observation_space = _space(json.loads(stated["observation_space"]), name)
    action_space = _space(json.loads(stated["action_space"]), name)
    parts = [
        _episode_log(episode, observation_space, f"{name}, episode {number}")
        for number, episode in progress(episodes, "Reading", "episode")
    ]
    require(parts, f"{name} has no episodes.")
    log = join_logs(parts)
    collection = json.loads(stated.get("env_spec") or "null")
    evaluation = json.loads(stated.get("eval_env_spec") or "null") or collection
    environment = _environment(evaluation)
    collected_in = None if _environment(collection) == environment else _environment(collection)
    return replace(
        log, metadata=LogMetadata(action_space=action_space, environment=environment, collected_in=collected_in)
    )


def _episode_log(episode: NamedArrays, space: "Space", name: str) -> Log:
    """Read one episode, which has one state and one mask more than it has actions."""
    states = flatten(space, _load_observations(space, episode["observations"], name), name)
    action = load_array(episode["actions"], name)
    reward = load_array(episode["rewards"], name)
    terminal = load_array(episode["terminations"], name)
    timeout = load_array(episode["truncations"], name)
    timeout.flat[-1:] = True  # an episode that was stopped by hand has no flag
    infos = episode.get("infos", {})
    unread = [f"infos/{key}" for key in infos if key != "action_mask"]
    stored_masks = infos.get("action_mask")
    if stored_masks is None:
        log = build_log(name, states[:-1], action, reward, terminal, timeout, next_observation=states[1:])
        return log.with_unread(unread)
    masks = _load_masks(stored_masks, name)
    log = build_log(name, states[:-1], action, reward, terminal, timeout, next_observation=states[1:], mask=masks[:-1])
    allows_nothing = ~masks[1:].any(1, keepdims=True)
    return replace(log, next_mask=(masks[1:] > 0) | allows_nothing).with_unread(unread)


def _load_masks(node: Node, name: str) -> Array:
    """Load masks as (states, flags). Those of a MultiDiscrete may be a tuple, with an array for each part."""
    if isinstance(node, Mapping):
        in_order = sorted(node, key=lambda key: (len(key), key))
        return np.concatenate([_load_masks(node[key], name) for key in in_order], 1)
    masks = load_array(node, name)
    return masks.reshape(len(masks), -1)


def _space(stated: Json, name: str) -> "Space":
    """Rebuild a space from its description in the metadata."""
    from gymnasium import spaces

    kind = stated["type"]
    if kind == "Dict":
        return spaces.Dict({key: _space(part, name) for key, part in stated["subspaces"].items()})
    if kind == "Tuple":
        return spaces.Tuple([_space(part, name) for part in stated.get("subspaces") or ()])
    if kind == "Discrete":
        return spaces.Discrete(stated["n"], start=stated.get("start", 0))
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(stated["nvec"], start=stated.get("start"))
    require(
        kind == "Box",
        f"{name} has a {brief(kind, 20)} space. Box, Discrete and MultiDiscrete are read, within Dicts and Tuples.",
    )
    refuse_images(stated["shape"], np.dtype(stated["dtype"]), name)
    low = np.array(stated["low"], stated["dtype"])
    high = np.array(stated["high"], stated["dtype"])
    return spaces.Box(low, high, dtype=low.dtype.type)


def _load_observations(space: "Space", node: Node, name: str) -> Nested:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return {key: _load_observations(part, node[key], name) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        prefix = "_index_" if "_index_0" in node else ""
        return [_load_observations(part, node[f"{prefix}{index}"], name) for index, part in enumerate(space.spaces)]
    return load_array(node, name)


def _environment(spec: Json | None) -> GymEnvironment | None:
    """Accept only a registered id with plain arguments. Wrappers would change the observations, and are code."""
    stated = spec or {}
    if not re.fullmatch(r"[\w./-]+", stated.get("id", "")) or stated.get("additional_wrappers"):
        return None
    options = {**stated.get("kwargs", {}), "max_episode_steps": stated.get("max_episode_steps")}
    options.pop("render_mode", None)
    return GymEnvironment(stated["id"], options)


def _arrow_episodes(folder: Path) -> Iterator[tuple[str, NamedArrays]]:
    """Yield each episode's number and arrays, from the subfolder that it has to itself."""
    numbers = sorted((place.name for place in folder.iterdir() if place.name.isdigit()), key=int)
    for number in numbers:
        files = [file for file in sorted((folder / number).iterdir()) if file.suffix in _TABLE_READERS]
        table = pa.concat_tables(_TABLE_READERS[file.suffix](file) for file in files)
        columns = {key: _to_numpy(table[key].combine_chunks()) for key in table.column_names}
        # All columns are as long as the observations, so these end in a row of padding.
        for key in ("actions", "rewards", "terminations", "truncations"):
            columns[key] = columns[key][:-1].copy()
        yield number, columns


def _to_numpy(column: pa.Array) -> Node:
    if pa.types.is_struct(column.type):
        return {field.name: _to_numpy(column.field(field.name)) for field in column.type}
    if pa.types.is_fixed_size_list(column.type):
        return column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), -1)
    return column.to_numpy(zero_copy_only=False)

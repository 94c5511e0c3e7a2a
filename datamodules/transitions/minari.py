"""Minari data sets, as HDF5, Arrow or Parquet. The code that their metadata names is never imported."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
from gymnasium import spaces

from litpolicy.datamodules.readers.sources import find_files
from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.messages import progress
from litpolicy.tasks.transitions.environment import Environment, flatten, refuse_images

from .arrays import array, opened_arrays
from .log import Facts, Steps, checked_steps, joined

MAIN = "main_data.hdf5"
METADATA = "metadata.json"
_ID = re.compile(r"(?:hf://(?P<owner>[\w-]+)/(?<!/datasets/))?(?P<id>(?:[\w-]+/)*[\w-]+-v\d+)")
_ARRAYS = ("observations", "actions", "rewards", "terminations", "truncations")


def minari_folder(path: str) -> Path | None:
    """The `data` folder that a path or a Minari id stands for. An id is looked up locally, and then on the Hub."""
    local = Path(path).expanduser()
    places = [local / "data", local, *([local.parent] if local.name in (MAIN, METADATA) else [])]
    named = None if local.exists() else _ID.fullmatch(path)
    if named:
        home = os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")
        places = [Path(home).expanduser() / named["id"] / "data"]
    for place in places:
        if (place / MAIN).is_file() or ((place / METADATA).is_file() and (place / "0").is_dir()):
            return place
    if not named:
        return None
    url = f"hf://datasets/{named['owner'] or 'farama-minari'}/{named['id']}/data"
    return min(find_files(url, (".json", ".hdf5", ".arrow", ".parquet")), key=lambda file: len(file.parts)).parent


def read_minari(folder: Path, name: str) -> Steps:
    """Episodes in the order of their numbers."""
    try:
        stated = json.loads((folder / METADATA).read_bytes()) if (folder / METADATA).is_file() else {}
        if not (folder / MAIN).is_file():
            return _steps(stated, _arrow_episodes(folder), name)
        with opened_arrays(folder / MAIN) as file:  # up to release 0.4, the metadata was in its attributes
            keys = sorted((key for key in file if key.startswith("episode_")), key=lambda key: int(key[8:]))
            return _steps({**file.attrs, **stated}, ((key[8:], file[key]) for key in keys), name)
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError, pa.ArrowException) as error:
        raise UsageError(f"{name} is not a complete Minari data set: {brief(error)}") from error


def _steps(stated: dict[str, Any], episodes: Iterator[tuple[str, Any]], name: str) -> Steps:
    observations, actions = (_space(json.loads(stated[f"{key}_space"]), name) for key in ("observation", "action"))
    parts = []
    for number, episode in progress(episodes, "Reading", "episode"):
        what = f"{name}, episode {number}"
        states = flatten(observations, _values(observations, episode["observations"], what), what)
        action, reward, terminal, timeout = (array(episode[key], what) for key in _ARRAYS[1:])
        timeout.flat[-1:] = True  # an episode that was stopped by hand has no flag
        masks = episode["infos"].get("action_mask") if "infos" in episode else None
        masks = None if masks is None else array(masks, what)
        others: dict[str, Any] = {"next_observation": states[1:], "mask": None if masks is None else masks[:-1]}
        steps = checked_steps(what, states[:-1], action, reward, terminal, timeout, **others)
        parts.append(
            steps if masks is None else replace(steps, next_mask=(masks[1:] > 0) | ~masks[1:].any(1, keepdims=True))
        )
    require(parts, f"{name} has no episodes.")
    return replace(joined(parts), facts=Facts(action_space=actions, environment=_environment(stated.get("env_spec"))))


def _space(stated: dict[str, Any], name: str) -> Any:
    kind = stated["type"]
    parts = stated.get("subspaces")
    if kind == "Dict":
        return spaces.Dict({key: _space(part, name) for key, part in stated["subspaces"].items()})
    if kind == "Tuple":
        return spaces.Tuple([_space(part, name) for part in parts or ()])
    if kind == "Discrete":
        return spaces.Discrete(stated["n"], start=stated.get("start", 0))
    require(kind == "Box", f"{name} has a {brief(kind, 20)} space. Box and Discrete are read, within Dicts and Tuples.")
    refuse_images(stated["shape"], np.dtype(stated["dtype"]), name)
    low, high = (np.array(stated[key], stated["dtype"]) for key in ("low", "high"))
    return spaces.Box(low, high, dtype=low.dtype.type)


def _values(space: Any, node: Any, what: str) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _values(part, node[key], what) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        prefix = "_index_" if "_index_0" in node else ""
        return [_values(part, node[f"{prefix}{index}"], what) for index, part in enumerate(space.spaces)]
    return array(node, what)


def _environment(spec: str | None) -> Environment | None:
    """Only a registered id with plain arguments. Wrappers would change the observations, and are code."""
    stated = json.loads(spec) if spec else {}
    if not re.fullmatch(r"[\w./-]+", stated.get("id", "")) or stated.get("additional_wrappers"):
        return None
    options = {**stated.get("kwargs", {}), "max_episode_steps": stated.get("max_episode_steps")}
    return Environment(stated["id"], {key: value for key, value in options.items() if key != "render_mode"})


def _arrow_episodes(folder: Path) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """All columns are as long as the observations, so the others end in a row of padding."""
    for place in sorted((place for place in folder.iterdir() if place.name.isdigit()), key=lambda p: int(p.name)):
        read = {".arrow": pyarrow.feather.read_table, ".parquet": pyarrow.parquet.read_table}
        table = pa.concat_tables(read[file.suffix](file) for file in sorted(place.iterdir()) if file.suffix in read)
        columns = {key: _numpy(table[key].combine_chunks()) for key in table.column_names}
        yield place.name, columns | {key: columns[key][:-1].copy() for key in _ARRAYS[1:]}


def _numpy(column: Any) -> Any:
    if pa.types.is_struct(column.type):
        return {field.name: _numpy(column.field(field.name)) for field in column.type}
    if pa.types.is_fixed_size_list(column.type):
        return column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), -1)
    return column.to_numpy(zero_copy_only=False)

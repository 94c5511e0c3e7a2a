"""An offline policy's export: its files, and the model card's section on using them."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from litpolicy.data.decisions import ActionParts, Spaces
from litpolicy.errors import UsageError, brief
from litpolicy.runtime.storage.formats import VERSIONS, write_json
from litpolicy.runtime.storage.migrations import upgrade
from litpolicy.runtime.types import Json, Metrics
from litpolicy.tasks.transitions.raw_columns import stored_columns

from .greedy import Policy
from .layers import Layers
from .onnx_graph import save_onnx

_PLAIN_ONNX = """\
Without litpolicy, `policy.onnx` takes a batch of raw observations and returns their actions. Or standardise with `mean`
and `std` from `scaler.npz`, clip to ±10, apply the linear layers of `model.safetensors` with a ReLU between them,"""
_RAW_ONNX = """\
Without litpolicy, `policy.onnx` has an input `columns.NAME` for each column: a batch of strings for categories, with
the empty one for a blank, or of float32 numbers, with NaN for a blank. A new category counts as an average one. It
returns `action`"""
_HISTORY_ONNX = """\
There, each item of the batch has the last {length} observations of an episode along a second axis, oldest first. The
input `earlier_actions` has the actions taken in the first {earlier} of them, and `step` (int64) counts the steps that
the episode has had before this one. Entries from before its start are ignored, so fill them with anything."""
_PARTS = """\
An action has a number for each part, as a MultiDiscrete environment takes it. A part with words has the word's index in
`policy.action_parts`."""
_PART_MASKS = " A mask has the flags of each part's choices in turn, or a flag for each of `policy.action_names`."


def save_policy(policy: Policy, folder: Path, algorithm: str, rewards: Metrics, data: Json) -> None:
    """Write the networks, `scaler.npz`, `config.json` and `policy.onnx`. `data` is the DataModule's state."""
    _save_layers(policy.layers, folder / "model.safetensors")
    if policy.value_layers is not None:
        _save_layers(policy.value_layers, folder / "values.safetensors")
    scaler: Json = {"mean": policy.mean, "std": policy.std}
    np.savez(folder / "scaler.npz", **scaler, reward_mean=rewards["mean"], reward_std=rewards["std"])
    config = {
        "format_version": VERSIONS["export"],
        "algorithm": algorithm,
        "action_type": "discrete" if policy.spaces.discrete else "continuous",
        "action_low": policy.spaces.low,
        "action_high": policy.spaces.high,
        "masked": policy.spaces.masked,
        "has_values": policy.value_layers is not None,
        "layer_sizes": [len(policy.mean), *(len(bias) for _, bias in policy.layers)],
        "actions": policy.action_names,
        "action_parts": policy.spaces.parts,
        "history_length": policy.history_length,
        "unlogged_actions": policy.spaces.unlogged,
        "data": data,
        "observations": policy.observation_names,
    }
    write_json(folder / "config.json", config)
    save_onnx(replace(policy, columns=stored_columns(data)), folder / "policy.onnx")


def load_policy(folder: str | Path) -> Policy:
    """Load the `export/` folder of a policy that was learned from logged decisions. Nothing in it is unpickled."""
    folder = Path(folder)
    try:
        config = json.loads((folder / "config.json").read_text("utf-8"))
        upgrade("export", config, folder)
        layers = _load_layers(folder / "model.safetensors")
        values = _load_layers(folder / "values.safetensors") if config["has_values"] else None
        bounds = config["action_low"], config["action_high"]
        choices = config["action_parts"]
        extras = choices, config["history_length"], config["unlogged_actions"]
        spaces = Spaces(config["observations"], config["actions"], *bounds, config["masked"], *extras)
        columns = stored_columns(config["data"])
        parts = ActionParts(choices) if choices else None
        with np.load(folder / "scaler.npz", allow_pickle=False) as scaler:
            return Policy(layers, scaler["mean"], scaler["std"], spaces, columns, values, parts)
    except (OSError, KeyError, json.JSONDecodeError, SafetensorError) as error:
        raise UsageError(f"{folder} is not a complete export of a policy: {brief(error)}") from error


def _save_layers(layers: Layers, file: Path) -> None:
    tensors = {}
    for index, (weight, bias) in enumerate(layers):
        tensors[f"layers.{index}.weight"] = weight
        tensors[f"layers.{index}.bias"] = bias
    save_file(tensors, file)


def _load_layers(file: Path) -> Layers:
    tensors = load_file(file)
    return [(tensors[f"layers.{index}.weight"], tensors[f"layers.{index}.bias"]) for index in range(len(tensors) // 2)]


def usage(spaces: Spaces, data: Json, *, has_values: bool = True) -> str:
    """Write the model card's section on acting. `data` is the DataModule's state."""
    is_raw = bool(stored_columns(data))
    paragraphs = [_python(spaces, is_raw=is_raw, has_values=has_values and spaces.discrete)]
    if spaces.parts:
        paragraphs.append(_PARTS + (_PART_MASKS if spaces.masked else ""))
    if is_raw:
        paragraphs.append(_RAW_ONNX + (", and `action_name`." if spaces.discrete else "."))
    elif spaces.history_length > 1 or spaces.parts:
        paragraphs.append("Without litpolicy, `policy.onnx` takes a batch as `observation`, and returns `action`.")
    else:
        last = "map the tanh of the output onto the bounds in `config.json`"
        paragraphs.append(f"{_PLAIN_ONNX}\nand {'take the largest output' if spaces.discrete else last}.")
    if spaces.history_length > 1:
        paragraphs.append(_HISTORY_ONNX.format(length=spaces.history_length, earlier=spaces.history_length - 1))
    return "\n\n".join(paragraphs) + "\n"


def _python(spaces: Spaces, *, is_raw: bool, has_values: bool) -> str:
    has_history = spaces.history_length > 1
    observed = "row" if is_raw else "observation"
    arguments = observed + (", mask" if spaces.masked else "") + (", history=history" if has_history else "")
    form = f"raw numbers, in the order of policy.{'column_names' if has_history else 'observation_names'}"
    if is_raw:
        form = "a dict by policy.column_names, with None for a blank; or a DataFrame"
    shown = "policy.action_names[action]" if spaces.discrete else "dict(zip(policy.action_names, action))"
    if spaces.parts:
        shown = "dict(zip(policy.action_parts, action))"
    lines = ["from litpolicy.lightning_modules import load_policy", "", 'policy = load_policy("export")  # this folder']
    if has_history:
        lines.append("history = []  # at the start of each episode; the lines below are for each of its steps")
    lines += [f"action = policy.act({arguments})  # {form}", f"print({shown})"]
    if has_values:
        lines.append(f"values = policy.values({arguments})  # the worth of each of action_names, in the log's units")
    if has_history:
        lines.append(f"history.append(({observed}, action))  # or the action that was taken in its place")
    return "\n".join(["```python", *lines, "```"])

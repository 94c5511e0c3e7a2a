"""An offline policy's export: its files, and the model card's section on using them."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from litpolicy.data.decisions import Spaces
from litpolicy.errors import UsageError, brief
from litpolicy.runtime.storage.formats import VERSIONS, write_json
from litpolicy.runtime.storage.migrations import upgrade
from litpolicy.runtime.types import Json, Metrics
from litpolicy.tasks.transitions.raw_columns import stored_columns

from .greedy import Policy
from .layers import Layers
from .onnx_graph import save_onnx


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
        spaces = Spaces(config["observations"], config["actions"], *bounds, config["masked"])
        with np.load(folder / "scaler.npz", allow_pickle=False) as scaler:
            return Policy(layers, scaler["mean"], scaler["std"], spaces, stored_columns(config["data"]), values)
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


def usage(spaces: Spaces, data: Json) -> str:
    """Write the model card's section on acting. `data` is the DataModule's state."""
    columns = stored_columns(data)
    call = f"policy.act({'row' if columns else 'observation'}{', mask' if spaces.masked else ''})"
    shown = "policy.action_names[action]" if spaces.discrete else "dict(zip(policy.action_names, action))"
    if columns:
        return f"""\
```python
from litpolicy.lightning_modules import load_policy

policy = load_policy("export")  # this folder
action = {call}  # a dict by policy.column_names, with None for a blank; or a DataFrame
print({shown})
```

Without litpolicy, `policy.onnx` has an input `columns.NAME` for each column: a batch of strings for categories, with
the empty one for a blank, or of float32 numbers, with NaN for a blank. A new category counts as an average one. It
returns `action`{", and `action_name`" if spaces.discrete else ""}.
"""
    last = "map the tanh of the output onto the bounds in `config.json`"
    if spaces.discrete:
        last = "take the largest output"
    return f"""\
```python
from litpolicy.lightning_modules import load_policy

policy = load_policy("export")  # this folder
action = {call}  # raw numbers, in the order of policy.observation_names
print({shown})
```

Without litpolicy, `policy.onnx` takes a batch of raw observations and returns their actions. Or standardise with `mean`
and `std` from `scaler.npz`, clip to ±10, apply the linear layers of `model.safetensors` with a ReLU between them, and
{last}.
"""

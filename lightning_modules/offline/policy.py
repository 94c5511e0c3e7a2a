"""A trained offline policy by itself: what is evaluated, exported and loaded again."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from litpolicy.data.decisions import Spaces
from litpolicy.data.readers.files import column_key
from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.networks import MLPs
from litpolicy.runtime.storage.formats import VERSIONS, write_json
from litpolicy.runtime.storage.migrations import upgrade
from litpolicy.runtime.types import Json, Metrics
from litpolicy.tasks.transitions.reading.tables.raw_columns import RawColumn, encode_rows, stored_columns

from .networks import Scaler
from .onnx_graph import save_onnx

Floats = NDArray[np.float32]
Rows = Mapping[str, object] | Sequence[Mapping[str, object]] | pd.DataFrame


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


class Policy:
    """A greedy policy on raw observations. Get one from `load_policy`.

    Attributes:
        observation_names: What each number in an observation is.
        action_names: What each discrete action is, or each number in a continuous one.
        column_names: What a row has to hold. These are the observation's names, unless the log had raw columns.
    """

    def __init__(
        self,
        layers: list[tuple[Floats, Floats]],
        mean: Floats,
        std: Floats,
        spaces: Spaces,
        columns: Sequence[RawColumn] = (),
    ) -> None:
        self._layers = layers
        self._mean = mean
        self._std = std
        self._spaces = spaces
        self._columns = columns
        self.column_names = [column.name for column in columns] or spaces.observations
        self.observation_names = spaces.observations
        self.action_names = spaces.actions

    def act(self, observations: ArrayLike | Rows, mask: ArrayLike | None = None) -> Any:
        """Choose the action for one observation (size,), or an array of them for several (..., size).

        A row of a table may be given as a dict or a Series, and several as a DataFrame or a list of dicts.
        A discrete action is an index into `action_names`, and `mask` (..., actions) says which are allowed.
        """
        x = self._as_numbers(observations)
        if x.shape[-1:] != self._mean.shape:
            raise UsageError(f"An observation has {len(self._mean)} numbers, but this has shape {x.shape}.")
        require(np.isfinite(x).all(), "An observation holds NaN or an infinite number.")
        x = ((x - self._mean) / self._std).clip(-Scaler.CLIP, Scaler.CLIP)
        for weight, bias in self._layers[:-1]:
            x = np.maximum(x @ weight.T + bias, 0)
        weight, bias = self._layers[-1]
        x = x @ weight.T + bias
        if not self._spaces.discrete:
            require(mask is None, "Continuous actions take no mask.")
            low, high = np.array([self._spaces.low, self._spaces.high], np.float32)
            return (np.tanh(x) * (high - low) / 2 + (high + low) / 2).clip(low, high)
        require(mask is not None or not self._spaces.masked, "This policy was trained with action masks. Pass one.")
        if mask is not None:
            allowed = np.asarray(mask, bool)
            require(allowed.shape == x.shape, f"The mask has shape {allowed.shape}, not {x.shape}.")
            require(allowed.any(-1).all(), "A mask allows no action.")
            x = np.where(allowed, x, -np.inf)
        action = x.argmax(-1)
        return action if action.ndim else int(action)

    def _as_numbers(self, observations: Any) -> Floats:
        """Encode raw rows. A policy without raw columns takes a table's numbers in the order in which they stand."""
        is_row = isinstance(observations, Mapping) or (bool(self._columns) and isinstance(observations, pd.Series))
        if is_row:
            return cast(Floats, self._encoded(pd.DataFrame([dict(observations)]))[0])
        if self._columns and isinstance(observations, pd.DataFrame):
            return self._encoded(observations)
        if isinstance(observations, list) and observations and isinstance(observations[0], Mapping):
            return self._encoded(pd.DataFrame(observations))
        try:
            return np.asarray(observations, np.float32)
        except (TypeError, ValueError):
            raise UsageError(f"Give numbers, or a dict with {listing(self.column_names)}.") from None

    def _encoded(self, rows: pd.DataFrame) -> Floats:
        rows = rows.rename(columns=lambda name: name if name in self.column_names else column_key(name))
        unclear = [name for name in self.column_names if (rows.columns == name).sum() != 1]
        require(not unclear, f"A row needs one value for {listing(unclear)}. A blank is None.")
        return encode_rows(rows, self._columns) if self._columns else self._as_numbers(rows[self.column_names])


def snapshot(network: MLPs, scaler: Scaler, spaces: Spaces, index: int = 0, always: int | None = None) -> Policy:
    """Copy one of some networks to NumPy, which answers for one observation several times faster than torch.

    With `always`, its last layer is replaced by one that takes that action everywhere.
    """
    layers = [
        (weight[index].detach().T.cpu().numpy().copy(), bias[index, 0].detach().cpu().numpy().copy())
        for weight, bias in zip(network.weights, network.biases, strict=True)
    ]
    if always is not None:
        layers[-1] = np.zeros_like(layers[-1][0]), np.eye(len(spaces.actions), dtype=np.float32)[always]
    return Policy(layers, scaler.mean.cpu().numpy(), scaler.std.cpu().numpy(), spaces)


def save_policy(policy: Policy, folder: Path, algorithm: str, rewards: Metrics, data: Json) -> None:
    """Write `model.safetensors`, `scaler.npz`, `config.json` and `policy.onnx`."""
    tensors = {}
    for index, (weight, bias) in enumerate(policy._layers):
        tensors[f"layers.{index}.weight"] = weight
        tensors[f"layers.{index}.bias"] = bias
    save_file(tensors, folder / "model.safetensors")
    scaler: Json = {"mean": policy._mean, "std": policy._std}
    np.savez(folder / "scaler.npz", **scaler, reward_mean=rewards["mean"], reward_std=rewards["std"])
    config = {
        "format_version": VERSIONS["export"],
        "algorithm": algorithm,
        "action_type": "discrete" if policy._spaces.discrete else "continuous",
        "action_low": policy._spaces.low,
        "action_high": policy._spaces.high,
        "masked": policy._spaces.masked,
        "layer_sizes": [len(policy._mean), *(len(bias) for _, bias in policy._layers)],
        "actions": policy.action_names,
        "data": data,
        "observations": policy.observation_names,
    }
    write_json(folder / "config.json", config)
    save_onnx(policy._layers, policy._mean, policy._std, policy._spaces, stored_columns(data), folder / "policy.onnx")


def load_policy(folder: str | Path) -> Policy:
    """Load the `export/` folder of IQL or another offline algorithm. Nothing in it is unpickled."""
    folder = Path(folder)
    try:
        config = json.loads((folder / "config.json").read_text("utf-8"))
        upgrade("export", config, folder)
        tensors = load_file(folder / "model.safetensors")
        layers = [(tensors[f"layers.{i}.weight"], tensors[f"layers.{i}.bias"]) for i in range(len(tensors) // 2)]
        bounds = config.get("action_low"), config.get("action_high")
        spaces = Spaces(config["observations"], config["actions"], *bounds, config.get("masked", False))
        with np.load(folder / "scaler.npz", allow_pickle=False) as scaler:
            return Policy(layers, scaler["mean"], scaler["std"], spaces, stored_columns(config.get("data", {})))
    except (OSError, KeyError, json.JSONDecodeError, SafetensorError) as error:
        raise UsageError(f"{folder} is not a complete IQL export: {brief(error)}") from error

"""A trained offline policy by itself: what is evaluated, exported and loaded again."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from litpolicy.datamodules.offline import Spaces
from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.formats import VERSIONS, check_version, write_json
from litpolicy.runtime.types import Json, Metrics

from .networks import MLPs, Scaler
from .onnx_graph import save_onnx

Floats = NDArray[np.float32]


def usage(spaces: Spaces) -> str:
    """Write the model card's section on acting."""
    call = "policy.act(observation, mask)" if spaces.masked else "policy.act(observation)"
    shown = "policy.action_names[action]" if spaces.discrete else "dict(zip(policy.action_names, action))"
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
    """

    def __init__(self, layers: list[tuple[Floats, Floats]], mean: Floats, std: Floats, spaces: Spaces) -> None:
        self._layers = layers
        self._mean = mean
        self._std = std
        self._spaces = spaces
        self.observation_names = spaces.observations
        self.action_names = spaces.actions

    def act(self, observations: ArrayLike, mask: ArrayLike | None = None) -> Any:
        """Choose the action for one observation (size,), or an array of them for several (..., size).

        A discrete action is an index into `action_names`, and `mask` (..., actions) says which are allowed.
        """
        x = np.asarray(observations, np.float32)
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


def snapshot(network: MLPs, scaler: Scaler, spaces: Spaces) -> Policy:
    """Copy a network to NumPy, which answers for one observation several times faster than torch."""
    layers = [
        (weight[0].detach().T.cpu().numpy().copy(), bias[0, 0].detach().cpu().numpy().copy())
        for weight, bias in zip(network.weights, network.biases, strict=True)
    ]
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
    save_onnx(policy._layers, policy._mean, policy._std, policy._spaces, folder / "policy.onnx")


def load_policy(folder: str | Path) -> Policy:
    """Load the `export/` folder of IQL or another offline algorithm. Nothing in it is unpickled."""
    folder = Path(folder)
    try:
        config = json.loads((folder / "config.json").read_text("utf-8"))
        check_version("export", config.get("format_version"), folder)
        tensors = load_file(folder / "model.safetensors")
        layers = [(tensors[f"layers.{i}.weight"], tensors[f"layers.{i}.bias"]) for i in range(len(tensors) // 2)]
        bounds = config.get("action_low"), config.get("action_high")
        spaces = Spaces(config["observations"], config["actions"], *bounds, config.get("masked", False))
        with np.load(folder / "scaler.npz", allow_pickle=False) as scaler:
            return Policy(layers, scaler["mean"], scaler["std"], spaces)
    except (OSError, KeyError, json.JSONDecodeError, SafetensorError) as error:
        raise UsageError(f"{folder} is not a complete IQL export: {brief(error)}") from error

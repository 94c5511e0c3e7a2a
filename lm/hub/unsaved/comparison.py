"""Tell whether a loaded model still is what its files hold. Its name proves nothing: it survives any change."""

import hashlib
import json
from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError
from torch import Tensor

from litpolicy.lm.hub.loading import NOISE
from litpolicy.lm.hub.location import Location
from litpolicy.lm.hub.source import quiet_bars, without_hub_kernels
from litpolicy.runtime.types import Json

if TYPE_CHECKING:
    from transformers import PreTrainedModel

ADAPTER = "default"  # PEFT keeps all of an adapter's weights under its name
_WRAPPED = ("base_layer", "original_module", "token_adapter")  # and moves the layers that it adapts under these
_CHANGE_NO_OUTPUT = ("dtype", "use_cache", "architectures", "transformers_version", "name_or_path")
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def base_tensors(base: "PreTrainedModel") -> dict[str, Tensor]:
    """Return a model's weights without any adapter's, under the names that they have without one."""
    paths = {tuple(name.split(".")): tensor for name, tensor in base.state_dict().items()}
    return {
        ".".join(part for part in path if part not in _WRAPPED): tensor
        for path, tensor in paths.items()
        if ADAPTER not in path
    }


def is_as_stored(base: "PreTrainedModel", place: Location) -> bool:
    """Load the files in the model's own precision, and compare every number and the config."""
    # What is not in the cache was not loaded from it.
    options: Json = {**place.options, "local_files_only": True, "use_kernels": False}
    try:
        with quiet_bars(), without_hub_kernels(), torch.random.fork_rng(devices=[]):
            stored = type(base).from_pretrained(place.name, dtype=base.dtype, **options)
    except (OSError, ValueError, RuntimeError, SafetensorError):
        return False
    ours, theirs = base_tensors(base), base_tensors(stored)
    if ours.keys() != theirs.keys() or _settings(base.config.to_dict()) != _settings(stored.config.to_dict()):
        return False
    return all(torch.equal(tensor.cpu().float(), theirs[name].float()) for name, tensor in ours.items())


def exact_hash(base: "PreTrainedModel") -> str:
    """Hash every number of a model and its config, without any adapter."""
    hashed = hashlib.sha256(json.dumps(_settings(base.config.to_dict()), default=str).encode())
    for _, tensor in sorted(base_tensors(base).items()):
        hashed.update(tensor.cpu().float().contiguous().numpy().data)
    return hashed.hexdigest()[:16]


def _settings(config: Json) -> Json:
    """Keep the entries of a config that decide what the model computes."""
    return {
        str(key): _settings(value) if isinstance(value, dict) else value
        for key, value in sorted(config.items(), key=lambda entry: str(entry[0]))
        if not (key in (*_CHANGE_NO_OUTPUT, *_TOKEN_IDS) or str(key).startswith("_") or NOISE.search(str(key)))
    }

"""Tell one set of weights from another, by a few numbers of each tensor."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from litpolicy.lm.pictures.towers import tower_weights

from .location import Location
from .multimodal import has_text_class

if TYPE_CHECKING:
    from transformers import PreTrainedModel

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in the order in which transformers looks for them
MAPPED_BYTES = 1 << 28  # after which a file is opened anew: what was read of it counts as memory until it is closed


def weights_fingerprint(model: "PreTrainedModel", *, new_adapter: bool) -> str:
    """Hash a few numbers of every loaded weight. It is the same in fp32 and bf16, and whatever layers are called.

    4-bit weights are left out, since another device may round them otherwise. Where a model has a text class, the
    hash of the text model comes first, and that of the towers follows a hyphen.
    """
    samples = {}
    for name, weight in model.named_parameters():
        if not (new_adapter and "lora_" in name) and not hasattr(weight, "quant_state"):
            samples[name] = _sample(weight)
    if not has_text_class(model.config):
        return _digest(samples.values())
    of_towers = [samples.pop(name) for name in tower_weights(model, samples)]
    return f"{_digest(samples.values())}-{_digest(of_towers)}"


def is_same_fingerprint(stored: str | None, found: str | None) -> bool:
    """Whether two fingerprints are of the same weights. One that was taken of a text class leaves the towers out."""
    return stored in (found, found and found.partition("-")[0])


def stored_fingerprint(place: Location) -> str | None:
    """Hash a model's weights as its files hold them, so that it does not matter how they are then loaded.

    It is the same however they are spread over files. Returns None if those have unusual names.
    """
    for name in WEIGHT_FILES:
        index = None if name in place.files else place.json(f"{name}.index.json")
        if name in place.files or index is not None:
            files = {name} if index is None else set(index["weight_map"].values())
            # A set, since a tied weight may be stored once or twice.
            return _digest({_sample(tensor) for file in files for tensor in _tensors(place, file)})
    return None


def _tensors(place: Location, name: str) -> Iterator[Tensor]:
    from safetensors import safe_open

    path = place.file(name)
    if path is None:
        return
    if path.suffix == ".bin":
        yield from torch.load(path, "cpu", weights_only=True).values()
        return
    with safe_open(path, "pt") as file:
        waiting = list(file.keys())
    while waiting:
        with safe_open(path, "pt") as file:
            mapped = 0
            while waiting and mapped < MAPPED_BYTES:
                tensor = file.get_tensor(waiting.pop())
                mapped += tensor.nbytes
                yield tensor


def _sample(weight: Tensor) -> bytes:
    numbers = weight.detach().flatten()[:: 1 + weight.numel() // 256]
    return numbers.bfloat16().float().cpu().numpy().tobytes()


def _digest(samples: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(sorted(samples))).hexdigest()[:16]

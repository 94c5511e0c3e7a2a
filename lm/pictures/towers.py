"""The parts beside the text model of one that also takes pictures or sound. They are called towers."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_SOUND = re.compile("audio|speech|sound")


def towers(model: "PreTrainedModel") -> list[str]:
    """Name the largest parts of a model that text never passes through, such as an image encoder and its projector."""
    model = unwrapped(model)
    if model.config.get_text_config() is model.config:
        return []
    decoder = model.get_decoder()
    text_parts = {decoder, model.get_input_embeddings(), model.get_output_embeddings()}

    def outside(module: torch.nn.Module, prefix: str) -> Iterator[str]:
        for name, child in module.named_children():
            if text_parts.isdisjoint(child.modules()):
                yield prefix + name
            elif child not in text_parts:
                yield from outside(child, f"{prefix}{name}.")

    return [] if decoder is model else list(outside(model, ""))


def image_towers(model: "PreTrainedModel") -> list[str]:
    """Name the towers that pictures pass through: the image encoder and its projector."""
    return [name for name in towers(model) if not _SOUND.search(name)]


def within(parts: Collection[str], names: Iterable[str]) -> set[str]:
    """Pick the names that belong to some parts of a model, whatever wrappers have put before them."""
    return {name for name in names if any(f".{part}." in f".{name}." for part in parts)}


def tower_weights(model: "PreTrainedModel", names: Iterable[str]) -> set[str]:
    """Pick the names that belong to a model's towers."""
    return within(towers(model), names)


def unwrapped(model: "PreTrainedModel") -> "PreTrainedModel":
    """Return the transformers model, within any PEFT wrapper."""
    unwrap = getattr(model, "get_base_model", None)
    return model if unwrap is None else unwrap()


def tower_layers(model: "PreTrainedModel") -> list[torch.nn.Module]:
    """List every layer of a model's towers."""
    return [layer for name in towers(model) for layer in unwrapped(model).get_submodule(name).modules()]


def trained_tower_weights(model: "PreTrainedModel") -> list[torch.Tensor]:
    """List the weights of a model's towers that are trained."""
    return [weight for layer in tower_layers(model) for weight in layer.parameters(False) if weight.requires_grad]

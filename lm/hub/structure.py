"""The parts that a model is made of."""

from collections import defaultdict
from typing import TYPE_CHECKING

from torch import nn

from .multimodal import tower_weights

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def blocks(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """Name the members of a model's outermost lists of layers, which are its transformer blocks."""
    found: dict[str, nn.Module] = {}
    for name, child in model.named_children():
        if isinstance(child, nn.ModuleList):
            found |= {f"{prefix}{name}.{place}": block for place, block in child.named_children()}
        else:
            found |= blocks(child, f"{prefix}{name}.")
    return {name: block for name, block in found.items() if next(block.parameters(), None) is not None}


def sharded_blocks(model: "PreTrainedModel") -> dict[str, nn.Module]:
    """Name the blocks that a sharded model gathers one at a time. All else is gathered together, for a whole pass.

    A tower's blocks are not among them, since processes run them different numbers of times. Nor is a block that shares
    a weight with another part.
    """
    found = blocks(model)
    places = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        places[weight].append(name)
    in_towers = tower_weights(model, found)
    return {
        name: block
        for name, block in found.items()
        if name not in in_towers
        and all(place.startswith(f"{name}.") for weight in block.parameters() for place in places[weight])
    }

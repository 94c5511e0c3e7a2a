"""The parts that a model is made of."""

from collections import defaultdict
from typing import TYPE_CHECKING

from torch import nn

from litpolicy.lm.kernels.experts.stacks import expert_layers
from litpolicy.lm.pictures.towers import tower_weights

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


def routers(model: nn.Module) -> dict[str, nn.Module]:
    """Name the layers that choose a token's experts, and those that weigh a shared expert beside them."""
    layers = dict(model.named_modules())
    experts = [*expert_layers(model), *(name for name in layers if name.endswith(".experts"))]
    mixtures = {name.rpartition(".")[0] for name in experts}
    return {
        name: layer
        for name, layer in layers.items()
        if name.endswith(".router") or (name.endswith((".gate", "expert_gate")) and name.rpartition(".")[0] in mixtures)
    }


def trained_parts(model: nn.Module) -> dict[str, bool]:
    """Say of each kind of part that a mixture of experts has whether any of it is trained. Other models have none."""
    routing = {id(weight) for layer in routers(model).values() for weight in layer.parameters()}
    parts: dict[str, bool] = {}
    for name, weight in model.named_parameters() if routing else ():
        if id(weight) in routing:
            part = "routers"
        elif ".shared_" in name:
            part = "shared experts"
        elif ".experts." in name or (weight.ndim == 3 and "conv" not in name):
            part = "experts"
        else:
            part = "attention" if "attn." in name or "attention." in name else "other layers"
        parts[part] = parts.get(part, False) or weight.requires_grad
    return dict(sorted(parts.items(), key=lambda item: item[0] == "other layers"))

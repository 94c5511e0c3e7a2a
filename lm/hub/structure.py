"""The parts that a model is made of."""

from torch import nn


def blocks(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """Name the members of a model's outermost lists of layers, which are its transformer blocks."""
    found: dict[str, nn.Module] = {}
    for name, child in model.named_children():
        if isinstance(child, nn.ModuleList):
            found |= {f"{prefix}{name}.{place}": block for place, block in child.named_children()}
        else:
            found |= blocks(child, f"{prefix}{name}.")
    return {name: block for name, block in found.items() if next(block.parameters(), None) is not None}

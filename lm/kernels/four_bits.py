"""Recognise bitsandbytes' 4-bit layers, and read their weights."""

import importlib
from typing import Any

from torch import Tensor, nn


def is_quantised(layer: object) -> bool:
    """Whether something is a linear layer of bitsandbytes' in 4 bits."""
    return isinstance(layer, nn.Linear) and type(layer).__name__ == "Linear4bit"


def plain_weight(layer: nn.Module) -> Tensor:
    """Dequantise a layer's weight: (outputs, inputs)."""
    weight: Any = layer.weight
    plain: Tensor = importlib.import_module("bitsandbytes.functional").dequantize_4bit(weight.data, weight.quant_state)
    return plain

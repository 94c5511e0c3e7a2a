"""Weights in bitsandbytes' 4 bits: its linear layers, and stacks of experts' matrices."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

BLOCK = 64  # weights that share a scale
SCALES_BLOCK = 256  # scales that share one in turn
Chosen = int | slice | Tensor  # some of a stack's matrices


def _bitsandbytes() -> Any:
    return importlib.import_module("bitsandbytes")


def is_quantised(layer: object) -> bool:
    """Whether something is a linear layer of bitsandbytes' in 4 bits."""
    return isinstance(layer, nn.Linear) and type(layer).__name__ == "Linear4bit"


def plain_weight(layer: nn.Module) -> Tensor:
    """Dequantise a layer's weight: (outputs, inputs)."""
    weight: Any = layer.weight
    plain: Tensor = _bitsandbytes().functional.dequantize_4bit(weight.data, weight.quant_state)
    return plain


def fused_product(layer: nn.Module, x: Tensor) -> Tensor:
    """Multiply by a layer's weight, without its bias. For few rows, a GPU reads the 4 bits and writes no weight."""
    weight: Any = layer.weight
    product: Tensor = _bitsandbytes().matmul_4bit(x, weight.data, weight.quant_state)
    return product


def can_quantise_stack(stack: Tensor) -> bool:
    """Whether no block of weights would lie in two of a stack's matrices."""
    return getattr(stack, "quant_state", stack).shape[1:].numel() % BLOCK == 0


def quantised_stack(stack: Tensor) -> nn.Parameter:
    """Round a stack of matrices to NF4 with double quantisation, one matrix at a time."""
    bitsandbytes = _bitsandbytes()
    functions = bitsandbytes.functional
    parts = [functions.quantize_4bit(matrix.contiguous(), blocksize=BLOCK, quant_type="nf4") for matrix in stack]
    scales = torch.cat([state.absmax for _, state in parts])
    offset = scales.mean()
    rounded, of_scales = functions.quantize_blockwise(scales - offset, blocksize=SCALES_BLOCK)
    state = functions.QuantState(rounded, stack.shape, parts[0][1].code, BLOCK, "nf4", stack.dtype, offset, of_scales)
    packed = torch.cat([numbers for numbers, _ in parts])
    weight: nn.Parameter = bitsandbytes.nn.Params4bit(packed, quant_state=state, quant_type="nf4", bnb_quantized=True)
    vars(weight)["ds_shape"] = stack.shape  # where PEFT looks for the true shape of a weight that is stored otherwise
    return weight


def is_quantised_stack(weight: Tensor) -> bool:
    """Whether a weight comes from `quantised_stack`."""
    return hasattr(weight, "quant_state") and len(weight.quant_state.shape) == 3


def matrices_of(stack: Any) -> Callable[[Chosen], Tensor]:
    """Return what reads some of a stack's matrices. Of a stack in 4 bits, only those are dequantised."""
    if not is_quantised_stack(stack):
        return lambda chosen: stack.detach()[chosen]
    functions = _bitsandbytes().functional
    state = stack.quant_state
    count, *shape = state.shape
    packed = stack.data.view(count, -1)
    scales = (functions.dequantize_blockwise(state.absmax, state.state2) + state.offset).float().view(count, -1)

    def read(chosen: Chosen) -> Tensor:
        numbers = packed[chosen]
        own = scales[chosen].flatten()
        part = functions.QuantState(own, torch.Size([len(own), BLOCK]), state.code, BLOCK, "nf4", state.dtype)
        blocks: Tensor = functions.dequantize_4bit(numbers.reshape(-1, 1), part)
        return blocks.view(*numbers.shape[:-1], *shape)

    return read

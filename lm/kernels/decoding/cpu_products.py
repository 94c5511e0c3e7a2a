"""Multiply a few rows by a linear layer, with the C code for decoding on a CPU."""

from ctypes import CDLL, Structure, byref, c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from litpolicy.runtime.machine import products
from litpolicy.runtime.machine.c_code import address, compiled, fields

SOURCE = Path(__file__).with_name("cpu_step.c")
FEW_ROWS = 64  # with more, arithmetic outweighs reading the weights, and a matrix library is better at that


class Linear(Structure):
    """A linear layer, as the C code declares it."""

    _fields_ = (
        *fields(c_void_p, "weight bias down up"),
        *fields(c_int64, "inputs outputs rank"),
        *fields(c_void_p, "halves"),
    )


def library() -> CDLL:
    """Return the C code, compiled for this CPU."""
    return compiled(SOURCE)


def without_zeros(weight: Tensor) -> Tensor | None:
    """Copy a weight to bf16, if that changes none of its numbers."""
    copy = torch.empty_like(weight, dtype=torch.bfloat16)
    places = c_void_p(address(weight)), c_void_p(copy.data_ptr())
    return copy if library().halve(*places, c_int64(weight.numel()), torch.get_num_threads()) else None


class CompiledProduct:
    """Computes x @ weight.T + bias, for a weight whose inputs are a multiple of `LANES`."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = _by_rows(weight)
        self.bias = bias
        outputs, inputs = weight.shape
        self._layer = Linear(address(self.weight), None if bias is None else address(bias), None, None, inputs, outputs)
        self._product = library().product

    def __call__(self, x: Tensor) -> Tensor:
        """Multiply: (..., inputs) -> (..., outputs)."""
        rows = x.shape[:-1].numel()
        if rows > FEW_ROWS or x.dtype != torch.float32 or x.shape[-1] != self._layer.inputs:
            return products.times(x, self.weight, self.bias)
        x = x.contiguous()
        y = x.new_empty(*x.shape[:-1], self._layer.outputs)
        self._product(byref(self._layer), c_void_p(address(x)), c_void_p(address(y)), rows, torch.get_num_threads())
        return y


def _by_rows(weight: Tensor) -> Tensor:
    """Make a weight contiguous. GPT-2 stores its weights transposed, which torch would copy slowly, on one thread."""
    if weight.is_contiguous() or not weight.T.is_contiguous():
        return weight.contiguous()
    copy = weight.new_empty(weight.shape)
    places = c_void_p(address(weight.T)), c_void_p(address(copy))
    library().transpose(*places, *map(c_int64, weight.T.shape), torch.get_num_threads())
    return copy

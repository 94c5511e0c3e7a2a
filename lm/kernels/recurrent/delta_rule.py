"""The gated delta rule of Qwen3.5 and Qwen3-Next on a CPU, in C. It keeps only its inputs for the backward pass."""

from collections.abc import Sequence
from ctypes import CDLL, Array, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from litpolicy.runtime.machine.c_code import address, compiled

REPLACES = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")  # of transformers' functions
EPSILON = 1e-6


def library() -> CDLL:
    """Return the C code, compiled for this CPU."""
    return compiled(Path(__file__).with_suffix(".c"))


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    **unused: object,
) -> tuple[Tensor, Tensor]:
    """Scan (rows, length, heads, size), with transformers' arguments. Returns the outputs and the last state."""
    dtype = query.dtype
    rows, _, heads, value_size = value.shape
    query, key = query.float(), key.float()
    if use_qk_l2norm_in_kernel:
        query, key = (x * (x.square().sum(-1, keepdim=True) + EPSILON).rsqrt() for x in (query, key))
    if key.shape[2] != heads:
        query, key = (x.repeat_interleave(heads // x.shape[2], 2) for x in (query, key))
    if initial_state is None:
        initial_state = key.new_zeros(rows, heads, key.shape[3], value_size)
    inputs = query * key.shape[3] ** -0.5, key, value, g, beta, initial_state
    output, last = _DeltaRule.apply(*(x.float().contiguous() for x in inputs))  # type: ignore[no-untyped-call]
    return output.to(dtype), last


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        _, _, value, _, _, first = inputs
        results = torch.empty_like(value), torch.empty_like(first)
        library().forward(_shape(inputs), _tensors(inputs, results), torch.get_num_threads())
        ctx.save_for_backward(*inputs)
        return results

    @staticmethod
    def backward(ctx: Any, *of_results: Tensor) -> tuple[Tensor, ...]:
        inputs = ctx.saved_tensors
        given = [gradient.contiguous() for gradient in of_results]
        found = tuple(map(torch.empty_like, inputs))
        tensors = _tensors(inputs, given), _tensors(found, given)  # it does not read the results themselves
        if not library().backward(_shape(inputs), *tensors, torch.get_num_threads()):
            raise torch.OutOfMemoryError
        return found


def _shape(inputs: Sequence[Tensor]) -> Array[c_int64]:
    """Make the C code's `Shape`, once it is sure that every tensor has it."""
    query, key, value, g, beta, first = inputs
    rows, length, heads, key_size = key.shape
    value_size = value.shape[3]
    if not (
        query.shape == key.shape
        and g.shape == beta.shape == value.shape[:3] == (rows, length, heads)
        and first.shape == (rows, heads, key_size, value_size)
    ):
        raise ValueError("its delta rule has inputs of other shapes")
    return (c_int64 * 5)(rows, length, heads, key_size, value_size)


def _tensors(inputs: Sequence[Tensor], results: Sequence[Tensor]) -> Array[c_void_p]:
    """Make the C code's `Tensors`."""
    *by_token, first = inputs
    output, last = results
    return (c_void_p * 8)(*map(address, (*by_token, output, first, last)))

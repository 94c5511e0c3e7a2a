"""Tree attention on an x86 CPU, in C. It reads the tree itself, so it makes no masks and skips other branches."""

from ctypes import CDLL, Array, Structure, byref, c_double, c_int64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from litpolicy.runtime.machine import products
from litpolicy.runtime.machine.c_code import address, compiled_if_possible, fields

NARROWEST = 256  # numbers in all of a token's queries. Below that, a run would not win back the time of compiling.
LARGEST_GROUP = 240  # query heads for one key head, which is the C code's BLOCK_ROWS


class Visibility(NamedTuple):
    """Who sees whom, as `Tree` describes it. `place` says where in the tree each query is."""

    place: Tensor
    reach: Tensor
    end: Tensor
    depth: Tensor
    window: int | None


class _Attention(Structure):
    _fields_ = (
        *fields(c_void_p, "place reach end depth log_sums"),
        *fields(c_int64, "queries length heads key_heads size window shares"),
        *fields(c_double, "scale"),
    )


def library() -> CDLL | None:
    """Return the C code, if this machine can build it."""
    return compiled_if_possible(Path(__file__).with_suffix(".c")) if products.has_wide_vectors() else None


def suits(query: Tensor, key: Tensor) -> bool:
    """Whether the C code is to take these queries and keys, (tokens, heads, size)."""
    _, heads, size = query.shape
    is_known = query.dtype == key.dtype == torch.float32 and heads // key.shape[1] <= LARGEST_GROUP
    return is_known and heads * size >= NARROWEST and library() is not None


class CompiledAttention(torch.autograd.Function):
    """(queries, heads, size) -> the same. Keys and values may have fewer heads."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sees: Visibility, scale: float) -> Tensor:
        """Attend, and keep one number for each query, from which backward computes its weights again."""
        output = torch.empty_like(query)
        log_sums = query.new_empty(query.shape[:2])
        _run(_described(query, key, log_sums, sees, scale), _tensors(query, output, key, value))
        ctx.save_for_backward(query, output, key, value, log_sums)
        ctx.sees = sees
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Compute the gradients. Those of keys and values come in shares, so that no two threads add to one place."""
        query, output, key, value, log_sums = ctx.saved_tensors
        described = _described(query, key, log_sums, ctx.sees, ctx.scale)
        grad = grad.contiguous()
        for_query = torch.empty_like(query)
        for_key, for_value = key.new_zeros(2, described.shares, *key.shape)
        _run(described, _tensors(query, output, key, value), _tensors(for_query, grad, for_key, for_value))
        return for_query, for_key.sum(0), for_value.sum(0), None, None


def _described(query: Tensor, key: Tensor, log_sums: Tensor, sees: Visibility, scale: float) -> _Attention:
    queries, heads, size = query.shape
    length, key_heads, key_size = key.shape
    if queries != len(sees.place) or length != len(sees.end) or key_size != size or heads % key_heads:
        raise ValueError("its attention has inputs of other shapes")
    window = min(sees.window or length, length)
    shares = -(-2 * torch.get_num_threads() // key_heads)  # of each key head's work: at least two for each thread
    addresses = map(address, (sees.place, sees.reach, sees.end, sees.depth, log_sums))
    return _Attention(*addresses, queries, length, heads, key_heads, size, window, shares, scale)


def _tensors(query: Tensor, output: Tensor, key: Tensor, value: Tensor) -> Array[c_void_p]:
    return (c_void_p * 4)(*map(address, (query, output, key, value)))


def _run(described: _Attention, tensors: Array[c_void_p], gradients: Array[c_void_p] | None = None) -> None:
    code = library()
    assert code is not None
    if not code.attention(byref(described), tensors, gradients, torch.get_num_threads()):
        raise torch.OutOfMemoryError

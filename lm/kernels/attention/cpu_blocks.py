"""Tree attention through torch's kernel for a CPU, without keeping each block's gathered keys as autograd would."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from litpolicy.runtime.internals.torch_internals import cpu_attention, cpu_attention_backward


class Block(NamedTuple):
    """Neighbouring queries, and what they attend to."""

    queries: slice
    keys: Tensor  # (keys,): those that any of the queries sees
    bias: Callable[[], Tensor]  # (queries, keys): 0, or -inf where a query does not see a key


class BlockAttention(torch.autograd.Function):
    """(length, heads, size) -> the same. Keys and values may have fewer heads."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], scale: float) -> Tensor:
        """Attend block by block, through the kernel behind `scaled_dot_product_attention`."""
        output = query.new_empty(query.shape)
        sums = []
        for block in blocks:
            found, log_sum = cpu_attention(_inputs(query, key, value, block), block.bias(), scale)
            _grouped(output[block.queries], key).copy_(found)
            sums.append(log_sum)
        ctx.save_for_backward(query, key, value, output, *sums)
        ctx.blocks = blocks
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Gather each block's keys again, and add their gradients back where they came from."""
        query, key, value, output, *sums = ctx.saved_tensors
        for_query = query.new_empty(query.shape)
        totals = [torch.zeros(x.shape) for x in (key, value)]
        for block, log_sum in zip(ctx.blocks, sums, strict=True):
            rows, keys, bias = block
            inputs = _inputs(query, key, value, block)
            found, *parts = cpu_attention_backward(
                _grouped(grad[rows], key), inputs, _grouped(output[rows], key), log_sum, bias(), ctx.scale
            )
            _grouped(for_query[rows], key).copy_(found)
            for total, part in zip(totals, parts, strict=True):
                total.index_add_(0, keys, part.sum(1, dtype=total.dtype).transpose(0, 1))
        return for_query, *totals, None, None


def _grouped(x: Tensor, key: Tensor) -> Tensor:
    """View (queries, heads, size) as (key heads, query heads of each, queries, size)."""
    return torch.unflatten(x, 1, (key.shape[1], -1)).permute(1, 2, 0, 3)


def _inputs(query: Tensor, key: Tensor, value: Tensor, block: Block) -> tuple[Tensor, ...]:
    queries = _grouped(query[block.queries], key)
    seen = (_grouped(x.index_select(0, block.keys), key).expand(-1, queries.shape[1], -1, -1) for x in (key, value))
    return queries, *seen

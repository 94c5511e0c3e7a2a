"""Tree attention on a CPU. Autograd would keep every block's gathered keys, which grows with the length squared."""

from typing import Any

import torch
from torch import Tensor

Block = tuple[slice, Tensor, Tensor]  # its queries, the keys that any of them sees (keys,), and a bias (queries, keys)
_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class BlockAttention(torch.autograd.Function):
    """(length, heads, size) -> the same. Keys and values may have fewer heads."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], scale: float) -> Tensor:
        """Block by block, through the kernel behind `scaled_dot_product_attention`."""
        output = query.new_empty(query.shape)
        sums = []
        for block in blocks:
            found, log_sum = _FORWARD(*_inputs(query, key, value, block), attn_mask=block[2], scale=scale)
            _grouped(output[block[0]], key).copy_(found)
            sums.append(log_sum)
        ctx.save_for_backward(query, key, value, output, *sums)
        ctx.blocks = blocks
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        """Gather each block's keys again, and add their gradients back where they came from."""
        query, key, value, output, *sums = ctx.saved_tensors
        for_query = query.new_empty(query.shape)
        totals = [torch.zeros(x.shape) for x in (key, value)]
        for block, log_sum in zip(ctx.blocks, sums, strict=True):
            rows, keys, bias = block
            arguments = _grouped(grad[rows], key), *_inputs(query, key, value, block), _grouped(output[rows], key)
            found, *parts = _BACKWARD(*arguments, log_sum, 0.0, False, attn_mask=bias, scale=ctx.scale)
            _grouped(for_query[rows], key).copy_(found)
            for total, part in zip(totals, parts, strict=True):
                total.index_add_(0, keys, part.sum(1, dtype=total.dtype).transpose(0, 1))
        return for_query, *totals, None, None


def _grouped(x: Tensor, key: Tensor) -> Tensor:
    """(queries, heads, size) as (key heads, query heads of each, queries, size), without a copy."""
    return torch.unflatten(x, 1, (key.shape[1], -1)).permute(1, 2, 0, 3)


def _inputs(query: Tensor, key: Tensor, value: Tensor, block: Block) -> tuple[Tensor, ...]:
    queries = _grouped(query[block[0]], key)
    seen = (_grouped(x.index_select(0, block[1]), key).expand(-1, queries.shape[1], -1, -1) for x in (key, value))
    return queries, *seen

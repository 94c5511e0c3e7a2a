"""A whole decoding step in Triton kernels, for models in Llama's layout. A block takes twelve launches."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from litpolicy.lm.kernels.attention.decode import DecodingStep, LayerCache
from litpolicy.lm.kernels.fused import add_base_product
from litpolicy.runtime.machine.c_code import UnsuitedError

from .gpu_attention import SMALLEST_TILE, attend, tile
from .gpu_products import JoinedLinears, Keep, Sums, outputs_of
from .layout import HYBRID, LlamaBlock, llama_blocks

ROWS = SMALLEST_TILE  # that one program completes
MOST_COLUMNS = 64


class GpuStep:
    """Decodes from a model's weights where they lie, if they have the dtype. It is good until the model next changes.

    The hidden state stays in fp32 from block to block.
    """

    def __init__(self, model: Any, dtype: torch.dtype, keep: Keep) -> None:
        if model.config.get_text_config().model_type == HYBRID:
            raise UnsuitedError("a hybrid has one only on a CPU")
        self._blocks = [_GpuBlock(block, dtype, keep) for block in llama_blocks(model)]
        self._decoder = model.get_decoder()
        self._dtype = dtype
        size = self._decoder.layers[0].self_attn.head_dim
        if size != 2 * tile(size // 2):
            raise UnsuitedError(f"the size of its heads is no power of two from {2 * SMALLEST_TILE} up")
        self._head = JoinedLinears([model.get_output_embeddings()], dtype, keep)

    def __call__(self, ids: Tensor, positions: Tensor, step: DecodingStep) -> Tensor:
        """Compute the logits after one more token in each row, and store its keys and values."""
        hidden = self._decoder.embed_tokens(ids).float()
        cos, sin = (part[0].contiguous() for part in self._decoder.rotary_emb(hidden, positions[None]))
        for block, cache in zip(self._blocks, step.layers, strict=True):
            block.add_attention(hidden, cos, sin, cache, step)
            block.add_mlp(hidden)
        return self._logits(_normalised(hidden, self._decoder.norm, self._dtype))

    def _logits(self, x: Tensor) -> Tensor:
        head = self._head
        if head.down is None or head.up is None:
            return torch.nn.functional.linear(x, head.weights[0], head.bias)
        return add_base_product(x @ head.down.T @ head.up.T, x, head.weights[0], head.bias)


class _GpuBlock:
    def __init__(self, block: LlamaBlock, dtype: torch.dtype, keep: Keep) -> None:
        self.block = block
        self.dtype = dtype
        self.heads = JoinedLinears([block.query, block.key, block.value], dtype, keep)
        self.output = JoinedLinears([block.output], dtype, keep)
        self.gates = JoinedLinears([block.gate, block.up], dtype, keep)
        self.down = JoinedLinears([block.down], dtype, keep)

    def add_attention(self, hidden: Tensor, cos: Tensor, sin: Tensor, cache: LayerCache, step: DecodingStep) -> None:
        block = self.block
        rows = len(hidden)
        _, key_heads, room, size = cache.own[0].shape
        heads = self.heads.sizes[0] // size
        sums = self.heads(_normalised(hidden, block.attention_norm, self.dtype))
        queries = hidden.new_empty(rows, heads, size, dtype=self.dtype)
        norms = None, None, 0.0
        if block.query_norm is not None:
            norms = block.query_norm.weight, block.key_norm.weight, block.query_norm.variance_epsilon
        _place_heads[heads + 2 * key_heads, triton.cdiv(rows, ROWS)](
            sums, rows, cos, sin, *norms, queries, *cache.own, step.column, room, heads, key_heads, size, ROWS
        )
        _add(hidden, self.output(attend(queries, cache, step, block.scale, None, None).view(rows, -1)))

    def add_mlp(self, hidden: Tensor) -> None:
        rows = len(hidden)
        inner = self.gates.sizes[0]
        sums = self.gates(_normalised(hidden, self.block.mlp_norm, self.dtype))
        gated = hidden.new_empty(rows, inner, dtype=self.dtype)
        columns = math.gcd(inner, MOST_COLUMNS)
        _gate[inner // columns, triton.cdiv(rows, ROWS)](sums, rows, gated, inner, ROWS, columns)
        _add(hidden, self.down(gated))


def _normalised(hidden: Tensor, norm: Any, dtype: torch.dtype) -> Tensor:
    rows, width = hidden.shape
    output = torch.empty_like(hidden, dtype=dtype)
    _rms_norm[(rows,)](hidden, norm.weight, output, norm.variance_epsilon, width, tile(width), num_warps=8)
    return output


def _add(hidden: Tensor, sums: Sums) -> None:
    rows, width = hidden.shape
    columns = math.gcd(width, MOST_COLUMNS // 2)
    _add_outputs[width // columns, triton.cdiv(rows, ROWS)](sums, rows, hidden, ROWS, columns)


@triton.jit
def _rms_norm(hidden, weight, output, epsilon, width: tl.constexpr, width_tile: tl.constexpr):
    index = tl.arange(0, width_tile)
    place = tl.program_id(0) * width + index
    x = tl.load(hidden + place, index < width, 0.0)
    factor = tl.load(weight + index, index < width, 0.0)
    tl.store(output + place, x * tl.rsqrt(tl.sum(x * x, 0) / width + epsilon) * factor, index < width)


@triton.jit(do_not_specialize=["rows", "room"])
def _place_heads(
    sums,
    rows,
    cos,
    sin,
    query_norm,
    key_norm,
    epsilon,
    queries,
    keys,
    values,
    column,
    room,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    size: tl.constexpr,
    row_tile: tl.constexpr,
):
    """Complete one head of the queries, keys or values. Rotate the first two, and put the last two in the cache."""
    head = tl.program_id(0)
    row = tl.minimum(tl.program_id(1) * row_tile + tl.arange(0, row_tile), rows - 1)  # spare ones repeat the last
    index = tl.arange(0, size // 2)
    layer = (head >= heads).to(tl.int32) + (head >= heads + key_heads).to(tl.int32)
    low = outputs_of(sums, rows, row, head * size + index, layer)
    high = outputs_of(sums, rows, row, head * size + size // 2 + index, layer)
    written = tl.load(column + row)
    if layer < 2:
        if query_norm is not None:
            weight = tl.where(layer == 0, query_norm, key_norm)
            scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / size + epsilon)[:, None]
            low *= scale * tl.load(weight + index)[None, :]
            high *= scale * tl.load(weight + size // 2 + index)[None, :]
        angle = row[:, None] * size + index[None, :]
        cosine, sine = tl.load(cos + angle), tl.load(sin + angle)
        low, high = low * cosine - high * sine, high * cosine + low * sine
    if layer == 0:
        _store_halves(queries, row * heads + head, low, high, size)
    elif layer == 1:
        _store_halves(keys, (row * key_heads + head - heads) * room + written, low, high, size)
    else:
        _store_halves(values, (row * key_heads + head - heads - key_heads) * room + written, low, high, size)


@triton.jit
def _store_halves(store, place, low, high, size: tl.constexpr):
    places = store + place[:, None] * size + tl.arange(0, size // 2)[None, :]
    tl.store(places, low)
    tl.store(places + size // 2, high)


@triton.jit(do_not_specialize=["rows"])
def _gate(sums, rows, output, inner: tl.constexpr, row_tile: tl.constexpr, column_tile: tl.constexpr):
    """Compute silu(gate) * up."""
    column = tl.program_id(0) * column_tile + tl.arange(0, column_tile)
    row = tl.program_id(1) * row_tile + tl.arange(0, row_tile)
    gate = outputs_of(sums, rows, row, column, 0)
    up = outputs_of(sums, rows, row, inner + column, 1)
    tl.store(output + row[:, None] * inner + column[None, :], gate * tl.sigmoid(gate) * up, (row < rows)[:, None])


@triton.jit(do_not_specialize=["rows"])
def _add_outputs(sums, rows, hidden, row_tile: tl.constexpr, column_tile: tl.constexpr):
    column = tl.program_id(0) * column_tile + tl.arange(0, column_tile)
    row = tl.program_id(1) * row_tile + tl.arange(0, row_tile)
    places = hidden + row[:, None] * sums.outputs + column[None, :]
    is_row = (row < rows)[:, None]
    tl.store(places, tl.load(places, is_row) + outputs_of(sums, rows, row, column, 0), is_row)

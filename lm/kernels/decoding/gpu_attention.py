"""Decoding's attention as Triton kernels. It reads each key where it lies: in the stem, the rest or the row's own part.

A row's keys are cut into shares, so that few rows still fill the GPU. A second kernel joins the shares' results.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from litpolicy.lm.kernels.attention.decode import DecodingStep, LayerCache
from litpolicy.lm.kernels.attention.static_cache import power_of_two

PROGRAMS = 512  # that keep a large GPU busy
MOST_SHARES = 32
KEYS_AT_ONCE = 32
SMALLEST_TILE = 16  # of a product on the tensor cores
LAUNCH = {"num_warps": 4, "num_stages": 2}


def tile(size: int) -> int:
    """Round a size up to one that a kernel can multiply."""
    return max(SMALLEST_TILE, power_of_two(size))


def attend(
    queries: Tensor, layer: LayerCache, step: DecodingStep, scale: float, window: int | None, cap: float | None
) -> Tensor:
    """Attend to a cache that already holds this step's keys: (rows, heads, size) -> (rows, heads, the values' size)."""
    rows, heads, key_size = queries.shape
    _, key_heads, own_room, value_size = layer.own[1].shape
    shares = min(MOST_SHARES, triton.cdiv(PROGRAMS, rows * key_heads))
    parts = queries.new_empty(rows, heads, shares, value_size, dtype=torch.float32)
    log_sums = parts.new_empty(rows, heads, shares)
    output = layer.own[1].new_empty(rows, heads, value_size)
    group = heads // key_heads
    _attend_to_share[rows, key_heads, shares](
        *(queries.contiguous(), *layer.stem, *layer.rest, *layer.own, parts, log_sums),
        *(step.stem_length, step.prompt_length, step.cell_of_row, step.column),
        *(step.row_of_cell.shape[1], layer.stem[0].shape[1], layer.rest[0].shape[2], own_room),
        *(scale, window, cap, group, key_size, value_size, tile(group), tile(key_size), tile(value_size), KEYS_AT_ONCE),
        **LAUNCH,
    )
    _join_shares[(rows * heads,)](parts, log_sums, output, shares, value_size, tile(value_size), MOST_SHARES)
    return output


@triton.jit(do_not_specialize=["cells", "stem_room", "rest_room", "own_room"])
def _attend_to_share(
    queries,
    stem_keys,
    stem_values,
    rest_keys,
    rest_values,
    own_keys,
    own_values,
    parts,
    log_sums,
    stem_length,
    prompt_length,
    cell_of_row,
    column,
    cells,
    stem_room,
    rest_room,
    own_room,
    scale,
    window: tl.constexpr,
    cap: tl.constexpr,
    group: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    group_tile: tl.constexpr,
    key_tile: tl.constexpr,
    value_tile: tl.constexpr,
    at_once: tl.constexpr,
):
    """Attend from the queries of one row and one key head to one share of their keys, with a running softmax."""
    row, head, share = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    heads, shares = tl.num_programs(1), tl.num_programs(2)
    dtype = own_values.dtype.element_ty

    stem_end = tl.load(stem_length).to(tl.int32)
    prompt_end = tl.load(prompt_length + row).to(tl.int32)
    end = prompt_end + tl.load(column + row).to(tl.int32) + 1
    first = 0 if window is None else tl.maximum(end - window, 0)
    length = tl.cdiv(end - first, shares)
    start = first + share * length
    stop = tl.minimum(start + length, end)

    # Added to a token's position, these give its place in each of the three stores.
    in_stem = head.to(tl.int64) * stem_room
    in_rest = (tl.load(cell_of_row + row) // cells * heads + head) * rest_room - stem_end
    in_own = (row * heads + head).to(tl.int64) * own_room - prompt_end

    member, key_part, value_part = tl.arange(0, group_tile), tl.arange(0, key_tile), tl.arange(0, value_tile)
    query_row = (row * heads + head) * group + member
    is_query = member < group
    is_key_part, is_value_part = (key_part < key_size)[None, :], (value_part < value_size)[None, :]
    query = tl.load(queries + query_row[:, None] * key_size + key_part[None, :], is_query[:, None] & is_key_part, 0.0)

    largest = tl.full([group_tile], -1e30, tl.float32)
    total = tl.zeros([group_tile], tl.float32)
    result = tl.zeros([group_tile, value_tile], tl.float32)
    for offset in range(start, stop, at_once):
        position = offset + tl.arange(0, at_once)
        is_seen, is_stem, is_prompt = position < stop, position < stem_end, position < prompt_end
        place = position + tl.where(is_stem, in_stem, tl.where(is_prompt, in_rest, in_own))
        keys = tl.where(is_stem, stem_keys, tl.where(is_prompt, rest_keys, own_keys)) + place * key_size
        values = tl.where(is_stem, stem_values, tl.where(is_prompt, rest_values, own_values)) + place * value_size
        key = tl.load(keys[:, None] + key_part[None, :], is_seen[:, None] & is_key_part, 0.0)
        value = tl.load(values[:, None] + value_part[None, :], is_seen[:, None] & is_value_part, 0.0)

        scores = tl.dot(query.to(dtype), tl.trans(key.to(dtype)), input_precision="ieee") * scale
        if cap is not None:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)  # tanh
        scores = tl.where(is_seen[None, :], scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp(scores - new_largest[:, None])
        shrink = tl.exp(largest - new_largest)
        total = total * shrink + tl.sum(weights, 1)
        result = tl.dot(weights.to(dtype), value, result * shrink[:, None], input_precision="ieee")
        largest = new_largest

    total = tl.maximum(total, 1e-30)  # a share may have no keys
    part = query_row * shares + share
    places = parts + part[:, None] * value_size + value_part[None, :]
    tl.store(places, result / total[:, None], is_query[:, None] & is_value_part)
    tl.store(log_sums + part, largest + tl.log(total), is_query)


@triton.jit(do_not_specialize=["shares"])
def _join_shares(parts, log_sums, output, shares, size: tl.constexpr, size_tile: tl.constexpr, most: tl.constexpr):
    """Average one query's shares, each by its part of the softmax."""
    query = tl.program_id(0)
    share, index = tl.arange(0, most), tl.arange(0, size_tile)
    part = query * shares + share
    log_sum = tl.load(log_sums + part, share < shares, float("-inf"))
    is_used = (share < shares)[:, None] & (index < size)[None, :]
    results = tl.load(parts + part[:, None] * size + index[None, :], is_used, 0.0)
    weights = tl.exp(log_sum - tl.max(log_sum, 0))
    tl.store(output + query * size + index, tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0), index < size)

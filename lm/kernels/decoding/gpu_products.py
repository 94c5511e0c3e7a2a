"""Multiply a few rows by linear layers that read one input, in one Triton kernel and with the weights where they lie.

The kernel leaves unfinished `Sums` in fp32, among them the narrow products of any adapters. The kernel that comes next
completes them with `outputs_of`. So an adapter costs no launch, and joins its base's sum before that is rounded.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from litpolicy.lm.kernels.fused import is_plain_lora

from .gpu_attention import tile
from .layout import base_of

Keep = Callable[[Tensor, Hashable], Tensor]  # copies a tensor, in the dtype of decoding, to its key's lasting address

COLUMNS = 64  # outputs for each program
MOST_ROWS = 64
DEPTH_BYTES = 256  # of a weight's row, that are read at once
PROGRAMS = 256  # that keep a large GPU's memory busy. The inputs are split until there are as many.
MOST_SPLITS = 8
LAUNCH = {"num_warps": 4, "num_stages": 3}


class Sums(NamedTuple):
    """What a kernel needs to complete the outputs of some layers."""

    parts: Tensor  # (splits, rows, width): the layers' outputs side by side, and then each adapter's narrow product
    up: Tensor | None  # (outputs, rank)
    bias: Tensor | None  # (outputs,)
    outputs: tl.constexpr
    width: tl.constexpr
    splits: tl.constexpr
    rank: tl.constexpr


class JoinedLinears:
    """One to three layers, each plain or with plain LoRA."""

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype, keep: Keep) -> None:
        bases = [base_of(layer) for layer in layers]
        self.weights = [
            base.weight if base.weight.dtype == dtype else keep(base.weight, (base, "cast")) for base in bases
        ]
        self.sizes = [len(weight) for weight in self.weights]
        self.bias = self.down = self.up = None
        if any(base.bias is not None for base in bases):
            biases = [base.weight.new_zeros(len(base.weight)) if base.bias is None else base.bias for base in bases]
            self.bias = keep(torch.cat(biases), (layers[0], "biases"))
        ranks = [layer.r["default"] for layer in layers if is_plain_lora(layer)]
        self.rank = tile(max(ranks)) if ranks else 0
        if ranks:
            downs, ups = zip(*(_factors(layer, self.rank) for layer in layers), strict=True)
            self.down = keep(torch.cat(downs), (layers[0], "downs"))
            self.up = keep(torch.cat(ups), (layers[0], "ups"))

    def __call__(self, x: Tensor) -> Sums:
        """Start the products of some rows, (rows, inputs)."""
        rows, inputs = x.shape
        outputs = sum(self.sizes)
        width = outputs + self.rank * len(self.sizes)
        row_tile = min(MOST_ROWS, tile(rows))
        depth = DEPTH_BYTES // x.itemsize
        blocks = triton.cdiv(width, COLUMNS)
        share = depth * triton.cdiv(inputs, depth * min(MOST_SPLITS, triton.cdiv(PROGRAMS, blocks)))
        splits = triton.cdiv(inputs, share)
        parts = x.new_empty(splits, rows, width, dtype=torch.float32)
        first, second, third = (*self.weights, x, x)[:3]  # what is absent has no columns, and is never read
        second_at, third_at = (*accumulate(self.sizes), outputs)[:2]
        _multiply[triton.cdiv(rows, row_tile), blocks, splits](
            *(x, first, second, third, x if self.down is None else self.down, parts),
            *(rows, inputs, share, second_at, third_at, outputs, width, row_tile, COLUMNS, depth),
            **LAUNCH,
        )
        return Sums(parts, self.up, self.bias, *map(tl.constexpr, (outputs, width, splits, self.rank)))


def _factors(layer: Any, rank: int) -> tuple[Tensor, Tensor]:
    """Return an adapter's two matrices, padded to a rank. Those of a layer without one are 0."""
    if not is_plain_lora(layer):
        outputs, inputs = layer.weight.shape
        return layer.weight.new_zeros(rank, inputs), layer.weight.new_zeros(outputs, rank)
    down = layer.lora_A["default"].weight
    up = layer.lora_B["default"].weight * layer.scaling["default"]
    padding = rank - len(down)
    return (functional.pad(down, (0, 0, 0, padding)), functional.pad(up, (0, padding))) if padding else (down, up)


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x,
    first,
    second,
    third,
    down,
    parts,
    rows,
    inputs,
    share,
    second_at,
    third_at,
    down_at,
    width,
    row_tile: tl.constexpr,
    column_tile: tl.constexpr,
    depth: tl.constexpr,
):
    """Compute one tile of one split. The four matrices are read as if they were stacked."""
    row = tl.program_id(0) * row_tile + tl.arange(0, row_tile)
    column = tl.program_id(1) * column_tile + tl.arange(0, column_tile)
    split = tl.program_id(2)
    read = tl.minimum(column, width - 1)
    weights = tl.where(read < second_at, first + read * inputs, second + (read - second_at) * inputs)
    weights = tl.where(read < third_at, weights, third + (read - third_at) * inputs)
    weights = tl.where(read < down_at, weights, down + (read - down_at) * inputs)
    given = x + tl.minimum(row, rows - 1) * inputs

    sums = tl.zeros([column_tile, row_tile], tl.float32)  # the weights come first, since they have the longer side
    for start in range(split * share, tl.minimum((split + 1) * share, inputs), depth):
        index = start + tl.arange(0, depth)
        weight = tl.load(weights[:, None] + index[None, :], (index < inputs)[None, :], 0.0)
        number = tl.load(given[None, :] + index[:, None], (index < inputs)[:, None], 0.0)
        sums = tl.dot(weight, number, sums, input_precision="ieee")
    places = parts + (split * rows + row)[None, :] * width + column[:, None]
    tl.store(places, sums, (row < rows)[None, :] & (column < width)[:, None])


@triton.jit
def outputs_of(sums, rows, row, column, layer):
    """Complete a tile of the outputs, (row, column) in fp32. All its columns belong to the layer of that number."""
    row = tl.minimum(row, rows - 1)
    result = _over_splits(sums, rows, row, column)
    if sums.rank > 0:
        index = tl.arange(0, sums.rank)
        narrow = _over_splits(sums, rows, row, index + layer * sums.rank + sums.outputs)
        up = tl.load(sums.up + column[None, :] * sums.rank + index[:, None])
        result = tl.dot(narrow.to(up.dtype), up, result, input_precision="ieee")
    if sums.bias is not None:
        result += tl.load(sums.bias + column)[None, :]
    return result


@triton.jit
def _over_splits(sums, rows, row, column):
    places = sums.parts + row[:, None] * sums.width + column[None, :]
    total = tl.load(places)
    for split in tl.static_range(1, sums.splits):
        total += tl.load(places + split * rows * sums.width)
    return total

"""Keys and values for decoding, each stored once, and the attention that reads them.

A row attends to three parts under one softmax: the stem that all prompts share, the rest of its own prompt, and
what it has written so far.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

NAME = "litpolicy_decode"
Pair = tuple[Tensor, Tensor]  # keys, in fp32 because bf16 scores are too coarse, and values


@dataclass
class LayerCache:
    """One attention layer's memory."""

    stem: Pair  # (heads, stem length, size)
    rest: Pair  # (prompts, heads, longest rest, size)
    own: Pair  # (rows, heads, new tokens, size)


@dataclass
class DecodingStep:
    """One decoding step's layout. A prompt's rows meet its keys in a grid of (prompts, rows of the busiest one)."""

    layers: list[LayerCache]
    column: Tensor  # (rows,): where in `own` this step writes
    width: int  # how much of `own` is read
    padded: bool  # whether that goes beyond what any row has written, or the stem's store beyond the stem
    stem_length: Tensor | int  # (1,)
    prompt_length: Tensor  # (rows,)
    cell_of_row: Tensor  # (rows,)
    row_of_cell: Tensor  # (prompts, cells); an unused cell names any row
    states: list[Tensor] = field(default_factory=list)  # for each call of a recurrent layer's, (rows, …)
    kernel: Callable[..., Tensor] | None = None  # attends in place of the code below, once the keys are stored
    calls: int = 0
    state_calls: int = 0
    _hidden: dict[int | None, Tensor] = field(default_factory=dict)

    @cached_property
    def rows(self) -> Tensor:
        """The rows' numbers."""
        return torch.arange(len(self.column), device=self.column.device)

    def take_state(self) -> Tensor:
        """Return the state that the next convolution or scan goes on from."""
        return self.states[self.state_calls]

    def put_state(self, state: Tensor) -> None:
        """Keep the state that it ends with."""
        self.states[self.state_calls] = state
        self.state_calls += 1

    def hidden(self, window: int | None) -> Tensor:
        """Mask padding, what is not yet written, and what has left the window: (rows, 1, 1, keys)."""
        if window not in self._hidden:
            layer = self.layers[0]
            length = self.prompt_length[:, None]
            column = self.column[:, None]
            stem = torch.arange(layer.stem[0].shape[1], device=length.device).expand(len(length), -1)
            rest = self.stem_length + torch.arange(layer.rest[0].shape[2], device=length.device).expand(len(length), -1)
            written = torch.arange(self.width, device=length.device).expand(len(length), -1)
            hidden = torch.cat([stem >= self.stem_length, rest >= length, written > column], 1)
            if window is not None:
                position = torch.cat([stem, rest, length + written], 1)
                hidden |= length + column - position >= window
            self._hidden[window] = hidden[:, None, None]
        return self._hidden[window]


def grid(owners: Mapping[int, int], rows: int, prompts: int, cells: int) -> tuple[list[int], list[int]]:
    """Compute a step's `cell_of_row` and, flattened, its `row_of_cell`, given the number of each used row's prompt."""
    cell_of_row = [0] * rows
    row_of_cell = [0] * (prompts * cells)
    used = Counter[int]()
    for row, prompt in owners.items():
        cell_of_row[row] = prompt * cells + used[prompt]
        row_of_cell[cell_of_row[row]] = row
        used[prompt] += 1
    return cell_of_row, row_of_cell


def decode_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    step: DecodingStep,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """Store a step's keys and values, and attend to the cache: (rows, heads, 1, size) -> (rows, 1, heads, size)."""
    layer = step.layers[step.calls]
    (rows, heads, _, size) = key.shape
    step.calls += 1
    for store, new in zip(layer.own, (key, value), strict=True):
        store[step.rows, :, step.column] = new[:, :, 0].to(store.dtype)
    scale = size**-0.5 if scaling is None else scaling
    if step.kernel is not None:
        return step.kernel(query[:, :, 0], layer, step, scale, sliding_window, softcap)[:, None], None
    with torch.autocast(query.device.type, enabled=False):
        queries = query.float().reshape(rows, heads, -1, size) * scale
        keys, values = (store[:rows, :, : step.width] for store in layer.own)
        has_rest = layer.rest[0].numel() > 0  # one prompt is all stem
        rest = [_by_rest(queries, layer.rest[0].mT, step)] if has_rest else []
        parts = [_by_stem(queries, layer.stem[0].mT), *rest, queries @ keys.mT]
        scores = torch.cat(parts, -1)  # (rows, key heads, query heads of each, keys)
        if softcap is not None:
            scores = (scores / softcap).tanh() * softcap
        if has_rest or step.padded or sliding_window is not None:
            scores.masked_fill_(step.hidden(sliding_window), -torch.inf)
        weights = scores.softmax(-1).to(values.dtype).split_with_sizes([part.shape[-1] for part in parts], -1)
        output = (weights[-1] @ values).add_(_by_stem(weights[0], layer.stem[1]))
        if has_rest:
            output += _by_rest(weights[1], layer.rest[1], step)
    return output.reshape(rows, 1, -1, output.shape[-1]), None


def _by_stem(left: Tensor, right: Tensor) -> Tensor:
    """Multiply (rows, heads, r, a) by (heads, a, b), in one product for all rows."""
    rows, heads, repeats, _ = left.shape
    return left.transpose(0, 1).flatten(1, 2).bmm(right).view(heads, rows, repeats, right.shape[-1]).transpose(0, 1)


def _by_rest(left: Tensor, right: Tensor, step: DecodingStep) -> Tensor:
    """Multiply (rows, heads, r, a) by (prompts, heads, a, b), in one product for each prompt's rows."""
    grid = left[step.row_of_cell].transpose(1, 2)  # (prompts, heads, cells, r, a)
    product: Tensor = (grid.flatten(2, 3) @ right).unflatten(2, grid.shape[2:4])
    return product.transpose(1, 2).flatten(0, 1)[step.cell_of_row]

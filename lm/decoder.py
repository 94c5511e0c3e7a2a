"""Prefill a set of prompts once, then decode with one row for each distinct sequence."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from . import cache
from .engine import Engine
from .graphs import Replay
from .packing import Tokens, shared_length, tree_passes

FEWEST_STATIC_ROWS = 8


class Decoder:
    """`prefill`, then `step` for each new token. Both return logits: (rows, vocabulary).

    With `engine.static_decoding` every tensor's shape is fixed but for a few row counts, so that on CUDA a step can
    be replayed as a graph.

    Args:
        prompts: Distinct and sorted.
        counts: The most rows that each prompt may branch into.
        new_tokens: The most steps.
    """

    def __init__(self, engine: Engine, prompts: Sequence[tuple[int, ...]], counts: list[int], new_tokens: int) -> None:
        self.engine, self.prompts, self.counts, self.new_tokens = engine, prompts, counts, new_tokens
        self.layers: list[cache.Layer] = []
        self.lengths = torch.tensor([len(prompt) for prompt in prompts], device=engine.device)
        self._slots = list(range(len(prompts)))  # where in the cache each row is
        self._prompt_of = list(range(len(prompts)))
        self._column, self._graphs = 0, dict[int, Callable[[Tensor], Tensor]]()

    def prefill(self, budget: int) -> Tensor:
        """Run the prompts as prefix trees, and keep their keys and values. There is one row for each prompt."""
        engine, stem = self.engine, shared_length(self.prompts[0], self.prompts[-1])
        longest, logits, rests = max(map(len, self.prompts)), [], []
        for work in tree_passes({index: Tokens.of(prompt, [0]) for index, prompt in enumerate(self.prompts)}, budget):
            tree, last = engine.tree(work), work.predictor.to(engine.device)
            tree.kept = []
            with engine.intercepting_head(partial(torch.index_select, dim=1, index=last)):
                logits.append(engine.forward(work, tree).logits[0])
            index = torch.arange(len(tree.end), device=engine.device)
            off_path = (index > last[:, None]) | (tree.end <= last[:, None])
            # A prompt's own tokens come first, in order. What follows them is padding, and never seen.
            paths = off_path.int().argsort(stable=True)[:, index.new_tensor(range(longest)).clamp(max=len(index) - 1)]
            stems = [(keys[0][:, paths[0, :stem]].float(), values[0][:, paths[0, :stem]]) for keys, values in tree.kept]
            rests.append([[part[0][:, paths[:, stem:]].transpose(0, 1) for part in pair] for pair in tree.kept])
        for shared, pieces in zip(stems, zip(*rests, strict=True), strict=True):
            keys, values = (torch.cat(parts).contiguous() for parts in zip(*pieces, strict=True))
            self.layers.append(cache.Layer(shared, (keys.float(), values), (self._room(shared[0]), self._room(values))))
        return torch.cat(logits)

    def step(self, parents: list[int], tokens: list[int]) -> Tensor:
        """Row i continues the last call's row `parents[i]` with `tokens[i]`. So rows branch, and finished ones go."""
        static, count = self.engine.static_decoding, len(parents)
        self._move(parents)
        if not static:
            self._forget_finished_prompts()
        rows = min(sum(self.counts), max(FEWEST_STATIC_ROWS, 1 << (count - 1).bit_length())) if static else count
        cells = max(self.counts) if static else max(Counter(self._prompt_of).values())
        # Rows beyond the count are padding. They copy the first, and nothing reads their results.
        ids, owners, cell_of_row = [tokens[0]] * rows, [self._prompt_of[0]] * rows, [0] * rows
        row_of_cell, used = [0] * (len(self.lengths) * cells), Counter[int]()
        for slot, token, prompt in zip(self._slots, tokens, self._prompt_of, strict=True):
            ids[slot], owners[slot], cell_of_row[slot] = token, prompt, prompt * cells + used[prompt]
            row_of_cell[cell_of_row[slot]] = slot
            used[prompt] += 1
        inputs = torch.tensor([self._column, *ids, *owners, *cell_of_row, *row_of_cell], device=self.engine.device)
        self._column += 1
        forward: Callable[[Tensor], Tensor] = partial(self._forward, rows, self.new_tokens if static else self._column)
        if static and inputs.is_cuda:
            forward = self._graphs.setdefault(rows, Replay(forward))
        return forward(inputs)[self._slots]

    def close(self) -> None:
        """Free the cache now: the graphs refer back to this object, so Python would be slow to."""
        self.layers.clear()
        self._graphs.clear()

    def _forward(self, rows: int, width: int, inputs: Tensor) -> Tensor:
        column, ids, owners, cell_of_row, row_of_cell = inputs.tensor_split([1, 1 + rows, 1 + 2 * rows, 1 + 3 * rows])
        lengths = self.lengths[owners]
        cells = row_of_cell.view(len(self.lengths), -1)
        step = cache.Step(self.layers, column, width, self.engine.static_decoding, lengths, cell_of_row, cells)
        return self.engine.decode(ids, lengths + column, step)

    def _room(self, like: Tensor) -> Tensor:
        shape = sum(self.counts), like.shape[-3], self.new_tokens, like.shape[-1]
        return like.new_zeros(shape) if self.engine.static_decoding else like.new_empty(shape)

    def _move(self, parents: list[int]) -> None:
        """Keep the rows in the first slots of the cache, copying as few as possible."""
        sources, heirs = [self._slots[parent] for parent in parents], dict[int, int]()
        for row, slot in enumerate(sources):
            heirs.setdefault(slot, row)
        free = (slot for slot in range(len(parents)) if slot not in heirs)
        self._slots = [
            slot if heirs[slot] == row and slot < len(parents) else next(free) for row, slot in enumerate(sources)
        ]
        self._prompt_of = [self._prompt_of[parent] for parent in parents]
        moves = [pair for pair in zip(sources, self._slots, strict=True) if pair[0] != pair[1]]
        if moves and self._column:
            old, new = torch.tensor(moves, device=self.engine.device).T
            for store in (store for layer in self.layers for store in layer.own):
                store[new, :, : self._column] = store[old, :, : self._column]

    def _forget_finished_prompts(self) -> None:
        live = sorted(set(self._prompt_of))
        if 2 * len(live) <= len(self.lengths):
            self.lengths, self._prompt_of = self.lengths[live], [live.index(prompt) for prompt in self._prompt_of]
            for layer in self.layers:
                layer.rest = layer.rest[0][live], layer.rest[1][live]

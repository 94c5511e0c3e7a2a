"""Decode with one row for each distinct sequence: the least arithmetic, which is what counts on a CPU."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from litpolicy.lm.engine import Engine
from litpolicy.lm.kernels.attention.decode import DecodingStep, LayerCache, Pair, grid

from .prefill import prefill, stem_length
from .prefix_cache import PrefixCache


class Decoder:
    """`prefill`, then `step` for each new token. Both return logits: (rows, vocabulary).

    Args:
        prompts: Distinct and sorted.
        counts: The most rows that each prompt may branch into.
        new_tokens: The most steps.
    """

    def __init__(self, engine: Engine, prompts: Sequence[tuple[int, ...]], counts: list[int], new_tokens: int) -> None:
        self.engine = engine
        self.prompts = prompts
        self.counts = counts
        self.new_tokens = new_tokens
        self.layers: list[LayerCache] = []
        self.states: list[Tensor] = []  # of recurrent layers, for each slot
        self.lengths = torch.tensor([len(prompt) for prompt in prompts], device=engine.device)
        self._stem = stem_length(prompts)
        self._slots = list(range(len(prompts)))  # where in the cache each row is
        self._prompt_of = list(range(len(prompts)))
        self._column = 0

    def prefill(self, budget: int, cache: PrefixCache | None = None) -> Tensor:
        """Run the prompts, and keep their keys and values. There is one row for each prompt."""
        found = prefill(self.engine, self.prompts, budget, cache)
        for stem, rest in zip(found.stems, found.rests, strict=True):
            self.layers.append(LayerCache(stem, rest, (self._room(stem[0]), self._room(stem[1]))))
        self.states = found.states
        return found.logits

    def step(self, parents: list[int], tokens: list[int]) -> Tensor:
        """Continue the last call's row `parents[i]` with `tokens[i]`, as row i. Rows may branch, or end."""
        self._move(parents)
        self._forget_finished_prompts()
        rows = len(parents)
        ids = [0] * rows
        owners = [0] * rows
        for slot, token, prompt in zip(self._slots, tokens, self._prompt_of, strict=True):
            ids[slot] = token
            owners[slot] = prompt
        cell_of_row, row_of_cell = grid(owners, len(self.lengths), max(Counter(owners).values()))
        inputs = torch.tensor([self._column, *ids, *owners, *cell_of_row, *row_of_cell], device=self.engine.device)
        self._column += 1
        return self._forward(rows, inputs)[self._slots]

    def written(self, row: int) -> list[Pair]:
        """View each layer's keys and values of what a row has been fed since its prompt: (heads, steps, size)."""
        place = self._slots[row], slice(None), slice(self._column)
        return [(layer.own[0][place], layer.own[1][place]) for layer in self.layers]

    def close(self) -> None:
        """Free the cache."""
        self.layers.clear()
        self.states.clear()

    def _forward(self, rows: int, inputs: Tensor) -> Tensor:
        column, ids, owners, cell_of_row, row_of_cell = inputs.tensor_split([1, 1 + rows, 1 + 2 * rows, 1 + 3 * rows])
        lengths = self.lengths[owners]
        cells = row_of_cell.view(len(self.lengths), -1)
        step = DecodingStep(
            self.layers, column, self._column, False, self._stem, lengths, cell_of_row, cells, self.states
        )
        return self.engine.decode(ids, lengths + column, step)

    def _room(self, like: Tensor) -> Tensor:
        return like.new_empty(sum(self.counts), like.shape[-3], self.new_tokens, like.shape[-1])

    def _move(self, parents: list[int]) -> None:
        """Keep the rows in the first slots of the cache, copying as few as possible."""
        sources = [self._slots[parent] for parent in parents]
        first_child: dict[int, int] = {}  # the row that takes over each parent's slot
        for row, slot in enumerate(sources):
            first_child.setdefault(slot, row)
        free = (slot for slot in range(len(parents)) if slot not in first_child)
        self._slots = []
        for row, slot in enumerate(sources):
            stays = first_child[slot] == row and slot < len(parents)
            self._slots.append(slot if stays else next(free))
        self._prompt_of = [self._prompt_of[parent] for parent in parents]
        moves = [pair for pair in zip(sources, self._slots, strict=True) if pair[0] != pair[1]]
        if self.states and (moves or len(parents) < len(self.states[0])):
            by_slot = [source for _, source in sorted(zip(self._slots, sources, strict=True))]
            index = torch.tensor(by_slot, device=self.engine.device)
            for number, state in enumerate(self.states):
                self.states[number] = state[index]
        if moves and self._column:
            old, new = torch.tensor(moves, device=self.engine.device).T
            for layer in self.layers:
                for store in layer.own:
                    store[new, :, : self._column] = store[old, :, : self._column]

    def _forget_finished_prompts(self) -> None:
        live = sorted(set(self._prompt_of))
        if 2 * len(live) <= len(self.lengths):
            self.lengths = self.lengths[live]
            self._prompt_of = [live.index(prompt) for prompt in self._prompt_of]
            for layer in self.layers:
                layer.rest = layer.rest[0][live], layer.rest[1][live]

"""Decode with one row for each distinct sequence: the least arithmetic, which is what counts on a CPU."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from litpolicy.lm.engine import Engine
from litpolicy.lm.kernels.attention.decode import DecodingStep, LayerCache, grid
from litpolicy.lm.sampling.drafts import Draft
from litpolicy.lm.sampling.prefill import Prefilled
from litpolicy.lm.sampling.prefix_cache import PrefixCache

from .base import Decoder, PromptParts

CLEARED_AT_ONCE = 16  # columns


class SharedRowDecoder(Decoder):
    """Drafts that start together from one prompt share a row for as long as they agree."""

    def __init__(
        self, engine: Engine, new_tokens: int, capacity: int, budget: int, history: PrefixCache | None = None
    ) -> None:
        super().__init__(engine, new_tokens, capacity, budget, history)
        self._states: list[Tensor] = []  # for each convolution and scan, (rows, …)
        self._first_states: dict[Draft, list[Tensor]] = {}  # those after its prompt, until a draft gets a row
        self._rows = 0  # that the cache has room for
        self._cleared = 0  # columns. Attention multiplies even what it hides, by 0, so that must be a number.

    def size(self, rows: int, prompts: int, stem: int, longest: int) -> int:
        """Count the tokens that it holds for so many rows, and prompts of up to `longest` tokens that share `stem`."""
        return stem + prompts * (longest - stem) + rows * self.new_tokens

    def admit(self, drafts: Sequence[Draft], rows: int) -> tuple[Tensor, dict[Draft, int]]:
        """Free what finished drafts have left, before the new prompts take their memory."""
        self._forget_finished_prompts()
        if not self._prompts:
            self._cleared = 0
            self._resize(0)
        return super().admit(drafts, rows)

    def step(self, drafts: list[Draft]) -> tuple[Tensor, dict[Draft, int]]:
        """Feed each draft's newest token. Returns logits, and each draft's row."""
        self._forget_finished_prompts()
        alike: dict[tuple[int | None, int, int], list[Draft]] = {}
        for draft in drafts:
            alike.setdefault((self._row_of.get(draft), self._prompt_of[draft], draft.ids[-1]), []).append(draft)
        parents = [parent for parent, _, _ in alike]
        groups = list(alike.values())
        places = self._place(parents, len(groups), max(draft.column for draft in drafts))
        self._row_of = {draft: row for row, group in zip(places, groups, strict=True) for draft in group}
        for row, group in zip(places, groups, strict=True):
            self._start_states(row, group)
        by_row = {row: draft for draft, row in self._row_of.items()}
        return self._forward([by_row[row] for row in range(len(by_row))]), self._row_of

    def states_of(self, draft: Draft) -> list[Tensor]:
        """View the state of each convolution and scan after what a draft has been fed."""
        return [state[self._row_of[draft]] for state in self._states]

    def close(self) -> None:
        """Free the cache and the states."""
        super().close()
        self._states = []
        self._first_states = {}

    def _forward(self, drafts: list[Draft]) -> Tensor:
        """Run one step on a draft of each row."""
        rows = len(drafts)
        columns = [draft.column for draft in drafts]
        width = max(columns) + 1
        self._clear(width)
        owners = {row: self._prompt_of[draft] for row, draft in enumerate(drafts)}
        cell_of_row, row_of_cell = grid(owners, rows, len(self._prompts), max(Counter(owners.values()).values()))
        numbers = [draft.ids[-1] for draft in drafts] + [len(draft.prompt) for draft in drafts]
        numbers += [draft.first_position for draft in drafts]
        inputs = torch.tensor(numbers + columns + cell_of_row + row_of_cell, device=self.device)
        ids, lengths, first_position, column, cell, cells = inputs.split([rows] * 5 + [len(row_of_cell)])
        cells = cells.view(len(self._prompts), -1)
        is_padded = min(columns) + 1 < width
        step = DecodingStep(self.layers, column, width, is_padded, len(self._stem), lengths, cell, cells, self._states)
        return self.engine.decode(ids, first_position + column, step)

    def _store(self, parts: PromptParts, found: Prefilled, row_of: dict[Draft, int], rows: int) -> None:
        for number, (stem, rest) in enumerate(parts):
            if number == len(self.layers):
                self.layers.append(LayerCache(stem, rest, (self._room(stem[0], 0), self._room(stem[1], 0))))
            self.layers[number].stem = stem
            self.layers[number].rest = rest
        size = self.size(self._rows, len(self._prompts), len(self._stem), max(map(len, self._prompts)))
        if rows > self._rows or size > self.capacity:
            self._resize(rows)
        if found.states:
            self.engine.state_bytes = sum(state[0].nbytes for state in found.states)
            own = [[state[row].clone() for state in found.states] for row in range(len(found.logits))]
            waiting = {draft: states for draft, states in self._first_states.items() if not draft.is_finished}
            self._first_states = waiting | {draft: own[row] for draft, row in row_of.items()}
            self._states = self._states or [state[None] for state in own[0]]

    def _room(self, like: Tensor, rows: int) -> Tensor:
        return like.new_empty(rows, like.shape[-3], self.new_tokens, like.shape[-1])

    def _resize(self, rows: int) -> None:
        for layer in self.layers:
            resized = self._room(layer.own[0], rows), self._room(layer.own[1], rows)
            for new, old in zip(resized, layer.own, strict=True):
                new[: len(old), :, : self._cleared] = old[:rows, :, : self._cleared]
                new[len(old) :, :, : self._cleared] = 0
            layer.own = resized
        self._rows = rows

    def _clear(self, width: int) -> None:
        """Zero the columns as they come into use. Those that no answer reaches then take no memory."""
        if width > self._cleared:
            for layer in self.layers:
                for store in layer.own:
                    store[:, :, self._cleared : width + CLEARED_AT_ONCE] = 0
            self._cleared = width + CLEARED_AT_ONCE

    def _place(self, parents: Sequence[int | None], rows: int, columns: int) -> list[int]:
        """Move the recurrent layers' states with their rows."""
        places = super()._place(parents, rows, columns)
        if self._states and places:
            source_of = dict(zip(places, parents, strict=True))
            sources = [source_of.get(row) for row in range(max(places) + 1)]
            if sources != list(range(len(self._states[0]))):
                index = torch.tensor([source or 0 for source in sources], device=self.device)
                for number, state in enumerate(self._states):
                    self._states[number] = state[index]
        return places

    def _start_states(self, row: int, drafts: list[Draft]) -> None:
        """If these drafts have just got their row, give it the states that their prompt ends with."""
        if drafts[0] in self._first_states:
            first, *_ = [self._first_states.pop(draft) for draft in drafts]
            for state, own in zip(self._states, first, strict=True):
                state[row] = own

    def _forget_finished_prompts(self) -> None:
        """Attention reads every prompt's rest, so drop those that are out of use once they are half of them."""
        used = self._numbers_in_use()
        if 2 * len(used) <= len(self._prompts):
            self._prompts = [self._prompts[number] for number in used]
            self._prompt_of = {
                draft: used.index(number) for draft, number in self._prompt_of.items() if not draft.is_finished
            }
            for layer in self.layers:
                layer.rest = layer.rest[0][used], layer.rest[1][used]

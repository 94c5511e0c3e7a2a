"""Decode in a few fixed shapes, without waiting for the device: on a GPU, launches and waits are what counts."""

from collections import Counter
from dataclasses import astuple, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from litpolicy.errors import brief
from litpolicy.lm.kernels.attention.decode import DecodingStep, grid
from litpolicy.lm.kernels.attention.static_cache import Shape, power_of_two
from litpolicy.lm.sampling.drafts import GREEDY, Draft, TokenChooser, on_device
from litpolicy.lm.sampling.draws import draw
from litpolicy.lm.sampling.prefill import Prefilled
from litpolicy.runtime.machine.memory import is_out_of_memory

from .base import Decoder, PromptParts

FEWEST_ROWS = 8  # a step on fewer would take as long
STEPS_PER_READ = 4  # each read waits for the device, and a finished answer runs on for the rest of these steps
PLANNED_STEPS = 16 * STEPS_PER_READ  # whose uniform numbers go to the device at once
REPLAY_TOLERANCE = 0.05  # a replay runs the same kernels, but some add up in an order of their own


class StaticDecoder(Decoder):
    """Tokens are drawn and fed back on the device. The host reads them now and then, to find the answers' ends.

    Each draft has a row of its own, and the rows are padded to a power of two. With `engine.replays`, a step of each
    shape is captured as a CUDA graph once, and replayed for the rest of the run.
    """

    _shape = Shape(0, 0, 0, 0, 0)
    _planned: tuple[Draft, ...] = ()  # the drafts that the layout on the device is for
    _steps = 0  # since that was sent
    _uniforms: Tensor  # (rows, PLANNED_STEPS)

    def size(self, rows: int, prompts: int, stem: int, longest: int) -> int:
        """Count the tokens that it holds for so many rows, and prompts of up to `longest` tokens that share `stem`."""
        return Shape.holding(rows, prompts, stem, longest, self.new_tokens).tokens

    def step(self, drafts: list[Draft]) -> tuple[Tensor, dict[Draft, int]]:
        """Feed each draft's newest token. Returns logits, which the next step overwrites, and each draft's row."""
        self._lay_out(drafts)
        return self._next_logits(), self._row_of

    def advance(self, drafts: list[Draft], chooser: TokenChooser) -> None:
        """Add a few tokens to each of these unfinished drafts."""
        most = STEPS_PER_READ if chooser.rules.grammar is None else 1  # a mask depends on the token before
        steps = min(most, max(draft.limit - len(draft.ids) for draft in drafts))
        if tuple(drafts) != self._planned or self._steps + steps > PLANNED_STEPS:
            self._lay_out(drafts)
        unread = []
        for step in range(self._steps, self._steps + steps):
            logits = chooser.masked(self._next_logits(), self._by_row)
            tokens, log_probs, entropy = draw(logits, self._uniforms[:, step, None], chooser.sampling)
            self._ids = tokens[:, 0]
            unread.append(torch.stack([self._ids.float(), log_probs[:, 0], entropy], 1))
        for drawn in torch.stack(unread).tolist():
            for draft, row in self._row_of.items():
                token, log_prob, row_entropy = drawn[row]
                if not draft.is_finished:
                    chooser.append(draft, int(token), log_prob, row_entropy)

    def _store(self, parts: PromptParts, found: Prefilled, row_of: dict[Draft, int], rows: int) -> None:
        longest = max(map(len, self._prompts))
        needed = Shape.holding(rows, len(self._prompts), len(self._stem), longest, self.new_tokens)
        # A shape that only grows is met again and again, and so is its graph.
        grown = Shape(*map(max, astuple(needed), astuple(self._shape)))
        self._shape = grown if grown.tokens <= self.capacity else needed
        self._cells = power_of_two(min(rows, max(Counter(self._prompt_of.values()).values())))
        self._planned = ()
        memory = self.engine.static_cache
        memory.reserve(max(self.capacity, self._shape.tokens), found.stems, found.logits, self._model_state())
        self.layers = memory.layers(self._shape)
        for layer, (stem, rest) in zip(self.layers, parts, strict=True):
            for place, part in zip((*layer.stem, *layer.rest), (*stem, *rest), strict=True):
                place[tuple(map(slice, part.shape))] = part

    def _model_state(self) -> tuple[object, ...]:
        model = self.engine.model
        tensors = chain(model.parameters(), model.buffers(), self.engine.static_cache.weights.values())
        return self.device, torch.is_autocast_enabled(self.device.type), *(tensor.data_ptr() for tensor in tensors)

    def _lay_out(self, drafts: list[Draft]) -> None:
        """Send all that varies within a shape to the device. A free row copies the first draft, and is never read."""
        rows = min(self._shape.rows, power_of_two(max(len(drafts), FEWEST_ROWS)))
        parents = [self._row_of.get(draft) for draft in drafts]
        places = self._place(parents, rows, max(draft.column for draft in drafts))
        self._row_of = dict(zip(drafts, places, strict=True))
        self._by_row = by_row = [drafts[0]] * rows
        points = np.full((rows, PLANNED_STEPS), GREEDY)
        for draft, row in self._row_of.items():
            by_row[row] = draft
            own = draft.uniforms[len(draft.ids) :][:PLANNED_STEPS]
            points[row, : len(own)] = own
        owners = {row: self._prompt_of[draft] for draft, row in self._row_of.items()}
        cell_of_row, row_of_cell = grid(owners, rows, self._shape.prompts, self._cells)
        numbers = [draft.ids[-1] for draft in by_row] + [0, len(self._stem)]
        numbers += [len(draft.prompt) for draft in by_row] + [draft.first_position for draft in by_row]
        numbers += [draft.column for draft in by_row] + [draft.limit - 1 for draft in by_row]
        numbers += cell_of_row + row_of_cell
        self._ids, self._layout = torch.tensor(numbers, device=self.device).split([rows, len(numbers) - rows])
        self._uniforms = on_device(points, self.device)
        self._planned = tuple(drafts)
        self._steps = 0

    def _next_logits(self) -> Tensor:
        logits = self._replay() if self.engine.replays else self._forward(self._ids, self._layout)
        self._steps += 1
        self._layout[:1] += 1
        return logits

    def _forward(self, ids: Tensor, layout: Tensor) -> Tensor:
        shape = self._shape
        sizes = [1, 1, *[len(ids)] * 5, shape.prompts * self._cells]
        steps, stem, lengths, first_position, first_column, last_column, cell_of_row, row_of_cell = layout.split(sizes)
        column = torch.minimum(first_column + steps, last_column)  # a finished answer that is stepped on stays there
        cells = row_of_cell.view(shape.prompts, self._cells)
        step = DecodingStep(self.layers, column, shape.new_tokens, True, stem, lengths, cell_of_row, cells)
        if self.engine.uses_triton:
            from litpolicy.lm.kernels.decoding.gpu_attention import attend

            step.kernel = attend
        logits = self.engine.decode(ids, first_position + column, step)
        return self.engine.static_cache.logits[: len(ids)].copy_(logits)

    def _replay(self) -> Tensor:
        """Replay this shape's graph. A shape's first replay is compared with the plain step."""
        graphs = self.engine.static_cache.graphs
        key = replace(self._shape, rows=len(self._ids)), self._cells
        try:
            if key in graphs:
                return graphs.replay(key, self._ids, self._layout)
            expected = graphs.capture(key, self._forward, self._ids, self._layout).float()
            self.engine.static_cache.logits.zero_()
            logits = graphs.replay(key, self._ids, self._layout)
            if not (logits - expected).norm() > REPLAY_TOLERANCE * expected.norm():  # NaN is the sampler's to report
                return logits
            problem = "a replay gives other logits"
        except Exception as error:  # whatever the driver makes of this model at this size
            problem = "they do not fit in memory" if is_out_of_memory(error) else brief(error, 100)
        logits = self._forward(self._ids, self._layout)  # if this fails too, the graph was not to blame
        self.engine.disable("replays", problem)
        return logits

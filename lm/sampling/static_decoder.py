"""Decode in a few fixed shapes, without waiting for the device: on a GPU, launches and waits are what counts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from litpolicy.lm.engine import Engine
from litpolicy.lm.kernels.attention.decode import DecodingStep, Pair, grid
from litpolicy.lm.kernels.attention.static_cache import Shape, power_of_two
from litpolicy.runtime.machine.memory import is_out_of_memory

from .prefill import prefill, stem_length
from .prefix_cache import PrefixCache

FEWEST_ROWS = 8  # a step on fewer would take as long
REPLAY_TOLERANCE = 0.05  # a replay runs the same kernels, but some add up in an order of their own


class StaticDecoder:
    """`prefill`, then `step` for each new token. Both return logits, (answers, vocabulary), and stay on the device.

    Each answer has a row of its own, and the rows are padded to a power of two. With `engine.replays`, a step of each
    shape is captured as a CUDA graph once, and replayed for the rest of the run.

    Args:
        prompts: Distinct and sorted.
        owners: The number of each answer's prompt.
        new_tokens: The most steps.
        last_position: No answer needs a later one. A finished answer may be stepped on, and then stays there.
    """

    def __init__(
        self, engine: Engine, prompts: Sequence[tuple[int, ...]], owners: list[int], new_tokens: int, last_position: int
    ) -> None:
        self.engine = engine
        self.prompts = prompts
        self._owners = owners
        self._last_position = last_position
        self._stem = stem_length(prompts)
        self._shape = Shape.holding(len(owners), len(prompts), self._stem, max(map(len, prompts)), new_tokens)
        self._cells = power_of_two(max(Counter(owners).values()))
        self._column = 0

    def prefill(self, budget: int, capacity: int = 0, cache: PrefixCache | None = None) -> Tensor:
        """Run the prompts into the engine's static cache, which is made for at least `capacity` tokens."""
        found = prefill(self.engine, self.prompts, budget, cache)
        memory = self.engine.static_cache
        memory.reserve(max(capacity, self._shape.tokens), found.stems, found.logits, self._model_state())
        for layer, stem, rest in zip(memory.layers(self._shape), found.stems, found.rests, strict=True):
            for place, part in zip((*layer.stem, *layer.rest), (*stem, *rest), strict=True):
                place[tuple(map(slice, part.shape))] = part
        self._lay_out()
        return found.logits[self._owners]

    def step(self, tokens: Tensor) -> Tensor:
        """Continue each answer with its token: (answers,). The next step overwrites the result."""
        self._ids[: len(tokens)] = tokens
        logits = self._replay() if self.engine.replays else self._forward(self._ids, self._layout)
        self._column += 1
        self._layout[:1] += 1
        return logits[: len(tokens)]

    def written(self, row: int) -> list[Pair]:
        """View each layer's keys and values of what a row has been fed since its prompt: (heads, steps, size)."""
        place = row, slice(None), slice(self._column)
        return [(layer.own[0][place], layer.own[1][place]) for layer in self._layers]

    def gains_from_keeping(self, answers: int) -> bool:
        """Whether so many answers would fit in a smaller shape."""
        return self._rows_for(answers) < self._shape.rows

    def keep(self, rows: list[int]) -> Tensor:
        """Go on with these rows alone. Returns them as a tensor on the device."""
        index = torch.tensor(rows, device=self.engine.device)
        for layer in self._layers:
            for store in layer.own:
                store[: len(rows), :, : self._column] = store[index, :, : self._column]
        self._owners = [self._owners[row] for row in rows]
        self._shape = replace(self._shape, rows=self._rows_for(len(rows)))
        self._lay_out()
        return index

    def _rows_for(self, answers: int) -> int:
        return min(self._shape.rows, power_of_two(max(answers, FEWEST_ROWS)))

    def _model_state(self) -> tuple[object, ...]:
        model = self.engine.model
        device = self.engine.device
        tensors = chain(model.parameters(), model.buffers(), self.engine.static_cache.weights.values())
        return device, torch.is_autocast_enabled(device.type), *(tensor.data_ptr() for tensor in tensors)

    def _lay_out(self) -> None:
        """Send all that varies within a shape to the device. Padding rows copy the first, and nothing reads them."""
        padding = self._shape.rows - len(self._owners)
        lengths = [len(self.prompts[owner]) for owner in self._owners]
        cell_of_row, row_of_cell = grid(self._owners, self._shape.prompts, self._cells)
        numbers = [self._column, self._stem, self._last_position]
        numbers += lengths + lengths[:1] * padding + cell_of_row + cell_of_row[:1] * padding + row_of_cell
        self._layout = torch.tensor(numbers, device=self.engine.device)
        self._ids = self._layout.new_zeros(self._shape.rows)
        self._layers = self.engine.static_cache.layers(self._shape)

    def _forward(self, ids: Tensor, layout: Tensor) -> Tensor:
        shape = self._shape
        sizes = [1, 1, 1, shape.rows, shape.rows, shape.prompts * self._cells]
        column, stem, last_position, lengths, cell_of_row, row_of_cell = layout.split(sizes)
        cells = row_of_cell.view(shape.prompts, self._cells)
        step = DecodingStep(self._layers, column, shape.new_tokens, True, stem, lengths, cell_of_row, cells)
        logits = self.engine.decode(ids, torch.minimum(lengths + column, last_position), step)
        return self.engine.static_cache.logits[: shape.rows].copy_(logits)

    def _replay(self) -> Tensor:
        """Replay this shape's graph. A shape's first replay is compared with the plain step."""
        graphs = self.engine.static_cache.graphs
        key = (self._shape, self._cells)
        try:
            if key in graphs:
                return graphs.replay(key, self._ids, self._layout)
            expected = graphs.capture(key, self._forward, self._ids, self._layout).float()
            self.engine.static_cache.logits.zero_()
            logits = graphs.replay(key, self._ids, self._layout)
            if not (logits - expected).norm() > REPLAY_TOLERANCE * expected.norm():  # NaN is the sampler's to report
                return logits
            self.engine.disable("replays", "a replay gives other logits")
        except Exception as error:  # whatever the driver makes of this model at this size
            self.engine.disable("replays", "they do not fit in memory" if is_out_of_memory(error) else error)
        return self._forward(self._ids, self._layout)

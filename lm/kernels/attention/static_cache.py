"""The memory that decoding on a GPU keeps for a whole run. A graph replays on the addresses that it was captured on."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from torch import Tensor

from litpolicy.runtime.machine.graphs import Graphs

from .decode import LayerCache, Pair

MAX_ROWS = 256  # bounds the logits
SHORTEST_PROMPT_PART = 64
NEW_TOKENS_STEP = 16


def power_of_two(count: int) -> int:
    """Return the smallest power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


@dataclass(frozen=True)
class Shape:
    """The sizes of a cache, rounded up so that a run meets only a few."""

    rows: int
    prompts: int
    stem: int
    rest: int
    new_tokens: int

    @classmethod
    def holding(cls, rows: int, prompts: int, stem: int, longest: int, new_tokens: int) -> "Shape":
        """Choose the shape for prompts of up to `longest` tokens, of which they share `stem`."""
        return cls(
            rows=power_of_two(rows),
            prompts=power_of_two(prompts),
            stem=power_of_two(max(stem, SHORTEST_PROMPT_PART)),
            rest=power_of_two(max(longest - stem, SHORTEST_PROMPT_PART)) if longest > stem else 0,
            new_tokens=math.ceil(new_tokens / NEW_TOKENS_STEP) * NEW_TOKENS_STEP,
        )

    @property
    def tokens(self) -> int:
        """How many tokens' keys and values it has room for."""
        return self.stem + self.prompts * self.rest + self.rows * self.new_tokens


class StaticCache:
    """One block for each layer's keys and one for its values. Caches of every shape are views of these.

    Attributes:
        graphs: The decoding steps that have been captured on this memory.
        weights: The copies that `decoding_weights` refreshes for each rollout.
    """

    logits: Tensor  # (MAX_ROWS, vocabulary): where every step leaves its result

    def __init__(self) -> None:
        self.graphs = Graphs()
        self.weights: dict[Hashable, Tensor] = {}
        self._blocks: list[Pair] = []  # (tokens, heads, size)
        self._made_for: Hashable = None

    def reserve(self, tokens: int, stems: list[Pair], logits: Tensor, model_state: Hashable) -> None:
        """Have room for so many tokens of a model whose keys, values and logits are like these.

        `model_state` is whatever else a graph depends on. If that changes, or the memory must grow, the graphs go.
        """
        if self._blocks and len(self._blocks[0][0]) >= tokens and model_state == self._made_for:
            return
        self.graphs.clear()
        self._blocks.clear()
        for keys, values in stems:
            # Zeros, since attention multiplies even what it hides, by 0.
            self._blocks.append((_block(keys, tokens), _block(values, tokens)))
        self.logits = logits.new_zeros(MAX_ROWS, logits.shape[1])
        self._made_for = model_state

    def layers(self, shape: Shape) -> list[LayerCache]:
        """View the memory as a cache of this shape. Rows come first and prompts last, so neither moves the other."""
        layers = []
        for keys, values in self._blocks:
            stem, rest, own = zip(_parts(keys, shape), _parts(values, shape), strict=True)
            layers.append(LayerCache(stem, rest, own))
        return layers

    def clear(self) -> None:
        """Free the cache, the graphs and the copied weights."""
        self.graphs.clear()
        self.weights.clear()
        self._blocks.clear()
        vars(self).pop("logits", None)


def _block(stem: Tensor, tokens: int) -> Tensor:
    heads, _, size = stem.shape
    return stem.new_zeros(tokens, heads, size)


def _parts(block: Tensor, shape: Shape) -> tuple[Tensor, Tensor, Tensor]:
    _, heads, size = block.shape
    sizes = [shape.rows * shape.new_tokens, len(block) - shape.tokens, shape.stem, shape.prompts * shape.rest]
    own, _, stem, rest = block.split(sizes)
    return (
        stem.view(heads, shape.stem, size),
        rest.view(shape.prompts, heads, shape.rest, size),
        own.view(shape.rows, heads, shape.new_tokens, size),
    )

"""What our decoders have in common: they hold prompts' keys and values, and let answers join and leave at any step."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from litpolicy.lm.engine import Engine
from litpolicy.lm.kernels.attention.decode import LayerCache, Pair
from litpolicy.lm.packing import shared_length
from litpolicy.lm.sampling.drafts import Draft, TokenChooser
from litpolicy.lm.sampling.prefill import Prefilled, Stem, prefill, stem_length
from litpolicy.lm.sampling.prefix_cache import PrefixCache

PromptParts = Iterable[tuple[Pair, Pair]]  # for each attention layer, the stem and the rests


class Decoder(ABC):
    """`admit` runs the prompts of new drafts, and `advance` adds tokens to some of those that have been admitted.

    A draft gets a row when it is first advanced, and loses it when it is first left out.

    Args:
        new_tokens: The most tokens in any answer.
        capacity: How many tokens' keys and values it is to hold at most.
        budget: The most tokens in one pass over prompts.
        history: What earlier turns have computed.
    """

    def __init__(
        self, engine: Engine, new_tokens: int, capacity: int, budget: int, history: PrefixCache | None = None
    ) -> None:
        self.engine = engine
        self.device = engine.device
        self.new_tokens = new_tokens
        self.capacity = capacity
        self.budget = budget
        self.history = history
        self.layers: list[LayerCache] = []
        self._prompts: list[tuple[int, ...]] = []  # in the order of their rests
        self._stem: tuple[int, ...] = ()
        self._prompt_of: dict[Draft, int] = {}
        self._row_of: dict[Draft, int] = {}

    @abstractmethod
    def size(self, rows: int, prompts: int, stem: int, longest: int) -> int:
        """Count the tokens that it holds for so many rows, and prompts of up to `longest` tokens that share `stem`."""

    @abstractmethod
    def step(self, drafts: list[Draft]) -> tuple[Tensor, dict[Draft, int]]:
        """Feed each draft's newest token. Returns logits, which the next step may overwrite, and each draft's row."""

    def advance(self, drafts: list[Draft], chooser: TokenChooser) -> None:
        """Add a token or a few to each of these unfinished drafts."""
        chooser.choose(*self.step(drafts))

    def admit(self, drafts: Sequence[Draft], rows: int) -> tuple[Tensor, dict[Draft, int]]:
        """Run new drafts' prompts, and have room for `rows` drafts at once from now on, the earlier ones included.

        Returns the logits of their first tokens, and each draft's row of those.
        """
        new = sorted({draft.prompt for draft in drafts})
        found = prefill(self.engine, new, self.budget, self.history or self._known_stem(new))
        position_after = {prompt: self.engine.position_after(prompt) for prompt in new}
        for draft in drafts:
            draft.first_position = position_after[draft.prompt]
        earlier = {draft: self._prompts[number] for draft, number in self._prompt_of.items() if not draft.is_finished}
        self._release_rows(rows)
        kept = [number for number in self._numbers_in_use() if self._prompts[number] not in new]
        self._prompts = new + [self._prompts[number] for number in kept]
        number_of = {prompt: number for number, prompt in enumerate(self._prompts)}
        row_of = {draft: number_of[draft.prompt] for draft in drafts}
        self._prompt_of = {draft: number_of[prompt] for draft, prompt in earlier.items()} | row_of
        old_stem = len(self._stem)
        self._stem = new[0][: stem_length(sorted(self._prompts))]
        parts = self._joined(found, self.layers, old_stem, kept) if kept else zip(found.stems, found.rests, strict=True)
        self._store(parts, found, row_of, rows)
        return found.logits, row_of

    def prompts_in_use(self) -> list[tuple[int, ...]]:
        """List the prompts of the unfinished drafts."""
        return [self._prompts[number] for number in self._numbers_in_use()]

    def written(self, draft: Draft) -> list[Pair]:
        """View each layer's keys and values of what a draft has been fed since its prompt: (heads, tokens, size)."""
        place = self._row_of[draft], slice(None), slice(draft.column)
        return [(layer.own[0][place], layer.own[1][place]) for layer in self.layers]

    def states_of(self, draft: Draft) -> list[Tensor]:
        """View the state of each convolution and scan after what a draft has been fed."""
        return []

    def close(self) -> None:
        """Let go of the cache."""
        self.layers = []
        self._stem = ()

    @abstractmethod
    def _store(self, parts: PromptParts, found: Prefilled, row_of: dict[Draft, int], rows: int) -> None:
        """Put the keys and values of `_prompts` into `layers`. `row_of` gives each new draft its row in `found`."""

    def _numbers_in_use(self) -> list[int]:
        return sorted({number for draft, number in self._prompt_of.items() if not draft.is_finished})

    def _known_stem(self, prompts: list[tuple[int, ...]]) -> Stem | None:
        """Find how much of the stem need not be run again. A recurrent layer's state after it is not kept."""
        length = min(shared_length(self._stem, prompt) for prompt in (prompts[0], prompts[-1]))
        if not length or self.engine.state_bytes:
            return None
        stems = (layer.stem for layer in self.layers)
        return Stem(length, [(keys[:, :length].to(values.dtype), values[:, :length]) for keys, values in stems])

    def _joined(
        self, found: Prefilled, layers: list[LayerCache], old_stem: int, kept: list[int]
    ) -> Iterator[tuple[Pair, Pair]]:
        """Lay out the new prompts with the kept ones. One layer is copied at a time, so that little is held twice."""
        index = torch.tensor(kept, device=self.device)
        stem = len(self._stem)
        width = max(map(len, self._prompts)) - stem
        for layer, new_stem, new_rest in zip(layers, found.stems, found.rests, strict=True):
            old_stems = (part[:, :old_stem] for part in layer.stem)
            old_rests = (part[index] for part in layer.rest)
            both = zip(zip(new_stem, new_rest, strict=True), zip(old_stems, old_rests, strict=True), strict=True)
            keys, values = (_rests_after(stem, width, new, old) for new, old in both)
            yield (new_stem[0][:, :stem].contiguous(), new_stem[1][:, :stem].contiguous()), (keys, values)

    def _release_rows(self, rows: int) -> None:
        """Take the finished drafts' rows back, and move the others into the first `rows`."""
        live = {draft: row for draft, row in self._row_of.items() if not draft.is_finished}
        used = sorted(set(live.values()))
        moved = dict(zip(used, self._place(used, rows, max((draft.column for draft in live), default=0)), strict=True))
        self._row_of = {draft: moved[row] for draft, row in live.items()}

    def _place(self, parents: Sequence[int | None], rows: int, columns: int) -> list[int]:
        """Give each sequence one of the first `rows`, with the first `columns` of its parent row if it has one.

        A parent's first child stays where it is if it can, so that few rows are copied.
        """
        heirs: dict[int | None, int] = {}
        for child, parent in enumerate(parents):
            heirs.setdefault(parent, child)
        free = (row for row in range(rows) if row not in heirs)
        places = [
            parent if parent is not None and parent < rows and heirs[parent] == child else next(free)
            for child, parent in enumerate(parents)
        ]
        moves = [(parent, row) for parent, row in zip(parents, places, strict=True) if parent not in (None, row)]
        if moves:
            old, new = torch.tensor(moves, device=self.device).T
            for layer in self.layers:
                for store in layer.own:
                    store[new, :, :columns] = store[old, :, :columns]
        return places


def _rests_after(stem: int, width: int, *groups: tuple[Tensor, Tensor]) -> Tensor:
    """Join what groups of prompts have after their first `stem` tokens: (prompts, heads, width, size).

    Each group has a stem of its own, (heads, length, size), and its rests, (prompts, heads, length, size).
    """
    counts = [len(rests) for _, rests in groups]
    heads, _, size = groups[0][0].shape
    joined = groups[0][0].new_zeros(sum(counts), heads, width, size)
    for place, (own_stem, rests) in zip(joined.split(counts), groups, strict=True):
        shared = own_stem[:, stem:]
        start = shared.shape[1]
        tails = rests[:, :, max(0, stem - own_stem.shape[1]) :][:, :, : width - start]
        place[:, :, :start] = shared
        place[:, :, start : start + tails.shape[2]] = tails
    return joined

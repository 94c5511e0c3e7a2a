"""Keep the keys and values of episodes between their turns, so that each token of history is computed once."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from litpolicy.lm.kernels.attention.decode import Pair
from litpolicy.lm.kernels.segments import ROOT, parents_of
from litpolicy.lm.packing import Pass

UNKNOWN = -2
KEPT_SHARE = 0.75  # of a full cache, so that room need not be made again at once


class PrefixCache:
    """A prefix tree of tokens, each with a slot for its keys and values. It is valid while the weights stay the same.

    Args:
        capacity: The most tokens. What does not fit is computed again when it is needed.
        most_states: The most tokens after which the states of recurrent layers are kept. The oldest go first.

    Attributes:
        layers: For each attention layer, keys and values of shape (heads, slots, size).
        states: For some slots, the state of each convolution and scan after that token.
        has_overflowed: Whether any token did not fit.
    """

    def __init__(self, capacity: int, most_states: int = 0) -> None:
        self.capacity = capacity
        self.most_states = most_states
        self.states: dict[int, list[Tensor]] = {}
        self.layers: list[Pair] = []
        self.has_overflowed = False
        self._slots: dict[tuple[int, int], int] = {}  # from a parent's slot and a token

    def find(self, inputs: Pass) -> list[int]:
        """Return the slot of each token of a packed pass, or `UNKNOWN`."""
        assert inputs.depth is not None
        slots: list[int] = []
        for token, parent in zip(inputs.ids[0].tolist(), parents_of(inputs.depth.tolist()), strict=True):
            slots.append(self._slots.get((ROOT if parent == ROOT else slots[parent], token), UNKNOWN))
        return slots

    def add_pass(self, inputs: Pass, found: list[int], layers: Sequence[Pair]) -> None:
        """Keep the tokens of a packed pass that `find` has not found. Keys and values are (heads, length, size)."""
        assert inputs.depth is not None
        used = len(self._slots)
        slots: list[int] = []
        for token, parent, slot in zip(inputs.ids[0].tolist(), parents_of(inputs.depth.tolist()), found, strict=True):
            slots.append(self._add(ROOT if parent == ROOT else slots[parent], token) if slot == UNKNOWN else slot)
        new = torch.tensor([index for index, slot in enumerate(slots) if slot >= used])
        self._store(used, layers, new)

    def add_states(self, slot: int, states: Sequence[Tensor]) -> None:
        """Keep a copy of the recurrent layers' states after a token."""
        self.states[slot] = [state.clone() for state in states]
        if len(self.states) > self.most_states:
            del self.states[next(iter(self.states))]

    def add_answer(
        self, prompt: Sequence[int], written: Sequence[int], layers: Sequence[Pair], states: Sequence[Tensor] = ()
    ) -> None:
        """Keep the tokens that were decoded after a prompt, and any states after the last.

        Keys and values are (heads, written, size). Of the states before, only the latest stays, in case the chat
        template rewrites this answer.
        """
        path = self._path(prompt)
        if len(path) < len(prompt):
            return
        used = len(self._slots)
        slot = path[-1]
        new = []
        for index, token in enumerate(written):
            slot = self._add(slot, token)
            if slot >= used:
                new.append(index)
        if new:
            self._store(used, layers, slice(new[0], new[-1] + 1))
        if states and slot != UNKNOWN:
            for earlier in [place for place in path if place in self.states][:-1]:
                del self.states[earlier]
            self.add_states(slot, states)

    def make_room(
        self,
        prompts: Sequence[Sequence[int]],
        tokens: int,
        *,
        needed: Iterable[Sequence[int]],
        wanted: Iterable[Sequence[int]],
    ) -> None:
        """If some prompts and so many further tokens would not fit, forget all but these and some other sequences.

        Args:
            needed: Sequences that are kept in any case.
            wanted: Sequences that are kept, first ones first, until only a margin is left.
        """
        room = self.capacity - len(self._slots) - tokens - sum(map(len, prompts))
        if room >= 0:
            return
        paths = [self._path(prompt) for prompt in prompts]
        if room + sum(map(len, paths)) >= 0:
            return
        slots = set().union(*paths, *map(self._path, needed))
        for sequence in wanted:
            if len(slots) >= KEPT_SHARE * self.capacity:
                break
            slots.update(self._path(sequence))
        kept = sorted(slots)
        if len(kept) == len(self._slots):
            return
        moved = {old: new for new, old in enumerate(kept)} | {ROOT: ROOT}
        self._slots = {
            (moved[parent], token): moved[slot] for (parent, token), slot in self._slots.items() if slot in moved
        }
        self.states = {moved[slot]: states for slot, states in self.states.items() if slot in moved}
        index = torch.tensor(kept, dtype=torch.int64, device=self.layers[0][0].device if self.layers else None)
        for pair in self.layers:
            for store in pair:
                store[:, : len(kept)] = store[:, index]

    def _add(self, parent: int, token: int) -> int:
        """Return a token's slot, which is a new one unless it is here already or the cache is full."""
        slot = self._slots.get((parent, token), UNKNOWN)
        if slot != UNKNOWN or parent == UNKNOWN:
            return slot
        if len(self._slots) >= self.capacity:
            self.has_overflowed = True
            return UNKNOWN
        return self._slots.setdefault((parent, token), len(self._slots))

    def _path(self, ids: Sequence[int]) -> list[int]:
        """Return the slots of as many of a sequence's first tokens as are here."""
        path = [ROOT]
        for token in ids:
            slot = self._slots.get((path[-1], token))
            if slot is None:
                break
            path.append(slot)
        return path[1:]

    def _store(self, start: int, layers: Sequence[Pair], tokens: Tensor | slice) -> None:
        """Fill the slots from `start` on with some of the tokens of `layers`."""
        end = len(self._slots)
        if end == start:
            return
        if layers and isinstance(tokens, Tensor):
            tokens = tokens.to(layers[0][0].device)
        if not self.layers:
            self.layers = [(keys[:, :0], values[:, :0]) for keys, values in layers]
        for number, new in enumerate(layers):
            keys, values = self.layers[number]
            if keys.shape[1] < end:
                size = min(2 * end, self.capacity)
                self.layers[number] = _enlarged(keys, size), _enlarged(values, size)
            for store, part in zip(self.layers[number], new, strict=True):
                store[:, start:end] = part[:, tokens]


def _enlarged(store: Tensor, slots: int) -> Tensor:
    heads, used, size = store.shape
    larger = store.new_empty(heads, slots, size)
    larger[:, :used] = store
    return larger

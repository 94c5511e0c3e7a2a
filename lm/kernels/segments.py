"""A prefix tree as a recurrent layer needs it: runs of tokens without a branch, each after its parent."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

ROOT = -1  # as a parent. Lower numbers name states that were kept earlier, as `known_state` gives them.
CHUNK = 64  # tokens that a scan works on at once, so that padding up to a multiple of this is free


def known_state(number: int) -> int:
    """Name one of the states that a pass goes on from, as a parent."""
    return ROOT - 1 - number


def parents_of(depths: Sequence[int]) -> list[int]:
    """Return the place of each token's parent in a tree that is laid out depth first, or ROOT."""
    latest = [ROOT] * (len(depths) + 1)  # the latest token before each depth
    parents = []
    for index, depth in enumerate(depths):
        parents.append(latest[depth])
        latest[depth + 1] = index
    return parents


@dataclass
class Segment:
    """Tokens that follow one another, of which only the last may have several children."""

    start: int
    length: int
    parent: int  # the segment that it goes on from, ROOT or a known state
    level: int  # how many segments come before it
    hands_on: bool = False  # whether its last state is needed


@dataclass
class Segments:
    """The segments of one pass.

    Attributes:
        ending_at: The number of the segment that ends at each of the tokens whose state is to be kept.
    """

    all: list[Segment]
    ending_at: list[int]
    device: torch.device
    _windows: dict[int, tuple[Tensor, Tensor, Tensor]] = field(default_factory=dict)

    @classmethod
    def of(cls, parents: Sequence[int], kept: Collection[int], device: torch.device) -> "Segments":
        """Cut a tree where it branches, and after each token in `kept`. `parents` has each token's parent."""
        children = Counter(parents)
        stops = set(kept)
        segments: list[Segment] = []
        owners: list[int] = []  # each token's segment
        for index, parent in enumerate(parents):
            if parent <= ROOT:
                segments.append(Segment(index, 0, parent, 0))
            elif parent != index - 1 or children[parent] > 1 or parent in stops:
                before = segments[owners[parent]]
                before.hands_on = True
                segments.append(Segment(index, 0, owners[parent], before.level + 1))
            segments[-1].length += 1
            segments[-1].hands_on |= index in stops
            owners.append(len(segments) - 1)
        return cls(segments, [owners[index] for index in kept], device)

    @cached_property
    def batches(self) -> list[list[int]]:
        """Group the segments that can be scanned together, parents first. One that hands a state on is not padded."""
        groups: dict[tuple[float, int, bool], list[int]] = {}
        for number, segment in enumerate(self.all):
            is_first = segment.parent == ROOT
            if segment.hands_on:
                groups.setdefault((segment.level, segment.length, is_first), []).append(number)
            else:
                groups.setdefault((math.inf, math.ceil(segment.length / CHUNK), is_first), []).append(number)
        return [groups[key] for key in sorted(groups)]

    @cached_property
    def widths(self) -> list[int]:
        """The padded length of each batch."""
        return [max(self.all[number].length for number in batch) for batch in self.batches]

    @cached_property
    def order(self) -> tuple[Tensor, Tensor]:
        """The token at each place of the batches, end to end, and each token's place. Padding repeats a token."""
        tokens: list[int] = []
        places = [0] * sum(segment.length for segment in self.all)
        for batch, width in zip(self.batches, self.widths, strict=True):
            for segment in (self.all[number] for number in batch):
                own = range(segment.start, segment.start + segment.length)
                places[own.start : own.stop] = range(len(tokens), len(tokens) + len(own))
                tokens += [*own, *[own[-1]] * (width - len(own))]
        return self._tensor(tokens), self._tensor(places)

    def windows(self, history: int) -> tuple[Tensor, Tensor, Tensor]:
        """Lay the tokens out for a convolution, with each segment after `history` of its ancestors.

        Returns the token at each place, each token's place, and the last `history` tokens up to each kept one. The
        number of tokens stands for zeros, and the numbers after it for the windows of the known states, end to end.
        """
        if history not in self._windows:
            count = sum(segment.length for segment in self.all)
            tokens: list[int] = []
            places: list[int] = []
            tails: list[list[int]] = []
            for segment in self.all:
                if segment.parent < ROOT:
                    first = count + 1 + (known_state(0) - segment.parent) * history
                    run = list(range(first, first + history))
                else:
                    run = [count] * history if segment.parent == ROOT else tails[segment.parent]
                run = [*run, *range(segment.start, segment.start + segment.length)]
                places += range(len(tokens) + history, len(tokens) + len(run))
                tokens += run
                tails.append(run[len(run) - history :])
            kept = [tails[number] for number in self.ending_at]
            self._windows[history] = self._tensor(tokens), self._tensor(places), self._tensor(kept)
        return self._windows[history]

    def _tensor(self, numbers: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int64, device=self.device)

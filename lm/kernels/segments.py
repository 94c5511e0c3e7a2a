"""A prefix tree as a recurrent layer needs it: runs of tokens without a branch, each after its parent."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

ROOT = -1
CHUNK = 64  # tokens that a scan works on at once, so that padding up to a multiple of this is free


@dataclass
class Segment:
    """Tokens that follow one another, of which only the last may have several children."""

    start: int
    length: int
    parent: int  # the segment that it goes on from, or ROOT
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
    def of(cls, depth: Tensor, end: Tensor, kept: Collection[int] = ()) -> "Segments":
        """Cut a tree where it branches, and after each token in `kept`."""
        depths, ends = torch.stack([depth, end]).tolist()
        stops = set(kept)
        segments: list[Segment] = []
        owner_at: dict[int, int] = {}  # for each depth, the segment of the latest token there
        last_of = {}
        for index, own in enumerate(depths):
            goes_on = index and own == depths[index - 1] + 1 and ends[index] == ends[index - 1]
            if not goes_on or index - 1 in stops:
                parent = owner_at[own - 1] if own else ROOT
                segments.append(Segment(index, 0, parent, segments[parent].level + 1 if own else 0))
                if own:
                    segments[parent].hands_on = True
            segments[-1].length += 1
            owner_at[own] = len(segments) - 1
            if index in stops:
                segments[-1].hands_on = True
                last_of[index] = len(segments) - 1
        return cls(segments, [last_of[index] for index in kept], depth.device)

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

        Returns the token at each place, where the number of tokens stands for zeros; each token's place; and the last
        `history` tokens up to each kept one.
        """
        if history not in self._windows:
            nothing = [sum(segment.length for segment in self.all)] * history
            tokens: list[int] = []
            places: list[int] = []
            tails: list[list[int]] = []
            for segment in self.all:
                run = nothing if segment.parent == ROOT else tails[segment.parent]
                run = [*run, *range(segment.start, segment.start + segment.length)]
                places += range(len(tokens) + history, len(tokens) + len(run))
                tokens += run
                tails.append(run[len(run) - history :])
            kept = [tails[number] for number in self.ending_at]
            self._windows[history] = self._tensor(tokens), self._tensor(places), self._tensor(kept)
        return self._windows[history]

    def _tensor(self, numbers: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int64, device=self.device)

"""Pack pairs into passes. Both answers of a pair are in one pass, where they share their prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from litpolicy.data.text.tokens import Pair, Row
from litpolicy.lm.model import LanguageModel
from litpolicy.lm.packing import Pass, Tokens


@dataclass(frozen=True)
class PairPiece:
    """One forward pass over some pairs."""

    inputs: Pass
    sequences: list[Tokens]  # in the order of the pass
    pairs: list[Pair]  # whose answers index `sequences`
    rows: list[int]  # the number of each pair's row
    device: torch.device

    def sums(self, by_target: Tensor) -> Tensor:
        """Add up each sequence's targets: (targets,) -> (sequences,)."""
        return sum_by_sequence(by_target, self.sequences)

    def sides(self, by_sequence: Tensor) -> Tensor:
        """Add up each answer's sequences: (sequences,) -> (2, pairs), the chosen answers and then the rejected."""
        answers = [pair.chosen for pair in self.pairs] + [pair.rejected for pair in self.pairs]
        places = [(owner, index) for owner, answer in enumerate(answers) for index in answer]
        owners, members = torch.tensor(places, dtype=torch.int64, device=self.device).view(len(places), 2).T
        sums = by_sequence.new_zeros(len(answers)).index_add(0, owners, by_sequence[members])
        return sums.view(2, len(self.pairs))

    @property
    def lengths(self) -> Tensor:
        """(2, pairs): the targets of each answer."""
        return self.sides(torch.tensor([float(tokens.count) for tokens in self.sequences], device=self.device))

    @property
    def margins(self) -> Tensor:
        """(pairs,): the rows' `margin`."""
        return torch.tensor([pair.margin for pair in self.pairs], device=self.device)


def sum_by_sequence(by_target: Tensor, sequences: Sequence[Tokens]) -> Tensor:
    """Add up the values of each sequence's targets, in an order that is the same on every run."""
    if not sequences:
        return by_target
    return torch.stack([part.sum() for part in by_target.split([tokens.count for tokens in sequences])])


def pair_pieces(rows: Sequence[Row], lm: LanguageModel) -> list[PairPiece]:
    """Cut the pairs of some rows into passes. A sequence without a target gets one, to have its last state."""
    sequences: list[Tokens] = []
    waiting: dict[int, list[tuple[int, Pair]]] = {}  # by their first sequence
    for row in rows:
        moved = range(len(sequences), len(sequences) + len(row.sequences))
        sequences += [tokens if tokens.count else Tokens.of(tokens.ids, [0]) for tokens in row.sequences]
        for pair in row.pairs:
            waiting.setdefault(moved[pair.sequences[0]], []).append((row.number, _renumbered(pair, moved)))
    bundles = [pair.sequences for group in waiting.values() for _, pair in group]

    pieces = []
    for inputs in lm.passes(sequences, bundles):
        places = {index: place for place, index in enumerate(inputs.sequences)}
        taken = []
        for index in inputs.sequences:
            for number, pair in waiting.pop(index, []):
                if places.keys() >= set(pair.sequences):
                    taken.append((number, _renumbered(pair, places)))
                else:
                    waiting.setdefault(index, []).append((number, pair))
        own = [sequences[index] for index in inputs.sequences]
        numbers = [number for number, _ in taken]
        pieces.append(PairPiece(inputs, own, [pair for _, pair in taken], numbers, lm.engine.device))
    return pieces


def _renumbered(pair: Pair, places: Sequence[int] | dict[int, int]) -> Pair:
    return pair._replace(chosen=[places[i] for i in pair.chosen], rejected=[places[i] for i in pair.rejected])

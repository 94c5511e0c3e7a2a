"""Lay token sequences out for a forward pass: as a prefix tree in one row, or as padded rows."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from litpolicy.runtime.types import Array

from .kernels.allowed import Allowed
from .pictures.picture import Picture, pictures_among

NEIGHBOURS = 16  # sequences of a pass that are searched for what a joining bundle shares with it


@dataclass(frozen=True)
class Tokens:
    """A sequence, and which of its tokens are to be predicted. The first never is: nothing comes before it."""

    ids: Array
    is_target: Array
    pictures: list[Picture] = field(init=False)  # those whose tokens are among the ids

    def __post_init__(self) -> None:
        object.__setattr__(self, "pictures", pictures_among(self.ids))

    @classmethod
    def of(cls, prompt: Iterable[int], completion: Iterable[int]) -> "Tokens":
        """Join a prompt and a completion that is all targets."""
        given = list(prompt)
        ids = np.array([*given, *completion], np.int64)
        return cls(ids, np.arange(len(ids)) >= max(1, len(given)))

    @property
    def count(self) -> int:
        """How many targets there are."""
        return int(self.is_target.sum())


@dataclass(frozen=True)
class Pass:
    """The input of one forward pass. Its targets are listed sequence by sequence, each in order."""

    sequences: list[int]  # which of the batch's sequences it holds
    ids: Tensor  # (rows, length)
    predictor: Tensor  # (targets,): where in the flattened rows each target is predicted
    target: Tensor  # (targets,)
    # A tree has one row, in which token i attends to j exactly when j <= i < end[j].
    depth: Tensor | None = None  # (length,)
    end: Tensor | None = None  # (length,)
    # Padded rows have their padding on the right, where no causal model can see it.
    mask: Tensor | None = None  # (rows, length)
    allowed: Allowed | None = None  # under a grammar, the tokens that each target was drawn from
    pictures: Sequence[Picture] = ()
    recomputed_blocks: int = 0  # the model's first, which keep only their inputs for the backward pass


def empty_pass() -> Pass:
    """Make a pass without a target, for a process that has no work left while others run a sharded model."""
    nothing = torch.zeros(0, dtype=torch.int64)
    ids = torch.zeros(1, 2, dtype=torch.int64)
    return Pass([], ids, nothing, nothing, mask=torch.ones_like(ids))


def joined_turns(turns: Iterable[Tokens]) -> list[Tokens]:
    """Join a conversation's turns, each with its whole history. One that does not extend the last starts a fork."""
    sequences: list[Tokens] = []
    for tokens in turns:
        if sequences and np.array_equal(sequences[-1].ids, tokens.ids[: len(sequences[-1].ids)]):
            earlier = sequences.pop()
            tokens.is_target[: len(earlier.ids)] |= earlier.is_target
        sequences.append(tokens)
    return sequences


def tree_passes(batch: dict[int, Tokens], budget: int) -> Iterator[Pass]:
    """Pack sequences into trees of at most `budget` tokens. A longer sequence gets a pass of its own."""
    # What follows the last target's predictor influences no target.
    inputs = {index: tokens.ids[: np.flatnonzero(tokens.is_target)[-1]] for index, tokens in batch.items()}
    members: list[int] = []
    size = 0
    for index in sorted(inputs, key=lambda index: _order(inputs[index])):
        shared = shared_length(inputs[members[-1]], inputs[index]) if members else 0
        new = len(inputs[index]) - shared
        if members and size + new > budget:
            yield _tree(members, inputs, batch, size)
            members = []
            size = 0
            new = len(inputs[index])
        members.append(index)
        size += new
    if members:
        yield _tree(members, inputs, batch, size)


def shared_length(first: Array | Sequence[int], second: Array | Sequence[int]) -> int:
    """Count the tokens that two sequences start with in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differences[0]) if len(differences) else length


def _tree(members: list[int], inputs: dict[int, Array], batch: dict[int, Tokens], size: int) -> Pass:
    """Lay sorted sequences out depth first: each adds what it does not share with the one before."""
    ids, depth, end = np.empty((3, size), np.int64)
    path = np.empty(0, np.int64)  # where the previous sequence's tokens are
    used = 0
    predictors = []
    targets = []
    for index in members:
        sequence = inputs[index]
        tokens = batch[index]
        shared = shared_length(ids[path], sequence)
        fresh = np.arange(used, used + len(sequence) - shared)
        path = np.concatenate([path[:shared], fresh])
        used = used + len(fresh)
        ids[fresh] = sequence[shared:]
        depth[fresh] = np.arange(shared, len(sequence))
        end[path] = used
        predictors.append(path[np.flatnonzero(tokens.is_target) - 1])
        targets.append(tokens.ids[tokens.is_target])
    return Pass(
        sequences=members,
        ids=torch.from_numpy(ids)[None],
        predictor=_joined(predictors),
        target=_joined(targets),
        depth=torch.from_numpy(depth),
        end=torch.from_numpy(end),
        pictures=pictures_among(ids),
    )


def padded_passes(batch: dict[int, Tokens], budget: int) -> Iterator[Pass]:
    """Stack sequences of like length into rows of at most `budget` tokens in all, padding included."""
    waiting = sorted(batch, key=lambda index: -len(batch[index].ids))
    while waiting:
        length = len(batch[waiting[0]].ids)
        rows = max(1, budget // length)
        members = waiting[:rows]
        waiting = waiting[rows:]
        ids, mask = np.zeros((2, len(members), length), np.int64)
        predictors = []
        targets = []
        for row, index in enumerate(members):
            tokens = batch[index]
            ids[row, : len(tokens.ids)] = tokens.ids
            mask[row, : len(tokens.ids)] = 1
            predictors.append(row * length + np.flatnonzero(tokens.is_target) - 1)
            targets.append(tokens.ids[tokens.is_target])
        yield Pass(
            sequences=members,
            ids=torch.from_numpy(ids),
            predictor=_joined(predictors),
            target=_joined(targets),
            mask=torch.from_numpy(mask),
            pictures=pictures_among(ids),
        )


def with_short_rows(inputs: Pass, length: float) -> Pass:
    """Predict each target that has at most `length` tokens before it from a row of no more than that.

    A model that changes its ways with the length of its row was in that state when it sampled such a target.
    """
    if inputs.mask is None or inputs.mask.shape[1] <= length:
        return inputs
    width = inputs.mask.shape[1]
    row = inputs.predictor // width
    place = inputs.predictor % width
    moves = (place < length) & (inputs.mask.sum(1) > length)[row]
    copied, copy = row[moves].unique(return_inverse=True)
    row[moves] = len(inputs.ids) + copy
    short = (torch.arange(width) < length).to(inputs.mask.dtype).expand(len(copied), width)
    ids = torch.cat([inputs.ids, inputs.ids[copied]])
    return replace(inputs, ids=ids, mask=torch.cat([inputs.mask, short]), predictor=row * width + place)


def bundled_passes(
    batch: Sequence[Tokens], bundles: Sequence[Sequence[int]], budget: int, *, packed: bool
) -> Iterator[Pass]:
    """Lay out whole bundles of sequences, in passes of at most `budget` tokens. A larger bundle gets its own.

    Families may overlap, as the pairs among several answers do. A sequence may then be in several passes.
    """
    layout = tree_passes if packed else padded_passes
    members: dict[int, Tokens] = {}
    size = 0
    for bundle in sorted(bundles, key=lambda bundle: _order(batch[bundle[0]].ids)):
        joining = {index: batch[index] for index in bundle}
        if packed:
            own = distinct_tokens(joining.values())
            grown = size + _added_tokens(list(members.values()), list(joining.values()))
        else:
            own = 0
            rows = (members | joining).values()
            grown = len(rows) * max(len(tokens.ids) for tokens in rows)
        if members and grown > budget:
            yield from layout(members, sys.maxsize)
            members = {}
            grown = own
        members |= joining
        size = grown
    yield from layout(members, sys.maxsize)


def _added_tokens(members: list[Tokens], joining: list[Tokens]) -> int:
    """Count the tokens that a tree gains. Members come in sorted order, so the latest are the ones to share with."""
    nearest = members[-NEIGHBOURS:]
    return distinct_tokens([*nearest, *joining]) - distinct_tokens(nearest)


def distinct_tokens(sequences: Iterable[Tokens]) -> int:
    """Count the tokens of the tree that holds some sequences."""
    ordered = sorted((tokens.ids for tokens in sequences), key=_order)
    return sum(map(len, ordered)) - sum(shared_length(first, second) for first, second in pairwise(ordered))


def _order(ids: Array) -> bytes:
    """Make a key that sorts sequences token by token."""
    return ids.astype(">u8").tobytes()


def _joined(parts: list[Array]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts, dtype=np.int64))

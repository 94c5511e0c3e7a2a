"""Batches that do not depend on the process count or on a restart."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Array, Json


class Shuffle(NamedTuple):
    """What makes a loader one for training: its order is a function of the seed and the epoch."""

    seed: int
    position: Callable[[], tuple[int, int]]  # the epoch, and how many of its batches are done
    order: Callable[[int], Array] | None = None  # an epoch's examples, in place of each example once


class Loader:
    """Deals one global order out to the processes, a batch at a time.

    Nothing is padded or dropped, so at the end of an epoch a process may get a short or empty batch.

    Args:
        count: How many examples there are.
        fetch: Turns example numbers into a batch.
    """

    def __init__(
        self,
        count: int,
        fetch: Callable[[Tensor], object],
        batch_size: int,
        trainer: Trainer | None,
        shuffle: Shuffle | None,
    ) -> None:
        self.count = count
        self.fetch = fetch
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.rank = trainer.global_rank if trainer else 0
        self.processes = trainer.world_size if trainer else 1

    def __len__(self) -> int:
        return max(1, math.ceil(self.count / (self.batch_size * self.processes)))

    def __iter__(self) -> Iterator[object]:
        # As a generator, this reads the position at the first batch, after any checkpoint has been restored.
        yield from self.batches(*((0, 0) if self.shuffle is None else self.shuffle.position()))

    def batches(self, epoch: int, first: int) -> Iterator[object]:
        """Yield this process's batches of an epoch, without the `first` ones."""
        order = torch.arange(self.count)
        if self.shuffle is not None:
            if self.shuffle.order is None:
                generator = torch.Generator().manual_seed(derive_seed(self.shuffle.seed, "order", epoch))
                order = torch.randperm(self.count, generator=generator)
            else:
                order = torch.from_numpy(self.shuffle.order(epoch))
        for batch in range(first, len(self)):
            start = (batch * self.processes + self.rank) * self.batch_size
            yield self.fetch(order[start : start + self.batch_size])

    def state_dict(self) -> Json:
        """Tell Lightning that this loader resumes. The checkpoint already holds the trainer's position."""
        return {}

    def load_state_dict(self, state: Json) -> None:
        """Do nothing; see `state_dict`."""

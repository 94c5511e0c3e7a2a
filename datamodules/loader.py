"""Batches that do not depend on the process count or on a restart."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from litpolicy.runtime.seeds import derive_seed


class Loader:
    """Deals one global order out to the processes, a batch at a time.

    Nothing is padded or dropped, so at the end of an epoch a process may get a short or empty batch. With a seed it
    is a training loader: the order is a function of the seed and the epoch, and the position is the trainer's own.

    Args:
        count: How many examples there are.
        fetch: Turns example numbers into a batch.
    """

    def __init__(
        self, count: int, fetch: Callable[[Tensor], Any], batch_size: int, trainer: Trainer | None, seed: int | None
    ) -> None:
        self.count = count
        self.fetch = fetch
        self.batch_size = batch_size
        self.trainer = trainer
        self.seed = seed
        self.rank, self.processes = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)

    def __len__(self) -> int:
        return max(1, math.ceil(self.count / (self.batch_size * self.processes)))

    def __iter__(self) -> Iterator[Any]:
        # A generator: it reads the trainer's position at the first batch, after any checkpoint has been restored.
        order = torch.arange(self.count)
        first = 0
        if self.seed is not None:
            epoch = self.trainer.current_epoch if self.trainer else 0
            first = self.trainer.fit_loop.epoch_loop.batch_progress.current.completed if self.trainer else 0
            generator = torch.Generator().manual_seed(derive_seed(self.seed, "order", epoch))
            order = torch.randperm(self.count, generator=generator)
        for batch in range(first, len(self)):
            start = (batch * self.processes + self.rank) * self.batch_size
            yield self.fetch(order[start : start + self.batch_size])

    def state_dict(self) -> dict[str, Any]:
        """Tells Lightning that this loader resumes. The checkpoint already holds the trainer's position."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """See `state_dict`."""

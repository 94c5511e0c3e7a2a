"""Describe a run's rows and Trainer for the memory plan."""

import torch
from lightning.pytorch import Trainer

from litpolicy.data.text.splits.text_splits import TextSplits
from litpolicy.lightning_modules.core.strategy import shard_count
from litpolicy.lm.memory.estimate import Workload

from .optimizers import BYTES_IN_TRAINING

PLANNED_UPDATES = 4


def workload_of(
    trainer: Trainer, splits: TextSplits, batch_size: int, optimizer: str | None, *, has_episodes: bool, samples: bool
) -> Workload:
    """Describe a run by its longest row and its first updates. Without an optimiser, nothing is trained."""
    size = batch_size * trainer.accumulate_grad_batches
    planned_rows = min(splits.size("train"), PLANNED_UPDATES * size) if optimizer else 0
    rows = splits.token_rows("train", range(planned_rows)) if planned_rows else []
    updates = [rows[start : start + size] for start in range(0, len(rows), size)]
    return Workload(
        device=trainer.strategy.root_device,
        dtype=torch.bfloat16 if trainer.precision == "bf16-mixed" else torch.float32,
        bytes_per_trained_weight=BYTES_IN_TRAINING[optimizer] if optimizer else 4,
        trained_networks=1 if optimizer else 0,
        longest_row=splits.longest_row(),
        has_episodes=has_episodes,
        samples=samples,
        shards=shard_count(trainer),
        processes=trainer.world_size,
        updates=[[tokens for row in update for tokens in row.sequences] for update in updates],
    )

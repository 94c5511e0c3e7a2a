"""What `trainer.strategy: fsdp` stands for."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from litpolicy.runtime.machine.shards import shard_of
from litpolicy.runtime.types import Checkpoint

from .checkpoints.files import AtomicIO, remove_unused_shards
from .checkpoints.sharded_state import move_into_shards


class FullyShardedStrategy(DDPStrategy):
    """Spreads a language model's weights, gradients and optimiser state over the processes, with `fully_shard`.

    It starts processes as DDP does. The algorithm shards the model while it loads it, and this writes its checkpoints.
    """

    def setup(self, trainer: Trainer) -> None:
        """Make the optimiser. The model gets no wrapper, and no process's weights replace another's."""
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self.model_to_device()
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            loop.inference_mode = False  # weights that were gathered in that mode could not be trained afterwards
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        if type(self.checkpoint_io) is TorchCheckpointIO:
            self.checkpoint_io = AtomicIO()

    def save_checkpoint(self, checkpoint: Checkpoint, filepath: str | Path, storage_options: Any = None) -> None:
        """Have every process write its shards, and then the main one the file that names them."""
        assert self.lightning_module is not None
        if self.world_size > 1:
            named = {name: shard_of(weight) for name, weight in self.lightning_module.named_parameters()}
            weights = {name: named[name] for name in checkpoint["state_dict"]}
            move_into_shards(checkpoint, weights, self._optimized(), Path(self.broadcast(filepath)))
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def remove_checkpoint(self, filepath: str | Path) -> None:
        """Remove a checkpoint with its shards."""
        super().remove_checkpoint(filepath)
        if self.is_global_zero:
            remove_unused_shards(Path(filepath).parent)

    def _optimized(self) -> list[Tensor]:
        return [weight for one in self.optimizers for group in one.param_groups for weight in group["params"]]


def shard_count(trainer: Trainer) -> int:
    """Count the processes that a model is spread over."""
    return trainer.world_size if isinstance(trainer.strategy, FullyShardedStrategy) else 1

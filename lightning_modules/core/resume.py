"""A run's position, in a form that means the same for any number of processes."""

from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer

from litpolicy.errors import require

_AFRESH = "or start a new run without --ckpt_path."
_STAGES = ("ready", "started", "processed", "completed")


@dataclass(frozen=True)
class RunShape:
    """What decides which examples each update sees."""

    fingerprint: str  # of the data
    seed: int
    batch_size: int
    batches_per_update: int  # on all processes


@dataclass(frozen=True)
class Position:
    """Where the next update starts. Batches are counted over all processes."""

    epoch: int = 0
    batches_in_epoch: int = 0
    batches: int = 0

    def moved(self, was: RunShape, now: RunShape) -> "Position":
        """The same place in a run that splits its updates in another way. Any other change is refused."""
        require(was.seed == now.seed, f"The checkpoint has seed_everything={was.seed}. Restore it, {_AFRESH}")
        require(
            was.fingerprint == now.fingerprint,
            f"The data or its settings have changed since the checkpoint. Restore them, {_AFRESH}",
        )
        old = was.batches_per_update
        new = now.batches_per_update
        require(
            was.batch_size * old == now.batch_size * new,
            "The checkpoint's global batch (data.batch_size x trainer.accumulate_grad_batches x processes) is "
            f"{was.batch_size * old}, not {now.batch_size * new}. Match it, {_AFRESH}",
        )
        return Position(self.epoch, self.batches_in_epoch * new // old, self.batches * new // old)

    def write_into(self, checkpoint: dict[str, Any], trainer: Trainer) -> None:
        """Rewrite a checkpoint's loop state as "just after an update, with any validation done".

        Lightning stores the hook that it happened to be in, and counts each process's batches, half an update or not.
        """
        limit = -1 if trainer.max_epochs is None else trainer.max_epochs
        require(limit < 0 or self.epoch <= limit, f"The checkpoint is past trainer.max_epochs. Raise it, {_AFRESH}")
        loop = checkpoint["loops"]["fit_loop"]
        processes = trainer.world_size
        begun = self.epoch + bool(self.batches_in_epoch)
        epochs = dict(zip(_STAGES, (begun, begun, self.epoch, self.epoch), strict=True))
        loop["epoch_progress"] = {"total": dict(epochs), "current": dict(epochs)}
        loop["epoch_loop.batch_progress"] = _batches(self.batches // processes, self.batches_in_epoch // processes)
        loop["epoch_loop.val_loop.batch_progress"] = _batches(0, 0)
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] = checkpoint["global_step"]


def _batches(total: int, current: int) -> dict[str, Any]:
    return {"total": dict.fromkeys(_STAGES, total), "current": dict.fromkeys(_STAGES, current), "is_last_batch": False}

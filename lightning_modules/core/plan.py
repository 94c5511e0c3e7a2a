"""One line on how long a run is, and when it validates."""

import math

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer

from litpolicy.datamodules.base import Data
from litpolicy.runtime.messages import counted


def plan(trainer: Trainer, data: Data, total_updates: int | None) -> str:
    """Give the updates, the epochs that they amount to, and the moments of validation."""
    per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
    rows = counted(data.size("train"), "training row")
    if total_updates is None:
        length = f"no fixed end, with {counted(per_epoch, 'update')} in an epoch of {rows}"
    else:
        length = f"{counted(total_updates, 'update')}, which is {total_updates / per_epoch:.3g} epochs of {rows}"
    if any(isinstance(callback, Timer) for callback in trainer.callbacks):  # type: ignore[attr-defined]
        length += ", or until trainer.max_time"
    return f"Plan: {length}; {_validation(trainer, data, per_epoch, total_updates or math.inf)}."


def _validation(trainer: Trainer, data: Data, per_epoch: int, total_updates: float) -> str:
    if not trainer.enable_validation or not data.is_scored("val"):
        return "no validation"
    if not trainer.val_check_batch:
        return "validation at the times of trainer.val_check_interval, and after the last update"
    epochs = trainer.check_val_every_n_epoch or 1
    interval = trainer.val_check_batch / trainer.accumulate_grad_batches
    if epochs > 1 and trainer.val_check_batch < trainer.num_training_batches:
        return f"validation every {interval:,.4g} updates within every {epochs}th epoch, and after the last update"
    if epochs > 1:
        interval = epochs * per_epoch
    if interval >= total_updates:
        return "validation after the last update only"
    return f"validation every {interval:,.6g} updates, and after the last"

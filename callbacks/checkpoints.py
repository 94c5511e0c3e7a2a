"""When checkpoints are written: after each validation, on a timer, at the end, and before stopping."""

import math
import time
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from litpolicy.errors import is_between_updates, require
from litpolicy.lightning_modules.core.algorithm import Algorithm
from litpolicy.lightning_modules.core.checkpoints.files import (
    BEST,
    LAST,
    PREVIOUS,
    AtomicIO,
    duplicate,
    remove_unused_shards,
    rewrite_outdated,
)
from litpolicy.runtime.internals.lightning_internals import is_trial, stop_watching_children
from litpolicy.runtime.messages import log

from .run.folder import folder_of
from .run.signals import StopSignals


class Checkpoints(Checkpoint):
    """Keep last.ckpt, the one before it and best.ckpt. On SIGTERM, SIGUSR1 or Ctrl-C, save and stop.

    Args:
        every_minutes: Also save when this much time has passed since the last checkpoint. Unset: never.
    """

    folder: Path

    def __init__(self, every_minutes: float | None = 15.0) -> None:
        require(every_minutes is None or every_minutes >= 0, "checkpoints.every_minutes must be at least 0, or null.")
        self.every_minutes = every_minutes

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Take over the signals, and the writing unless the user chose a checkpoint plugin."""
        self.folder = folder_of(trainer) / "checkpoints"
        self._signals = StopSignals(trainer)
        self._signals.catch()
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = AtomicIO()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Give the signals back."""
        self._signals.release()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Take the signals over again: Lightning has set its own handlers since `setup`."""
        self._signals.catch()

    on_test_start = on_predict_start = on_validation_start

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Start the timer. There is no work to lose yet, so a signal still ends the run at once."""
        self._saved_time = time.monotonic()
        self._saved = _progress(trainer, pl_module)
        self._signals.catch()

    def on_resume(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Start the timer, and bring the checkpoints that the run goes on with up to date."""
        self.on_train_start(trainer, pl_module)
        if trainer.is_global_zero:
            rewrite_outdated(self.folder)
        trainer.strategy.barrier()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        """Between two updates, save or stop on all processes if any of them has reason to."""
        self._signals.deferring = True
        if batch_idx % trainer.accumulate_grad_batches == 0:
            minutes = math.inf if self.every_minutes is None else self.every_minutes
            self._save_or_stop(trainer, pl_module, due=time.monotonic() - self._saved_time >= 60 * minutes)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Save. Lightning runs checkpoint callbacks last, so early stopping has already judged this validation."""
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._save(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Save the last weights, before the best are restored."""
        self._save_or_stop(trainer, pl_module, due=True)
        self._signals.deferring = False

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Save if the error left the weights sound, so that a failing reward costs no work."""
        if trainer.state.fn == "fit" and trainer.global_step and is_between_updates(exception):
            self._save(trainer, pl_module)
            log.info(f"Saved a checkpoint after {trainer.global_step:,} updates. To go on, add --ckpt_path last.")
        if hasattr(self, "_signals"):  # the data's setup comes before ours, and may be what failed
            self._signals.release()

    def _save_or_stop(self, trainer: Trainer, module: LightningModule, *, due: bool) -> None:
        number = self._signals.received
        if trainer.world_size > 1:
            reasons = torch.tensor([number, due], device=trainer.strategy.root_device)
            dist.all_reduce(reasons, dist.ReduceOp.MAX)
            number, due = reasons.tolist()
        if due or number:
            self._save(trainer, module)
        if number:
            log.info(f"Stopped after {trainer.global_step:,} updates. To go on, add --ckpt_path last.")
            stop_watching_children(trainer)
            trainer.strategy.barrier()
            self._signals.leave(number, together=True)

    def _save(self, trainer: Trainer, module: LightningModule) -> None:
        if _progress(trainer, module) == self._saved or is_trial(trainer):
            return
        for logger in trainer.loggers:
            logger.save()  # a resumed run will not log these updates again
        last = self.folder / LAST
        is_best = cast(Algorithm, module).record.best_update == trainer.global_step
        if trainer.is_global_zero and last.is_file():
            duplicate(last, self.folder / PREVIOUS)
        # The best comes first: a last.ckpt must never speak of best weights that were not written.
        trainer.save_checkpoint(self.folder / BEST if is_best else last, weights_only=False)
        if is_best and trainer.is_global_zero:
            duplicate(self.folder / BEST, last)
        if trainer.is_global_zero:
            remove_unused_shards(self.folder)
        trainer.strategy.barrier()
        self._saved = _progress(trainer, module)
        self._saved_time = time.monotonic()


def _progress(trainer: Trainer, module: LightningModule) -> tuple[object, ...]:
    """Return what must have changed for a new checkpoint to be worth writing."""
    algorithm = cast(Algorithm, module)
    return trainer.global_step, algorithm.validation_due, algorithm.record.best_update, algorithm.record.best_val

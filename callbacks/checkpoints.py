"""`last.ckpt` and `best.ckpt`."""

import os
import pickle
import shutil
import signal
import threading
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from ..errors import UsageError, require
from ..formats import replacing
from ..lightning_modules.base import Algorithm
from ..notices import log
from .run_folder import folder_of, is_trial


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load tensors and plain values only. The file is mapped, so what is not used is never read."""
    require(path.is_file(), f"The checkpoint {path} does not exist.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=os.name != "nt")
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        raise UsageError(f"{path} is damaged, or is not a litpolicy checkpoint.") from error
    require(isinstance(checkpoint, dict) and "litpolicy" in checkpoint, f"{path} is not a litpolicy checkpoint.")
    return cast(dict[str, Any], checkpoint)


class _AtomicIO(TorchCheckpointIO):
    """Lightning's own writer builds the file in memory and may move it across file systems."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with replacing(Path(path)) as scratch:
            torch.save(checkpoint, scratch)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))


class Checkpoints(Checkpoint):
    """Write `last.ckpt` after each validation, at the end and when stopped, and keep the best one as `best.ckpt`."""

    folder: Path

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Take over the writing, unless the user chose a checkpoint plugin."""
        self.folder = folder_of(trainer) / "checkpoints"
        self._saved_at: int | None = None
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = _AtomicIO()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Catch SIGTERM ourselves: Lightning would break off a validation that a resumed run then skips."""
        self._terminated = False
        if threading.current_thread() is threading.main_thread():  # Lightning restores the handler at the end
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        """After SIGTERM on any process, all save and stop before the next update."""
        if batch_idx % trainer.accumulate_grad_batches == 0 and cast(Algorithm, pl_module).global_count(
            self._terminated
        ):
            self._save(trainer, pl_module)
            log.info(f"Stopped after {trainer.global_step:,} updates. To go on, add --ckpt_path last.")
            raise SystemExit(128 + signal.SIGTERM)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lightning runs checkpoint callbacks last, so early stopping has already judged this validation."""
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._save(trainer, pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """A failing reward costs no work."""
        if trainer.state.fn == "fit" and trainer.global_step and cast(Algorithm, pl_module).stopped_between_updates:
            self._save(trainer, pl_module)
            log.info(f"Saved a checkpoint after {trainer.global_step:,} updates. To go on, add --ckpt_path last.")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Save the last weights, before the best are restored."""
        self._save(trainer, pl_module)

    def _save(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.global_step == self._saved_at or is_trial(trainer):
            return
        self._saved_at = trainer.global_step
        last, best = self.folder / "last.ckpt", self.folder / "best.ckpt"
        is_best = cast(Algorithm, module).record.best_update == trainer.global_step
        # The best comes first: a last.ckpt must never speak of best weights that were not written.
        trainer.save_checkpoint(best if is_best else last, weights_only=False)
        if is_best and trainer.is_global_zero:
            with replacing(last) as scratch:
                try:
                    os.link(best, scratch)
                except OSError:  # a file system without hard links
                    shutil.copyfile(best, scratch)

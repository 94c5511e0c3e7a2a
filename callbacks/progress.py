"""One progress bar over the whole run's updates."""

import sys
import time
from typing import Any, cast

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm

from litpolicy.lightning_modules.core.algorithm import Algorithm


class Progress(ProgressBar):
    """Updates done, time left and the latest scores. In a log file it writes only twice a minute."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._updates: Any = None
        self._batches: Any = None
        self._began = 0.0

    def disable(self) -> None:
        """Lightning calls this on every process but the main one."""
        self._enabled = False

    def enable(self) -> None:
        """See `disable`."""
        self._enabled = True

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        """Move the bar."""
        module = cast(Algorithm, pl_module)
        if self._updates is None:
            self._updates = self._bar("Training", module.total_updates, "update", initial=trainer.global_step)
        if done := trainer.global_step - self._updates.n:
            results = module.record.results
            watched = module.default_monitor()[0].removeprefix("val/")
            shown = dict(list(results["train"].items())[:1])
            shown |= {f"val/{watched}": results["val"][watched]} if watched in results["val"] else {}
            self._updates.set_postfix(shown, refresh=False)
            self._updates.update(done)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Close the bar."""
        if self._updates is not None:
            self._updates.close()
        self._updates = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Leave the terminal clean for the message."""
        self._close_batches(trainer, pl_module)
        self.on_train_end(trainer, pl_module)

    def _begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._began = time.monotonic()

    def _next_batch(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._batches is None:
            if time.monotonic() - self._began < (1 if sys.stderr.isatty() else 30):
                return  # a short phase needs no bar
            if trainer.predicting:
                name = "Predicting"
                total = trainer.num_predict_batches
            elif trainer.testing:
                name = "Testing"
                total = trainer.num_test_batches
            else:
                name = "Validating"
                total = trainer.num_val_batches
            self._batches = self._bar(name, int(sum(total)), "batch", leave=False, initial=batch_idx)
        self._batches.update()

    def _close_batches(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._batches is not None:
            self._batches.close()
        self._batches = None

    on_validation_start = on_test_start = on_predict_start = _begin
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _next_batch
    on_validation_end = on_test_end = on_predict_end = _close_batches

    def _bar(self, name: str, total: int | None, unit: str, **options: Any) -> Any:
        interval = 0.2 if sys.stderr.isatty() else 30
        options |= {"mininterval": interval, "maxinterval": 60, "dynamic_ncols": True, "smoothing": 0.05}
        return tqdm(desc=name, total=total, unit=unit, disable=not self._enabled, **options)

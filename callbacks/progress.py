"""One progress bar over the whole run's updates. Lightning's own count batches, and start again with each epoch."""

from typing import NoReturn, cast

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm

from litpolicy.lightning_modules.core.algorithm import Algorithm
from litpolicy.runtime.messages import bar_options
from litpolicy.runtime.types import Json


class Progress(ProgressBar):
    """Shows the updates done, the time left and the latest scores. In a log file it writes only twice a minute."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._updates: tqdm[NoReturn] | None = None
        self._batches: tqdm[NoReturn] | None = None  # of an evaluation

    def disable(self) -> None:
        """Hide the bars. Lightning calls this on every process but the main one."""
        self._enabled = False

    def enable(self) -> None:
        """Show the bars."""
        self._enabled = True

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: object) -> None:
        """Move the bar of the updates."""
        module = cast(Algorithm, pl_module)
        if self._updates is None:
            self._updates = self._bar("Training", module.total_updates, "update", trainer.global_step, stays=True)
        done = trainer.global_step - self._updates.n
        if done:
            results = module.record.results
            shown = dict(list(results["train"].items())[:1])
            watched = module.default_monitor()[0].removeprefix("val/")
            if watched in results["val"]:
                shown[f"val/{watched}"] = results["val"][watched]
            self._updates.set_postfix(shown, refresh=False)
            self._updates.update(done)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Close the bar of the updates."""
        if self._updates is not None:
            self._updates.close()
        self._updates = None

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Open a bar of batches, which shows only if they take long."""
        self._batches = self._bar("Validating", sum(trainer.num_val_batches), "batch")

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Open a bar of the test's batches."""
        self._batches = self._bar("Testing", sum(trainer.num_test_batches), "batch")

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Open a bar of the batches to predict."""
        self._batches = self._bar("Predicting", sum(trainer.num_predict_batches), "batch")

    def on_validation_batch_end(self, *args: object, **kwargs: object) -> None:
        """Move the bar of batches."""
        if self._batches is not None:
            self._batches.update()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Close the bar of batches."""
        if self._batches is not None:
            self._batches.close()
        self._batches = None

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_end = on_predict_end = on_validation_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Leave the terminal clean for the message."""
        self.on_validation_end(trainer, pl_module)
        self.on_train_end(trainer, pl_module)

    def _bar(
        self, name: str, total: float | None, unit: str, done: int = 0, *, stays: bool = False
    ) -> "tqdm[NoReturn]":
        options: Json = bar_options() | {"disable": not self._enabled, "dynamic_ncols": True, "smoothing": 0.05}
        if stays:
            options.update(delay=0, leave=True)
        return tqdm(desc=name, total=total, unit=unit, initial=done, **options)

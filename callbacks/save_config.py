"""Write a run's `config.yaml`."""

from pathlib import Path

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer

from litpolicy.runtime.formats import replacing
from litpolicy.runtime.types import Json

from .loggers.tensorboard import RunLogger


class SaveConfig(Callback):
    """Record the resolved config in the run folder and with the loggers."""

    def __init__(self, folder: Path, config: Json, working_folder: Path) -> None:
        self.folder = folder
        self.config = config
        self.working_folder = working_folder

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Record the config. By now any checkpoint has been accepted, so a refused change leaves no trace."""
        if trainer.is_global_zero:
            with replacing(self.folder / "config.yaml") as scratch:
                stored = self.config | {"working_folder": str(self.working_folder)}
                scratch.write_text(yaml.safe_dump(stored, sort_keys=False, allow_unicode=True), "utf-8")
            for logger in trainer.loggers:
                if isinstance(logger, RunLogger):
                    logger.describe_run(self.config)
                else:
                    logger.log_hyperparams(self.config)

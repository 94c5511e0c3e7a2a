"""Write a run's `config.yaml`."""

from pathlib import Path

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer

from litpolicy.datamodules.text_rows import TextRows
from litpolicy.runtime.internals.lightning_internals import datamodule_of
from litpolicy.runtime.storage.formats import replacing
from litpolicy.runtime.storage.secrets import known_keys, public_config, without_secrets
from litpolicy.runtime.types import Json

from .loggers.tensorboard import RunLogger


class SaveConfig(Callback):
    """Record the resolved config in the run folder, for its owner alone. The loggers get what anyone may see of it."""

    def __init__(self, folder: Path, config: Json, working_folder: Path) -> None:
        self.folder = folder
        self.config = config
        self.working_folder = working_folder

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Record the config. By now any checkpoint has been accepted, so a refused change leaves no trace."""
        data = datamodule_of(trainer)
        if isinstance(data, TextRows):  # a checkpoint brings its own, which the report is to show as well
            self.config["split_version"] = data.text_splits.request.split_version
        if trainer.is_global_zero:
            with replacing(self.folder / "config.yaml", private=True) as scratch:
                stored = without_secrets(self.config | {"working_folder": str(self.working_folder)})
                scratch.write_text(yaml.safe_dump(stored, sort_keys=False, allow_unicode=True), "utf-8")
            shown = public_config(self.config, known_keys(type(pl_module), type(data)))
            for logger in trainer.loggers:
                if isinstance(logger, RunLogger):
                    logger.describe_run(shown)
                else:
                    logger.log_hyperparams(shown)

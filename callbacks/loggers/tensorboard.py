"""TensorBoard in the run folder."""

from collections.abc import Mapping
from pathlib import Path

from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from litpolicy.runtime.types import Json

TRAINER_KEYS = ("max_epochs", "max_steps", "accumulate_grad_batches", "precision", "devices")


class RunLogger(TensorBoardLogger):
    """Writes events straight into a run folder, and leaves the settings to `config.yaml`.

    Args:
        resumed_at: The update of the checkpoint that the run goes on from. What a killed run logged after it is hidden,
            since it is about to be logged again.
    """

    def __init__(self, folder: Path, resumed_at: int | None = None) -> None:
        purge_step = None if resumed_at is None else resumed_at + 1
        super().__init__(folder, name="", version="", default_hp_metric=False, purge_step=purge_step)

    @rank_zero_only
    def describe_run(self, config: Json) -> None:
        """Fill the HParams tab. Lightning's own way would plot a made-up first value for each metric."""
        from torch.utils.tensorboard.summary import hparams as settings_summaries

        settings = {key: config[key] for key in ("name", "seed_everything")}
        for section in ("model", "data"):
            settings[section] = config[section]["class_path"].rpartition(".")[2]
            for key, value in config[section].get("init_args", {}).items():
                settings[f"{section}.{key}"] = value
        for key in TRAINER_KEYS:
            settings[f"trainer.{key}"] = config["trainer"][key]
        shown = {key: _plain(value) for key, value in settings.items() if value is not None}
        writer = self.experiment.file_writer
        assert writer is not None
        for summary in settings_summaries(shown, {"val/best": 0.0}):
            writer.add_summary(summary)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Log the scalars under train/, val/ and test/, without the bare `epoch` that Lightning adds."""
        super().log_metrics({name: value for name, value in metrics.items() if name != "epoch"}, step)

    @rank_zero_only
    def save(self) -> None:
        """Flush, without writing Lightning's file of settings."""
        self.experiment.flush()


def _plain(value: object) -> float | str:
    return value if isinstance(value, int | float) else str(value)

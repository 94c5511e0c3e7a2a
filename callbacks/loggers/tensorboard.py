"""TensorBoard in the run folder."""

from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only


class RunLogger(TensorBoardLogger):
    """Writes events straight into a run folder, and leaves the settings to `config.yaml`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, name="", version="", default_hp_metric=False)

    @rank_zero_only
    def forget_after(self, update: int) -> None:
        """Hide what a killed run logged after its last checkpoint, since it is about to be logged again."""
        from torch.utils.tensorboard import SummaryWriter

        self._experiment = SummaryWriter(self.log_dir, purge_step=update + 1)

    @rank_zero_only
    def describe_run(self, config: dict[str, Any]) -> None:
        """Fill the HParams tab. Lightning's own way would plot a made-up first value for each metric."""
        from torch.utils.tensorboard.summary import hparams

        settings = {key: config[key] for key in ("name", "seed_everything")}
        for section in ("model", "data"):
            settings[section] = config[section]["class_path"].rpartition(".")[2]
            settings |= {f"{section}.{key}": value for key, value in config[section].get("init_args", {}).items()}
        for key in ("max_epochs", "max_steps", "accumulate_grad_batches", "precision", "devices"):
            settings[f"trainer.{key}"] = config["trainer"][key]
        plain = {key: value if isinstance(value, int | float) else str(value) for key, value in settings.items()}
        plain = {key: value for key, value in plain.items() if settings[key] is not None}
        for summary in hparams(plain, {"val/best": 0.0}):
            self.experiment._get_file_writer().add_summary(summary)

    @rank_zero_only
    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        """Keep every scalar under train/, val/ or test/: Lightning adds a bare `epoch`."""
        super().log_metrics({name: value for name, value in metrics.items() if name != "epoch"}, step)

    @rank_zero_only
    def save(self) -> None:
        """Flush, without writing `hparams.yaml`."""
        self.experiment.flush()

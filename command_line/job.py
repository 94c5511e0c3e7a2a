"""What each command does, once the config has been turned into objects."""

import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lightning.pytorch import Callback, Trainer

from litpolicy.callbacks import EarlyStopping, Export, Predictions, Report
from litpolicy.callbacks.loggers.tensorboard import RunLogger
from litpolicy.callbacks.predictions import ScoredRows, answering_model
from litpolicy.callbacks.reporting.summary import headline, setback, summary, where_to_look
from litpolicy.callbacks.run.folder import Runs, on_main_process
from litpolicy.callbacks.run.outputs import PREDICTIONS
from litpolicy.callbacks.run.processes import announce_automatic_devices
from litpolicy.callbacks.save_config import SaveConfig
from litpolicy.datamodules.base import Data
from litpolicy.datamodules.text_rows import TextRows
from litpolicy.errors import require
from litpolicy.lightning_modules.core.algorithm import Algorithm
from litpolicy.lightning_modules.core.checkpoints.files import LAST, read_checkpoint
from litpolicy.lightning_modules.language.answering.answers import at_temperature
from litpolicy.runtime.internals.lightning_internals import attach, callbacks_of, is_trial, set_root_folder
from litpolicy.runtime.messages import log
from litpolicy.runtime.types import Json

from .run_paths import data_of_run


@dataclass(frozen=True)
class Job:
    """The objects of one command.

    Attributes:
        config: Every setting, secrets included.
        runs: The runs of this job's name.
        ckpt_path: The flag of that name.
        output: The flag of that name.
    """

    trainer: Trainer
    model: Algorithm
    data: Data
    early_stopping: EarlyStopping
    export: Export
    config: Json
    runs: Runs
    ckpt_path: str | None
    output: str | None

    def preview(self, rows: list[int] | None) -> None:
        """Show what `fit` would train on."""
        self._read_training_data()
        log.info("\n".join(self.model.preview(rows)))

    def _read_training_data(self) -> None:
        attach(self.trainer, self.model, self.data)
        self.data.prepare_data()
        self.model.read_training_data()

    # Training

    def fit(self, fold_job: Callable[[Json], "Job"]) -> None:
        """Train, test the best weights, and export them. `fold_job` makes this job with other data settings."""
        trainer = self.trainer
        if self.config["trainer"]["devices"] == "auto":
            announce_automatic_devices(trainer, self.model.warnings)
        self._read_training_data()
        self.export.check_access(trainer)
        self.export.upload_after_fit = False
        if is_trial(trainer):
            require(self.ckpt_path in (None, "last"), "trainer.fast_dev_run starts afresh: leave out --ckpt_path.")
            self.train(None, None)
            self._show_results()
            return
        folder, checkpoint = on_main_process(trainer, lambda: self.runs.open(self.ckpt_path))
        self._fit_earlier_folds(folder, fold_job)
        self.train(folder, checkpoint)
        self._show_results()
        log.info(where_to_look(folder))
        self.export.upload(self.model)

    def train(self, folder: Path | None, checkpoint: Path | None) -> None:
        """Train in a run folder, from a checkpoint if there is one, and then test."""
        trainer = self.trainer
        report = Report(self.config)
        self._add(self.early_stopping, self.export, report)
        if folder is not None:
            program = "python cli.py" if Path(sys.argv[0]).parts == ("cli.py",) else "litpolicy"
            report.command = f"{program} fit --config {shlex.quote(str(folder / 'config.yaml'))}"
            set_root_folder(trainer, folder)
            self._add(SaveConfig(folder, self.config, Path.cwd()))
            if self.config["trainer"]["logger"] is not False:
                resumed_at = None
                if checkpoint is not None and trainer.is_global_zero:
                    resumed_at = read_checkpoint(checkpoint)["global_step"]
                trainer.loggers = [RunLogger(folder, resumed_at), *trainer.loggers]
        trainer.fit(self.model, datamodule=self.data, ckpt_path=checkpoint, weights_only=True)
        if self.data.is_scored("test") and trainer.limit_test_batches:
            trainer.test(self.model, datamodule=self.data, verbose=False)

    def _fit_earlier_folds(self, folder: Path, fold_job: Callable[[Json], "Job"]) -> None:
        """Train each fold as a whole run within the run's folder, so that a relaunch goes on where it stopped."""
        folds = self.data.earlier_folds()
        for number, changes in enumerate(folds, 1):
            log.info(f"Fold {number} of {len(folds) + 1}")
            fold = fold_job(changes)
            place = folder / f"fold_{number}"
            last = place / "checkpoints" / LAST
            fold.train(place, last if fold.trainer.strategy.broadcast(last.is_file()) else None)
            self.data.pool(fold.data)
        if folds:
            log.info(f"Fold {len(folds) + 1} of {len(folds) + 1}")

    def _show_results(self) -> None:
        record = self.model.record
        kept = f"; kept update {record.best_update:,}" if record.best_update else ""
        log.info("")
        worse = setback(record.final_results(), self.data)
        if worse:
            log.warning(worse)
        log.info(f"Trained for {self.trainer.global_step:,} updates{kept}.")
        log.info(summary(record.final_results(), ("val", "test"), self.data))
        log.info(headline(record.final_results(), self.data))

    # Using a run. None of this changes its report or its export.

    def score(self, split: str) -> None:
        """Score a run's weights on `val` or `test`."""
        checkpoint = self.weights()
        if self.output is not None:
            run = _run_of(checkpoint)
            self._add(ScoredRows(self.output, data_of_run(run) if run else ()))
        evaluate = self.trainer.validate if split == "val" else self.trainer.test
        evaluate(self.model, datamodule=self.data, ckpt_path=checkpoint, weights_only=True, verbose=False)
        results = self.model.record.final_results()
        require(results[split], f"There is no {split} split to score. Set data.{split}_fraction.")
        log.info(summary(results, (split,), self.data))

    def predict(self, samples: int | None = None, temperature: float | None = None) -> None:
        """Write a run's answer for each row of the data, or some sampled ones."""
        require(temperature is None or samples is not None, "--temperature is for sampled answers. Add --samples N.")
        if samples is not None:
            model = answering_model(self.model, self.data, "--samples")
            if temperature is not None:
                model.sampling = at_temperature(model.sampling, temperature)
        # What a search has found only grows, so its last checkpoint has the best of it.
        search = self.data.search_task() if isinstance(self.data, TextRows) else None
        takes_the_last = search is not None and search.predicts_alone and self.runs.selected is not None
        checkpoint = self.weights("last" if takes_the_last else None)
        run = _run_of(checkpoint)
        output = self.output or (run or Path()) / PREDICTIONS
        self._add(Predictions(output, data_of_run(run) if run else (), samples))
        self.trainer.predict(
            self.model, datamodule=self.data, ckpt_path=checkpoint, weights_only=True, return_predictions=False
        )

    def weights(self, default: str | None = None) -> Path | None:
        """Find the checkpoint to use, and say which it is."""
        checkpoint = on_main_process(self.trainer, lambda: self.runs.weights(self.ckpt_path or default))
        starting_model = self.config["model"].get("init_args", {}).get("model_name_or_path")
        if checkpoint is not None:
            log.info(f"Weights: {checkpoint}")
        elif starting_model:
            log.warning(
                f"Warning: no run is selected, so this is the untrained starting model, {starting_model}. For a run's "
                "weights, give its own RUN/config.yaml, or --ckpt_path best for the newest run of this name."
            )
        return checkpoint

    def _add(self, *callbacks: Callback) -> None:
        callbacks_of(self.trainer)[:0] = callbacks


def _run_of(checkpoint: Path | None) -> Path | None:
    """Find the folder of the run that a checkpoint lies in."""
    return checkpoint.parent.parent if checkpoint is not None and checkpoint.parent.name == "checkpoints" else None

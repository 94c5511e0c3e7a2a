"""Write `train_report.json` and `report.html`."""

import statistics
from pathlib import Path
from typing import cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from litpolicy.lightning_modules.core.algorithm import Algorithm
from litpolicy.lightning_modules.core.placement import rows_per_update
from litpolicy.lightning_modules.offline.algorithm import OfflineAlgorithm
from litpolicy.runtime.internals.lightning_internals import callbacks_of, is_trial
from litpolicy.runtime.storage.formats import VERSIONS, replacing, write_json
from litpolicy.runtime.storage.redaction import redacted
from litpolicy.runtime.storage.secrets import known_keys, public, public_config
from litpolicy.runtime.types import Json

from .early_stopping import EarlyStopping
from .reporting.csv_files import write_csv
from .reporting.page import write_page
from .reporting.policy_section import PolicySection, show_policy
from .reporting.summary import setback
from .run.export_files import REPORT, is_already_tested
from .run.folder import folder_of


class Report(Callback):
    """Write the report when training ends, and again when the trained weights have been tested.

    Args:
        config: The config to record. Unset: the arguments of the algorithm and its data.
    """

    def __init__(self, config: Json | None = None) -> None:
        self.config = config
        self._file: Path | None = None
        self._policy: PolicySection | None = None
        self.command: str | None = None  # that repeats the run

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Find the run folder."""
        folder = folder_of(trainer)
        self._file = folder / REPORT
        self._policy = None
        cast(Algorithm, pl_module).run_folder = None if is_trial(trainer) else folder

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write the report of the best weights, also where the callback that restores them comes after this one."""
        callbacks = callbacks_of(trainer)
        for callback in callbacks[callbacks.index(self) :]:
            if isinstance(callback, EarlyStopping):
                callback.on_fit_end(trainer, pl_module)
        self._write(trainer, cast(Algorithm, pl_module))

    def _write(self, trainer: Trainer, module: Algorithm) -> None:
        """Write the report, unless that would only take the test results out of it."""
        if self._file is None or not trainer.is_global_zero or is_trial(trainer):
            return
        if not is_already_tested(self._file.parent, module):
            if self._policy is None and isinstance(module, OfflineAlgorithm):
                self._policy = show_policy(module)
            report = self._report(trainer, module)
            write_page(self._file.parent, report, module, self.command, self._policy)
            for name, table in module.tables.items():
                with replacing(self._file.with_name(f"{name}.csv")) as scratch:
                    write_csv(table, scratch)
            write_json(self._file, report)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Add the test results, unless they are those of another checkpoint."""
        if trainer.ckpt_path is None:
            self._write(trainer, cast(Algorithm, pl_module))

    def _report(self, trainer: Trainer, module: Algorithm) -> Json:
        record = module.record
        data = module.data
        device = trainer.strategy.root_device
        arguments = {"model": module.arguments, "data": data.arguments}
        seconds = list(module.clock.update_seconds)[1:]
        account = data.account()
        results = record.final_results()
        worse = setback(results, data)
        return {
            "format_version": VERSIONS["report"],
            "worse_than_before": worse is not None,
            "algorithm": type(module).__name__,
            "config": public_config(self.config or arguments, known_keys(type(module), type(data))),
            "dataset": redacted(public(data.describe())),
            "input": account and account.as_json(),
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "processes": trainer.world_size,
            "precision": trainer.precision,
            "rows_per_update": rows_per_update(trainer, data.batch_size),
            **module.provenance(),
            "updates": trainer.global_step,
            "best_update": record.best_update,
            "skipped_updates": record.skipped_updates,
            "seconds_per_update": statistics.median(seconds) if seconds else None,
            "training_time_seconds": record.training_seconds,
            "warnings": redacted([*filter(None, [worse]), *data.warnings, *module.warnings]),
            "policy": self._policy and self._policy.profile.as_json(),
            "percent_metrics": list(data.percent_metrics),
            "results": results,
        }

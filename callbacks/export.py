"""Write a run's `export/`, and upload it."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import cast

from lightning.pytorch import Callback, LightningModule, Trainer

from litpolicy.lightning_modules.core.algorithm import Algorithm
from litpolicy.lightning_modules.core.lightning_internals import is_trial
from litpolicy.runtime.messages import log

from .reporting.model_card import model_card
from .run import hub
from .run.export_files import CARD, REPORT, is_already_tested, sealed, updating
from .run.folder import folder_of, on_main_process


class Export(Callback):
    """Write the trained policy to export/ when training ends, and upload it if asked to.

    Args:
        merge_lora: Export merged weights, not the adapter.
        repo_id: The Hub repository to upload the export to. Unset: nothing leaves the machine.
        private: Whether that repository is private.
    """

    def __init__(self, merge_lora: bool = False, repo_id: str | None = None, private: bool = True) -> None:
        self.merge_lora = merge_lora
        self.repo_id = repo_id
        self.private = private
        self.upload_after_fit = True  # the command line uploads later, once the report has the test results
        self._folder: Path | None = None
        self._checked = False
        self._written = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Check the token and its access before any time is spent."""
        if stage == "fit":
            self._folder = folder_of(trainer) / "export"
            self.check_access(trainer)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Export the task's findings again, since the test may have added to them."""
        if self._written and self._folder is not None and trainer.ckpt_path is None:
            with updating(self._folder) as scratch:
                cast(Algorithm, pl_module).export_after_test(scratch)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Write the export. By now the best weights and the report are in place, whatever the callbacks' order."""
        if self._folder is None or is_trial(trainer):
            return
        module = cast(Algorithm, pl_module)
        if stage == "fit":
            with module.ready_to_export(merge_lora=self.merge_lora):
                if trainer.is_global_zero:
                    self._write(module, self._folder)
        elif stage == "test" and self._written and trainer.ckpt_path is None:
            with updating(self._folder) as scratch:
                _describe(module, scratch)
        if stage == "fit" and self.upload_after_fit:
            self.upload()

    def _write(self, module: Algorithm, folder: Path) -> None:
        with updating(folder) as scratch:
            module.export(scratch, merge_lora=self.merge_lora)
            _describe(module, scratch)
            if is_already_tested(folder.parent, module):  # a finished run, launched again
                for name in (CARD, *_findings(module)):
                    if (folder / name).is_file():
                        (scratch / name).unlink()
        self._written = True

    def check_access(self, trainer: Trainer) -> None:
        """Prove, once, that the upload can work."""
        repo_id = self.repo_id
        if repo_id is not None and not self._checked and not is_trial(trainer):
            self.repo_id = on_main_process(trainer, lambda: hub.check_access(repo_id, private=self.private))
            self._checked = True

    def upload(self) -> None:
        """Upload the export, if that was asked for. A failure is reported, and does not fail the run."""
        if self.repo_id is None or self._folder is None or not self._written:
            return
        try:
            hub.upload(self._folder, self.repo_id)
        except Exception as error:  # nothing that goes wrong here may cost the run
            retry = hub.retry_command(self._folder, self.repo_id, private=self.private)
            log.warning(f"The upload failed ({hub.reason(error)}). The export is safe; to try again, run:\n  {retry}")
        else:
            log.info(f"Uploaded the export to {self.repo_id} on the Hub.")


def _describe(module: Algorithm, folder: Path) -> None:
    """Write the model card, and a copy of the report from the folder above."""
    (folder / CARD).write_text(sealed(model_card(module)), "utf-8")
    if (folder.parent / REPORT).is_file():
        shutil.copyfile(folder.parent / REPORT, folder / REPORT)


def _findings(module: Algorithm) -> list[str]:
    """List the names of the task's own files, to which a test may have added."""
    with tempfile.TemporaryDirectory() as folder:
        module.data.export(Path(folder))
        return os.listdir(folder)

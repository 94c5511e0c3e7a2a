"""Write a run's `export/`, and upload it."""

import shutil
from pathlib import Path
from typing import Literal, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from litpolicy.errors import RunError, require
from litpolicy.lightning_modules.core.algorithm import Algorithm
from litpolicy.lm.hub.saving import dtype_name
from litpolicy.runtime.internals.lightning_internals import is_trial
from litpolicy.runtime.messages import log
from litpolicy.runtime.storage.formats import write_json

from .reporting.model_card import model_card
from .reporting.summary import setback
from .run import hub
from .run.export_files import CARD, REPORT, is_already_tested, sealed, stored_report, updating
from .run.folder import folder_of, on_main_process
from .run.upload_files import files_in, findings, stage_upload

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Export(Callback):
    """Write the trained policy to export/ when training ends, and upload it if asked to.

    Args:
        merge_lora: Export merged weights, not the adapter.
        repo_id: The Hub repository to upload the export to. Unset: nothing leaves the machine.
        private: Whether that repository is private.
        dtype: What a language model's weights are rounded to, after any merge in fp32. Checkpoints stay in fp32.
    """

    def __init__(
        self,
        merge_lora: bool = False,
        repo_id: str | None = None,
        private: bool = True,
        dtype: Literal["float32", "bfloat16", "float16"] = "float32",
    ) -> None:
        require(dtype_name(dtype) in DTYPES, f"export.dtype must be float32, bfloat16 or float16, not {dtype}.")
        self.dtype = DTYPES[dtype_name(dtype)]  # from Python, torch's own dtypes do too
        self.merge_lora = merge_lora
        self.repo_id = repo_id
        self.private = private
        self.upload_after_fit = True  # the command line uploads later, once the report has the test results
        self._folder: Path | None = None
        self._checked = False
        self._written: list[str] = []  # the files of the algorithm's export

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Check the token and its access before any time is spent."""
        if stage == "fit":
            self._folder = folder_of(trainer) / "export"
            self.check_access(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Refuse, before training, what could not be exported after it."""
        cast(Algorithm, pl_module).check_export(merge_lora=self.merge_lora, dtype=self.dtype)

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
        folder = self._folder
        if stage == "fit":
            with module.ready_to_export(merge_lora=self.merge_lora):
                on_main_process(trainer, lambda: self._write(module, folder))
        elif stage == "test" and self._written and trainer.ckpt_path is None:
            with updating(folder) as scratch:
                _describe(module, scratch, self.dtype)
        if stage == "fit" and self.upload_after_fit:
            self.upload(module)

    def _write(self, module: Algorithm, folder: Path) -> None:
        with updating(folder) as scratch:
            module.export(scratch, merge_lora=self.merge_lora, dtype=self.dtype)
            written = files_in(scratch)
            _describe(module, scratch, self.dtype)
            if is_already_tested(folder.parent, module):  # a finished run, launched again
                for name in (CARD, *findings(module)):
                    if (folder / name).is_file():
                        (scratch / name).unlink()
        self._written = written

    def check_access(self, trainer: Trainer) -> None:
        """Prove, once, that the upload can work."""
        repo_id = self.repo_id
        if repo_id is not None and not self._checked and not is_trial(trainer):
            self.repo_id = on_main_process(trainer, lambda: hub.check_access(repo_id, private=self.private))
            self._checked = True

    def upload(self, module: Algorithm) -> None:
        """Upload the model, its card and its scores, if that was asked for and the run did not end worse than it began.

        Raises:
            RunError: The upload failed. The export is kept.
        """
        if self.repo_id is None or self._folder is None or not self._written:
            return
        card = model_card(module, dtype=self.dtype, for_upload=True)
        staged = stage_upload(self._folder, self._written, module, card, stored_report(self._folder.parent))
        command = hub.upload_command(staged, self.repo_id, private=self.private)
        if setback(module.record.final_results(), module.data):
            log.warning(
                f"Nothing was uploaded, since the run ended worse than it began. To upload it anyway:\n  {command}"
            )
            return
        try:
            hub.upload(staged, self.repo_id)
        except Exception as error:  # the client raises its HTTP library's errors as well as its own
            raise RunError(
                f"The upload failed ({hub.reason(error)}). The export is safe; to try again, run:\n  {command}"
            ) from None
        shutil.rmtree(staged)
        log.info(f"Uploaded the export to {self.repo_id} on the Hub.")


def _describe(module: Algorithm, folder: Path, dtype: torch.dtype) -> None:
    """Write the model card, and a copy of the report from the folder above."""
    (folder / CARD).write_text(sealed(model_card(module, dtype=dtype)), "utf-8")
    report = stored_report(folder.parent)
    if report:
        write_json(folder / REPORT, report)

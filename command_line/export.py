"""The `export` command: write any checkpoint as an export, without training and without changing its run."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from litpolicy.callbacks.reporting.model_card import Weights, model_card
from litpolicy.callbacks.run import hub
from litpolicy.callbacks.run.export_files import CARD, REPORT, sealed, stored_report
from litpolicy.callbacks.run.folder import Runs, require_writable
from litpolicy.callbacks.run.upload_files import files_in, stage_upload
from litpolicy.errors import UsageError, require
from litpolicy.lightning_modules.core.checkpoints.files import BEST, read_checkpoint
from litpolicy.lightning_modules.core.record import Record
from litpolicy.runtime.messages import log
from litpolicy.runtime.storage.formats import write_json
from litpolicy.runtime.types import Json

from .job import Job

# One CPU process that predicts nothing. It only loads the checkpoint, so a cluster's run exports on any machine.
LOADING_TRAINER = {
    "accelerator": "cpu",
    "strategy": "auto",
    "devices": 1,
    "num_nodes": 1,
    "logger": False,
    "callbacks": None,
    "plugins": None,
    "profiler": None,
    "fast_dev_run": False,
    "limit_predict_batches": 0,
}


def export(job: Job) -> None:
    """Write the checkpoint that the job names to its output folder."""
    require(job.output, "export needs a folder to write to, as in: --output policy")
    folder = Path(str(job.output)).expanduser()
    _require_empty(folder)
    checkpoint = _checkpoint(job.runs, job.ckpt_path)
    run = checkpoint.parent.parent
    report = stored_report(run) if checkpoint.parent.name == "checkpoints" else {}
    dtype = job.export.dtype
    with _filling(folder) as scratch:
        weights = _weights_in(checkpoint, report)
        job.trainer.predict(job.model, datamodule=job.data, ckpt_path=checkpoint, weights_only=True)
        job.model.check_export(merge_lora=job.export.merge_lora, dtype=dtype)
        job.model.export(scratch, merge_lora=job.export.merge_lora, dtype=dtype)
        written = files_in(scratch)
        (scratch / CARD).write_text(sealed(model_card(job.model, weights, dtype=dtype)), "utf-8")
        if weights.has_report:
            write_json(scratch / REPORT, report)
    log.info(f"Exported update {weights.update:,} from {checkpoint} to {folder}")
    if job.export.repo_id:
        card = model_card(job.model, weights, dtype=dtype, for_upload=True)
        staged = stage_upload(folder, written, job.model, card, report if weights.has_report else {})
        command = hub.upload_command(staged, job.export.repo_id, private=job.export.private)
        log.info(f"Only fit uploads to export.repo_id. To put these weights there instead, run:\n  {command}")


def _require_empty(folder: Path) -> None:
    require(not folder.exists() or folder.is_dir(), f"output: {folder} is a file. Name a new or empty folder.")
    require(not any(folder.glob("*")), f"output: {folder} is not empty. Name a new or empty folder.")


def _checkpoint(runs: Runs, asked: str | None) -> Path:
    """Find the very checkpoint that is asked for. Neither another one nor another run's stands in for it."""
    checkpoint = runs.weights(asked)
    if checkpoint is None:
        raise UsageError("export needs trained weights. Give --config RUN/config.yaml, or --ckpt_path.")
    require(
        asked != "best" or checkpoint.name == BEST,
        f"{checkpoint.parent.parent} has no {BEST}. For its last weights, give --ckpt_path last.",
    )
    return checkpoint


def _weights_in(file: Path, report: Json) -> Weights:
    """Describe a checkpoint's weights. The run's report counts only if they are the ones that the run kept."""
    checkpoint = read_checkpoint(file)
    update = checkpoint["global_step"]
    record = Record(**checkpoint["litpolicy"]["record"])
    source = report.get("dataset", {}).get("source")
    if report and update == (report["best_update"] or report["updates"]):
        return Weights(update, source, report["results"], report["warnings"], has_report=True)
    scores = dict(record.history.get("val", [])).get(update, {})
    results = {"val_before": record.results.get("val_before", {}), "val": scores, "test": {}}
    return Weights(update, source, results, record.warnings, has_report=False)


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder, whose files move into `folder` once all are written. A failure leaves nothing."""
    is_new = not folder.exists()
    require_writable(folder, "Name another folder.")
    try:
        with tempfile.TemporaryDirectory(prefix=".partial", dir=folder) as scratch:
            yield Path(scratch)
            for file in list(Path(scratch).iterdir()):
                file.rename(folder / file.name)
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()

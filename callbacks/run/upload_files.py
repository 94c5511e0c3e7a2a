"""What leaves the machine: the model's files that we wrote, its card and its scores, without any local path."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from litpolicy.data.text.splits import record
from litpolicy.lightning_modules.core.algorithm import Algorithm
from litpolicy.lightning_modules.core.checkpoints.shard_files import link_or_copy
from litpolicy.runtime.storage.formats import write_json
from litpolicy.runtime.types import Json

from .export_files import CARD, REPORT

NEVER = (record.FILE,)  # it tells which prompts were in the training data
TASKS_MODEL = ("expressions.json",)  # of the files that a task adds, the one that is its model
SCORES = ("format_version", "algorithm", "hub_commits", "updates", "best_update", "results")  # of the report


def files_in(folder: Path) -> list[str]:
    """List a folder's files, at any depth."""
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


def findings(module: Algorithm) -> list[str]:
    """List the files that the task adds to an export. They may show its data."""
    with tempfile.TemporaryDirectory() as folder:
        module.data.export(Path(folder))
        return files_in(Path(folder))


def stage_upload(export: Path, written: Iterable[str], module: Algorithm, card: str, report: Json) -> Path:
    """Put what is to be uploaded in a folder beside the export, and return it.

    Args:
        written: The files that the algorithm's `export` wrote. Any others in the folder are the user's.
    """
    staged = export.parent / f".{export.name}.upload"
    shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir()
    of_the_task = set(findings(module))
    for name in (set(written) - of_the_task - {*NEVER, CARD, REPORT}) | (of_the_task & set(TASKS_MODEL)):
        (staged / name).parent.mkdir(parents=True, exist_ok=True)
        _copy(export / name, staged / name)
    (staged / CARD).write_text(card, "utf-8")
    if report:
        write_json(staged / REPORT, _without_paths({key: report[key] for key in SCORES if key in report}))
    return staged


def _copy(source: Path, target: Path) -> None:
    """Link a file. Settings that name a local path, as an adapter's name its base, are written anew."""
    if source.name.endswith(("config.json", "litpolicy.json")):
        settings = json.loads(source.read_text("utf-8"))
        if _without_paths(settings) != settings:
            target.write_text(json.dumps(_without_paths(settings), indent=2) + "\n", "utf-8")
            return
    link_or_copy(source, target)


def _without_paths(settings: Json) -> Json:
    return {key: _last_part(value) for key, value in settings.items()}


def _last_part(value: object) -> object:
    if isinstance(value, dict):
        return _without_paths(value)
    if isinstance(value, list):
        return [_last_part(item) for item in value]
    is_path = isinstance(value, str) and len(Path(value).parts) > 1 and os.path.exists(value)
    return Path(str(value)).name if is_path else value

"""Bring `export/` up to date without losing anything at any moment: the user's files stay, and so do test results."""

import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from litpolicy.lightning_modules.core.algorithm import Algorithm
from litpolicy.runtime.messages import log
from litpolicy.runtime.storage.formats import finite
from litpolicy.runtime.storage.migrations import upgrade
from litpolicy.runtime.types import Json

REPORT = "train_report.json"
CARD = "README.md"
# Files of an earlier export that would be loaded in place of the new one, or beside it.
WEIGHTS = (
    *("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"),
    *("adapter_model.safetensors", "adapter_config.json"),
)
_SEAL = "\n<!-- Written by litpolicy. Checksum: "


def is_weights(name: str) -> bool:
    """Whether a file's name is one that an export's weights may have."""
    return any(fnmatch(name, pattern) for pattern in WEIGHTS)


def stored_report(run: Path) -> Json:
    """Read the report in a run folder. Without one, the result is empty."""
    try:
        report = dict(json.loads((run / REPORT).read_text("utf-8")))
        upgrade("report", report, run / REPORT)
    except (OSError, ValueError):
        return {}
    return report


def is_already_tested(run: Path, module: Algorithm) -> bool:
    """Whether the run folder's report is of these very weights, and has test results that the module lacks."""
    report = stored_report(run)
    results = module.record.final_results()
    stored = report.get("results", {})
    return (
        bool(stored.get("test"))
        and not results["test"]
        and (report["updates"], report["best_update"]) == (module.global_step, module.record.best_update)
        and all(stored[split] == finite(results[split]) for split in ("train", "val"))
    )


@contextmanager
def updating(export: Path) -> Iterator[Path]:
    """Yield a scratch folder. Once all is written, each of its files replaces the export's file of that name."""
    scratch = export.with_name(".export.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        names = os.listdir(scratch)
        if not export.exists():
            scratch.rename(export)
            return
        if CARD in names:
            _keep_edited_card(export)
        shutil.copytree(scratch, export, copy_function=_move, dirs_exist_ok=True)
        if any(map(is_weights, names)):
            for name in os.listdir(export):
                if is_weights(name) and name not in names:
                    (export / name).unlink()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _move(source: str, target: str) -> None:
    with open(source, "rb+") as file:
        os.fsync(file.fileno())
    shutil.move(source, target)


def sealed(card: str) -> str:
    """Add a checksum to a model card, by which a later export sees whether it was edited."""
    return f"{card}{_SEAL}{hashlib.sha256(card.encode()).hexdigest()[:12]} -->\n"


def _keep_edited_card(export: Path) -> None:
    card = export / CARD
    if not card.is_file():
        return
    text = card.read_text("utf-8", errors="replace")
    if text != sealed(text.partition(_SEAL)[0]):
        names = (export / f"README.{number}.md" for number in itertools.count(1))
        kept = next(name for name in names if not name.exists())
        shutil.copyfile(card, kept)
        log.info(f"{card} may have been edited, so it is kept as {kept.name}.")

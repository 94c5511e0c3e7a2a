"""Run folders: `<root>/<name>/version_N`, each held by one job at a time."""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar, cast

from filelock import BaseFileLock, FileLock, Timeout
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import MLFlowLogger

from litpolicy.errors import UsageError, brief, require, summary_of
from litpolicy.lightning_modules.core.checkpoints.files import BEST, LAST, duplicate
from litpolicy.runtime.messages import log

from .export_files import stored_report

T = TypeVar("T")


def folder_of(trainer: Trainer) -> Path:
    """Find where a Trainer's run leaves its files. Every process must call this together."""
    is_a_store = isinstance(trainer.logger, MLFlowLogger)  # which takes each folder in it for an experiment
    return Path((None if is_a_store else trainer.log_dir) or trainer.default_root_dir)


def on_main_process(trainer: Trainer, function: Callable[[], T]) -> T:
    """Run something once, and give every process its result or its short error."""
    result = None
    problem = None
    if trainer.is_global_zero:
        try:
            result = function()
        except UsageError as error:
            problem = str(error)
    result, problem = trainer.strategy.broadcast((result, problem))
    require(problem is None, str(problem))
    return cast(T, result)


@contextmanager
def explaining_disk_errors() -> Iterator[None]:
    """Turn a full disk or a read-only folder into the short error, whatever exception a writer makes of it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UsageError) or summary_of(error):
            raise
        if re.search("No space left on device|quota exceeded", str(error)):
            raise UsageError("The disk is full. The checkpoints are intact: go on with --ckpt_path last.") from error
        if re.search("Read-only file system|Permission denied", str(error)):
            raise UsageError(
                f"A file is out of reach ({brief(error)}). Any checkpoints are intact: give access to it, and go on "
                "with --ckpt_path last."
            ) from error
        raise


def require_writable(folder: Path, way_out: str) -> None:
    """Refuse a folder that cannot be written in. It is tried, since permissions, mounts and quotas all have a say."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"?")
    except OSError as error:
        raise UsageError(f"Cannot write in {folder} ({error.strerror}). {way_out}") from error


def is_a_runs_config(file: Path) -> bool:
    """Whether a config lies in the folder of a run that has saved any weights."""
    return file.name == "config.yaml" and any(file.with_name(name).is_dir() for name in ("checkpoints", "export"))


class Runs:
    """The runs of one name.

    Args:
        root: The folder that holds their versions.
        configs: The config files given. A run's own `config.yaml` among them selects that run.
    """

    def __init__(self, root: Path, configs: list[Path]) -> None:
        self.root = root
        self.selected = next((config.parent for config in configs if is_a_runs_config(config)), None)
        self._lock: BaseFileLock | None = None
        self._made: Path | None = None

    def weights(self, asked: str | None) -> Path | None:
        """Find the checkpoint that `--ckpt_path` names, or else the selected run's best."""
        if asked is not None and asked not in ("best", "last"):
            require(Path(asked).expanduser().is_file(), f"ckpt_path: {asked} does not exist.")
            return Path(asked).expanduser()
        if asked is None and self.selected is None:
            return None
        run = self.selected or self._newest()
        if run is None:
            raise UsageError(f"ckpt_path={asked}: there is no run in {self.root}.")
        files = [run / "checkpoints" / f"{name}.ckpt" for name in (asked or "best", "last")]
        require(any(file.is_file() for file in files), f"{run} has no checkpoint. Train it, or use its export.")
        report = {} if files[0].is_file() else stored_report(run)
        require(
            report.get("best_update") in (None, report.get("updates")),
            f"{run} has no {BEST} any more. Its export has those weights; for the last ones, give --ckpt_path last.",
        )
        return next(file for file in files if file.is_file())

    def open(self, asked: str | None) -> tuple[Path, Path | None]:
        """Lock the folder to train in. Returns it, and the checkpoint to continue from."""
        folder, checkpoint = self._where_last_stopped() if asked == "last" else self._starting_from(asked)
        for place in (folder, folder / "checkpoints", folder / "export"):
            if place.is_dir():
                require_writable(place, "Make it writable, or go on from a copy of the run.")
        self._lock = FileLock(folder / ".lock")
        try:
            self._lock.acquire(timeout=0)
        except Timeout as error:
            self._made = None
            raise UsageError(f"{folder} is in use by another job. Wait for it, or use another --name.") from error
        if checkpoint:
            log.info(f"Continuing from {checkpoint}")
        return folder, checkpoint

    def _where_last_stopped(self) -> tuple[Path, Path | None]:
        folder = self.selected or self._newest() or self._make()
        checkpoint = folder / "checkpoints" / LAST
        if checkpoint.is_file():
            return folder, checkpoint
        if (folder / "export").exists():  # training afresh would overwrite it
            log.info(f"{folder} is finished and has no checkpoint, so a new run starts.")
            return self._make(), None
        return folder, None

    def _starting_from(self, asked: str | None) -> tuple[Path, Path | None]:
        checkpoint = self.weights(asked) if asked else None
        if checkpoint is None:
            return self._make(), None
        if checkpoint.parts[-2:] == ("checkpoints", LAST):
            return checkpoint.parent.parent, checkpoint
        folder = self._make()  # going on from an older checkpoint must not overwrite what came after it
        if checkpoint.with_name(BEST).is_file():
            duplicate(checkpoint.with_name(BEST), folder / "checkpoints" / BEST)
        return folder, checkpoint

    def release(self, *, discard: bool = False) -> None:
        """Unlock the folder. `discard` removes it, if this job made it."""
        if self._lock is not None:
            self._lock.release()
        if discard and self._made is not None:
            shutil.rmtree(self._made, ignore_errors=True)

    def _newest(self) -> Path | None:
        found = [folder for folder in self.root.glob("version_*") if re.fullmatch(r"version_\d+", folder.name)]
        return max(found, key=_number, default=None)

    def _make(self) -> Path:
        """Make the next free version. Of two jobs that race for a number, only one can make its folder."""
        while self._made is None:
            newest = self._newest()
            folder = self.root / f"version_{_number(newest) + 1 if newest else 0}"
            try:
                folder.mkdir(parents=True)
                self._made = folder
            except OSError as error:
                require(folder.exists(), f"Cannot make {folder} ({brief(error)}). Set trainer.default_root_dir.")
        return self._made


def _number(folder: Path) -> int:
    return int(folder.name.removeprefix("version_"))

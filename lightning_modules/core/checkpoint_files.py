"""Read and write checkpoint files, so that a good one is never lost and a damaged one never loaded."""

import os
import pickle
import shutil
import zipfile
from pathlib import Path

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.formats import replacing
from litpolicy.runtime.process import hand_back_freed_memory
from litpolicy.runtime.types import Checkpoint

LAST = "last.ckpt"
BEST = "best.ckpt"
PREVIOUS = "previous.ckpt"


def read_checkpoint(path: Path) -> Checkpoint:
    """Load tensors and plain values only, after checking the file's checksums, which torch does not."""
    require(path.is_file(), f"The checkpoint {path} does not exist.")
    hand_back_freed_memory()  # the file is mapped, beside whatever the heap holds
    checkpoint = _intact(path)
    if checkpoint is not None:
        return checkpoint
    message = f"{path} is damaged, or is not a litpolicy checkpoint."
    before = path.with_name(PREVIOUS)
    offered = _intact(before) if path.name == LAST else None
    if offered is not None:
        message += f" To go on from update {offered['global_step']:,} instead, use --ckpt_path {before}"
    raise UsageError(message)


def _intact(path: Path) -> Checkpoint | None:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                return None
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=os.name != "nt")
    except (RuntimeError, OSError, EOFError, ValueError, pickle.UnpicklingError, zipfile.BadZipFile):
        return None
    return checkpoint if isinstance(checkpoint, dict) and "litpolicy" in checkpoint else None


def duplicate(source: Path, target: Path) -> None:
    """Give a file a second name, in one step."""
    with replacing(target) as scratch:
        try:
            os.link(source, scratch)
        except OSError:  # a file system without hard links
            shutil.copyfile(source, scratch)


class AtomicIO(TorchCheckpointIO):
    """Writes checkpoints atomically. Lightning's writer builds them in memory, and may move them across disks."""

    def save_checkpoint(self, checkpoint: Checkpoint, path: str | Path, storage_options: object = None) -> None:
        """Write a checkpoint beside its place, and then rename it."""
        try:
            with replacing(Path(path)) as scratch:
                torch.save(checkpoint, scratch)
        except (OSError, RuntimeError) as error:  # torch reports a full disk as a failed assertion
            cause = brief(error.strerror) if isinstance(error, OSError) else "is the disk full?"
            raise UsageError(
                f"Cannot write {path} ({cause}). The earlier checkpoints are intact: go on with --ckpt_path last."
            ) from error

    def load_checkpoint(self, path: str | Path, *args: object, **kwargs: object) -> Checkpoint:
        """Read a checkpoint with `read_checkpoint`."""
        return read_checkpoint(Path(path))

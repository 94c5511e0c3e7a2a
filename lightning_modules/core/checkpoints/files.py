"""Read and write checkpoint files, so that a good one is never lost and a damaged one never loaded."""

import os
import pickle
import zipfile
from pathlib import Path

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.machine.process import hand_back_freed_memory
from litpolicy.runtime.storage.formats import VERSIONS, replacing
from litpolicy.runtime.storage.migrations import upgrade
from litpolicy.runtime.types import Checkpoint

from .shard_files import SHARDS, Shards, link_or_copy, remove_other_shards

LAST = "last.ckpt"
BEST = "best.ckpt"
PREVIOUS = "previous.ckpt"


def read_checkpoint(path: Path) -> Checkpoint:
    """Load tensors and plain values only, after checking the file's checksums, which torch does not.

    Of a sharded checkpoint, the shards are only looked for. `shards_of` leads to them.
    """
    require(path.is_file(), f"The checkpoint {path} does not exist.")
    hand_back_freed_memory()  # the file is mapped, beside whatever the heap holds
    checkpoint = _intact(path)
    if checkpoint is None:
        raise UsageError(f"{path} is damaged, or is not a litpolicy checkpoint.{way_back(path)}")
    upgrade("checkpoint", checkpoint, path)
    shards = shards_of(checkpoint)
    missing = shards and shards.missing()
    if missing:
        raise UsageError(f"{path} lacks a shard: {missing} is missing or cut short.{way_back(path)}")
    return checkpoint


def way_back(path: Path) -> str:
    """Offer the checkpoint before the last, if that is sound."""
    before = path.with_name(PREVIOUS)
    offered = _intact(before) if path.name == LAST else None
    shards = shards_of(offered) if offered else None
    if offered is None or (shards and (shards.missing() or shards.damaged())):
        return ""
    return f" To go on from update {offered['global_step']:,} instead, use --ckpt_path {before}"


def shards_of(checkpoint: Checkpoint) -> Shards | None:
    """Find the shards of a checkpoint that has any."""
    facts = checkpoint.get("litpolicy", {}).get("shards")
    return None if facts is None else Shards(Path(facts["checkpoint"]), facts)


def _intact(path: Path, *, verify: bool = True) -> Checkpoint | None:
    try:
        with zipfile.ZipFile(path) as archive:
            if verify and archive.testzip() is not None:
                return None
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=os.name != "nt")
    except (RuntimeError, OSError, EOFError, ValueError, pickle.UnpicklingError, zipfile.BadZipFile):
        return None
    if not isinstance(checkpoint, dict) or "litpolicy" not in checkpoint:
        return None
    if "shards" in checkpoint["litpolicy"]:  # it may have moved since it was written
        checkpoint["litpolicy"]["shards"]["checkpoint"] = str(path)
    return checkpoint


def duplicate(source: Path, target: Path) -> None:
    """Give a checkpoint a second name, in one step."""
    shards = _shards_in(source) if source.parent != target.parent else None
    if shards is not None and not shards.missing():
        shards.copy_beside(target)
    with replacing(target) as scratch:
        link_or_copy(source, scratch)


def rewrite_outdated(folder: Path) -> None:
    """Store a folder's checkpoints of an earlier format in today's, since they may hold what is no longer stored."""
    for path in (folder / name for name in (BEST, LAST, PREVIOUS)):
        checkpoint = _intact(path, verify=False)
        if checkpoint and checkpoint["litpolicy"].get("format_version") != VERSIONS["checkpoint"] and _intact(path):
            AtomicIO().save_checkpoint(read_checkpoint(path), path)


def remove_unused_shards(folder: Path) -> None:
    """Remove the shards that no checkpoint in a folder names."""
    if (folder / SHARDS).is_dir():
        remove_other_shards(folder, filter(None, map(_shards_in, folder.iterdir())))


def _shards_in(path: Path) -> Shards | None:
    checkpoint = _intact(path) if (path.parent / SHARDS).is_dir() else None
    return shards_of(checkpoint) if checkpoint else None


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

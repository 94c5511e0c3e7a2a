"""The tensors of a sharded checkpoint, which torch's distributed checkpoint writes and reads.

The checkpoint itself stays one small file. It names a folder in `shards/` beside it, and is written only once
that folder is complete, so a kill at any moment leaves every checkpoint whole.
"""

import os
import pickle
import secrets
import shutil
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.machine.distributed import all_gather, host_group
from litpolicy.runtime.storage.formats import VERSIONS, check_version, checksum, sync_folder
from litpolicy.runtime.types import Json

SHARDS = "shards"
INDEX = ".metadata"  # torch's name for it
_INDEX_MODULES = ("torch.distributed.checkpoint.metadata",)
_INDEX_CLASSES = {
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.serialization", "_get_layout"),
    *(("torch", name) for name in ("Size", "float32")),
}


def write_shards(tensors: Mapping[str, Tensor], beside: Path, update: int) -> Json:
    """Write each process's part of some tensors to a new folder, and describe it. All must call this together."""
    import torch.distributed.checkpoint as dcp

    processes = dist.get_world_size()
    name = all_gather(f"{update}-{secrets.token_hex(4)}", processes)[0]
    folder = beside / SHARDS / name
    # torch gathers its plans and scatters them again. NCCL would take memory for new connections, when there is least.
    group = host_group()
    try:
        writer = dcp.FileSystemWriter(folder)  # type: ignore[attr-defined]
        index = dcp.save(dict(tensors), storage_writer=writer, process_group=group)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        (cause, _), *_ = error.failures.values()
        shutil.rmtree(folder, ignore_errors=True)
        raise UsageError(
            f"Cannot write {folder} ({brief(getattr(cause, 'strerror', None) or 'is the disk full?')}). The earlier "
            "checkpoints are intact: go on with --ckpt_path last."
        ) from error
    names = sorted({INDEX, *(place.relative_path for place in index.storage_data.values())})
    own = [
        name for name in names if name.startswith(f"__{dist.get_rank()}_") or (name == INDEX and not dist.get_rank())
    ]
    files = {name: [(folder / name).stat().st_size, checksum(folder / name)] for name in own}
    for place in (folder, folder.parent):
        sync_folder(place)
    return {
        "format_version": VERSIONS["shards"],
        "folder": name,
        "files": {name: facts for share in all_gather(files, processes) for name, facts in share.items()},
        "shapes": {name: list(tensor.shape) for name, tensor in tensors.items()},
    }


@dataclass(frozen=True)
class Shards:
    """The shards of one checkpoint.

    Attributes:
        facts: What `write_shards` returned.
    """

    checkpoint: Path
    facts: Json

    @property
    def folder(self) -> Path:
        """Where they are."""
        return self.checkpoint.parent / SHARDS / Path(self.facts["folder"]).name

    def missing(self) -> Path | None:
        """Find a file that is gone or cut short."""
        check_version("shards", self.facts.get("format_version"), self.checkpoint)
        for name, (size, _) in self.facts["files"].items():
            file = self.folder / Path(name).name
            if not file.is_file() or file.stat().st_size != size:
                return file
        return None

    def damaged(self, rank: int = 0, processes: int = 1) -> Path | None:
        """Find a file with a wrong checksum, among this process's share of them."""
        for name, (_, stored) in sorted(self.facts["files"].items())[rank::processes]:
            file = self.folder / Path(name).name
            if checksum(file) != stored:
                return file
        return None

    def read_into(self, tensors: Mapping[str, Tensor]) -> None:
        """Fill whole or distributed tensors, however many processes wrote them. No other process need take part."""
        import torch.distributed.checkpoint as dcp

        with (self.folder / INDEX).open("rb") as file:
            index = _IndexReader(file).load()
        places = {place.relative_path for place in index.storage_data.values()}
        require(places <= self.facts["files"].keys(), f"{self.folder / INDEX} is not that of {self.checkpoint}.")
        reader: Any = dcp.FileSystemReader(self.folder)  # type: ignore[attr-defined]
        reader.read_metadata = lambda *given, **options: index
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            dcp.load(dict(tensors), storage_reader=reader, no_dist=True)  # type: ignore[attr-defined]

    def copy_beside(self, checkpoint: Path) -> None:
        """Give a copy of the checkpoint in another folder its shards, as hard links where that is possible."""
        target = checkpoint.parent / SHARDS / self.folder.name
        if not target.exists():
            shutil.copytree(self.folder, target, copy_function=link_or_copy)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Give a file a second name."""
    try:
        os.link(source, target)
    except OSError:  # a file system without hard links
        shutil.copyfile(source, target)


def remove_other_shards(beside: Path, kept: Iterable[Shards]) -> None:
    """Remove the folders of checkpoints that have been replaced, or whose writing was broken off."""
    for folder in set((beside / SHARDS).glob("*-*")) - {shards.folder for shards in kept}:
        shutil.rmtree(folder, ignore_errors=True)


class _IndexReader(pickle.Unpickler):
    """torch stores its index as a pickle, which could name any function. This makes only the index's own classes."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name) if module in _INDEX_MODULES and name.isidentifier() else None
        if isinstance(found, type) and found.__module__ == module:
            return found
        if module.startswith("pathlib") and name.endswith("Path"):
            return lambda *parts: None  # where it was written
        require((module, name) in _INDEX_CLASSES, f"A checkpoint's index names {brief(f'{module}.{name}', 80)}.")
        return super().find_class(module, name)

"""The record of a model's prompts: which it was trained on, and which were held out, through all its stages."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from litpolicy.data.splits import SPLITS
from litpolicy.errors import UsageError
from litpolicy.runtime.types import Array

FILE = "trained_prompts.npz"


def _no_keys() -> Array:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class PromptRecord:
    """The keys of the prompts in each split. A key is a hash, from which the prompt cannot be read."""

    train: Array = field(default_factory=_no_keys)
    val: Array = field(default_factory=_no_keys)
    test: Array = field(default_factory=_no_keys)

    def of(self, split: str) -> Array:
        """Return the keys of one split."""
        keys: Array = getattr(self, split)
        return keys

    def __or__(self, other: "PromptRecord") -> "PromptRecord":
        """Join the records of two stages. A prompt that either has trained on is held out no longer."""
        train = np.union1d(self.train, other.train)
        val, test = (np.setdiff1d(np.union1d(self.of(split), other.of(split)), train) for split in ("val", "test"))
        return PromptRecord(train, val, test)

    def as_tensors(self) -> dict[str, Tensor]:
        """Return the record as a checkpoint holds it."""
        return {split: torch.tensor(self.of(split)) for split in SPLITS}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "PromptRecord":
        """Read the record of a checkpoint."""
        return cls(*(tensors[split].cpu().numpy().copy() for split in SPLITS))

    def save(self, folder: Path) -> None:
        """Write the record into an export."""
        np.savez(folder / FILE, train=self.train, val=self.val, test=self.test)

    @classmethod
    def load(cls, file: Path) -> "PromptRecord":
        """Read the record of an export."""
        try:
            with np.load(file, allow_pickle=False) as arrays:
                return cls(*(arrays[split] for split in SPLITS))
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise UsageError(f"{file} is damaged. Write the export again with the export command.") from error


NO_PROMPTS = PromptRecord()

"""What every DataModule gives the algorithms and the callbacks."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from litpolicy.errors import require
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.seeds import run_seed

from .loader import Loader

SPLITS = ("train", "val", "test")


class Data(LightningDataModule):
    """Splits, loaders and warnings. A subclass reads its data when first asked, and only once."""

    def __init__(self, batch_size: int, val_fraction: float, test_fraction: float, seed: int | None) -> None:
        super().__init__()
        require(batch_size >= 1, f"data.batch_size must be at least 1, not {batch_size}.")
        require(
            min(val_fraction, test_fraction) >= 0 and val_fraction + test_fraction <= 1,
            "data.val_fraction and data.test_fraction are shares: neither below 0, and together at most 1.",
        )
        self.batch_size = batch_size
        self.val_fraction = val_fraction
        self.test_fraction = test_fraction
        self.seed = run_seed() if seed is None else seed
        self.warnings = Warnings()

    def size(self, split: str) -> int:
        """How many examples `train`, `val`, `test` or `predict` has."""
        raise NotImplementedError

    def is_scored(self, split: str) -> bool:
        """Whether there is anything to evaluate for `val` or `test`."""
        return bool(self.size(split))

    def fetch(self, split: str, indices: Tensor) -> Any:
        """The batch that holds these examples of a split."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """The report's `dataset`. Its `fingerprint` changes whenever the training examples do."""
        raise NotImplementedError

    def export(self, folder: Path) -> None:
        """Add what the task has found to the export."""

    def earlier_folds(self) -> list[dict[str, Any]]:
        """For walk-forward evaluation: the changed settings of each run that comes before this one."""
        return []

    def pool(self, earlier: "Data") -> None:
        """Have this run's test take in that of an earlier fold."""
        raise NotImplementedError

    def setup(self, stage: str) -> None:
        """Read and check the training data now, so that a mistake in it costs no download."""
        if stage == "fit":
            require(
                self.size("train"),
                "No rows are left to train on. Lower data.val_fraction and data.test_fraction, or add data.",
            )

    def train_dataloader(self) -> Loader:
        """Shuffled anew for each epoch."""
        return self._loader("train", self.seed)

    def val_dataloader(self) -> Loader | list[Loader]:
        """No loader at all where there is no validation split."""
        return self._loader("val") if self.is_scored("val") else []

    def test_dataloader(self) -> Loader | list[Loader]:
        """No loader at all where there is no test split."""
        return self._loader("test") if self.is_scored("test") else []

    def predict_dataloader(self) -> Loader:
        """Every row of `path`."""
        return self._loader("predict")

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Batches are made where they are used, so Lightning need not walk through them."""
        return batch

    def _loader(self, split: str, seed: int | None = None) -> Loader:
        return Loader(self.size(split), partial(self.fetch, split), self.batch_size, self.trainer, seed)

"""What every DataModule gives the algorithms and the callbacks."""

import inspect
from functools import partial
from pathlib import Path
from typing import ClassVar

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from litpolicy.data.account import Account
from litpolicy.data.readers.files import FileOptions
from litpolicy.data.readers.in_memory import label, replace_tables
from litpolicy.errors import require
from litpolicy.runtime.internals import lightning_internals
from litpolicy.runtime.messages import Warnings, log
from litpolicy.runtime.seeds import run_seed
from litpolicy.runtime.storage.arguments import constructor_arguments
from litpolicy.runtime.types import Json
from litpolicy.tasks.outcome import Outcome

from .loader import Loader, Shuffle

SCORED_SPLITS = {"validate": "val", "test": "test"}  # by Lightning's stage


class Data(LightningDataModule):
    """Splits, loaders, and the words for a task's results. A subclass reads its data when first asked, and only once.

    Attributes:
        headline_metric: The metric that the default `headline` is about.
        lower_is_better: The task's metrics of which less is better.
        compared_metrics: The columns of the table that compares the policy with its baselines.
        percent_metrics: The metrics that are shares, such as a return on equity. People are shown them as percentages.
        scored_split: The split that `validate` or `test` is about to score. None for data that has been trained on.
    """

    headline_metric: ClassVar[str | None] = None
    lower_is_better: ClassVar[tuple[str, ...]] = ()
    compared_metrics: ClassVar[tuple[str, ...]] = ()
    percent_metrics: ClassVar[tuple[str, ...]] = ()
    path: str | None = None

    def __init__(
        self, batch_size: int, val_fraction: float, test_fraction: float, seed: int | None, encoding: str | None = None
    ) -> None:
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
        self.file_options = FileOptions(encoding, self.warnings)
        self.arguments: Json = {}
        self.scored_split: str | None = None
        self._given_arguments: Json = {}
        self._is_for_training = False
        self._printed_account: Account | None = None

    def remember_arguments(self) -> None:
        """Record the calling constructor's arguments, and a subclass's, for checkpoints and the report.

        A table in memory is left out of checkpoints, and the report has only its kind and its size.
        """
        frame = inspect.currentframe()
        self._given_arguments = self.as_read(constructor_arguments(self))
        self.arguments = replace_tables(self._given_arguments, label)
        tables = [key for key, value in self.arguments.items() if value is not self._given_arguments[key]]
        self.save_hyperparameters(logger=False, frame=frame and frame.f_back, ignore=tables)

    def as_read(self, arguments: Json) -> Json:
        """Return the constructor's arguments in the form in which they are used."""
        return arguments

    # The examples

    def size(self, split: str) -> int:
        """Count the examples of `train`, `val`, `test` or `predict`."""
        raise NotImplementedError

    def is_scored(self, split: str) -> bool:
        """Whether there is anything to evaluate for `val` or `test`."""
        return bool(self.size(split))

    def fetch(self, split: str, indices: Tensor) -> object:
        """Return the batch that holds these examples of a split."""
        raise NotImplementedError

    def batch(self, split: str, indices: Tensor) -> object:
        """Return what a loader yields for these examples."""
        return self.fetch(split, indices)

    def describe(self) -> Json:
        """Return the report's `dataset`. Its `fingerprint` changes whenever the training examples do."""
        raise NotImplementedError

    def account(self) -> Account | None:
        """Tell what became of the rows that were read. Data that reads no rows has no account."""
        return None

    def print_account(self) -> None:
        """Log the account, with a warning if much of the input is lost."""
        account = self.account()
        if account is None or account == self._printed_account:
            return
        self._printed_account = account
        log.info("\n".join(account.lines()))
        warning = account.loss_warning()
        if warning is not None:
            self.warnings.add(warning)

    # Scoring without training

    def scoring_note(self, split: str) -> str | None:
        """Say how much of the user's input `validate` or `test` scores, and how to score all of it."""
        return None

    # The results

    def headline(self, outcome: Outcome) -> str:
        """Finish the sentence "On the test split, …". Further sentences may follow. The last has no full stop."""
        candidates = (self.headline_metric, "reward", "loss", *outcome.scores)
        return outcome.change(next(name for name in candidates if name in outcome.scores))

    def remarks(self, outcome: Outcome) -> list[str]:
        """Return sentences that tell how to read the table of results."""
        return []

    def export(self, folder: Path) -> None:
        """Add what the task has found to the export."""

    def earlier_folds(self) -> list[Json]:
        """For walk-forward evaluation, return the changed settings of each run that comes before this one."""
        return []

    def pool(self, earlier: "Data") -> None:
        """Have this run's test take in that of an earlier fold."""
        raise NotImplementedError

    # Lightning's hooks

    def setup(self, stage: str) -> None:
        """Take note of the command, on which the splits may depend."""
        self._is_for_training |= stage == "fit"  # the test that follows training keeps its splits
        self.scored_split = None if self._is_for_training else SCORED_SPLITS.get(stage)

    def check_for_training(self) -> None:
        """Read the data, and refuse it if there is nothing to train on."""
        require(
            self.size("train"),
            "No rows are left to train on. Lower data.val_fraction and data.test_fraction, or add data.",
        )

    def training_position(self) -> tuple[int, int]:
        """Return the epoch, and how many of its batches this process has done."""
        return (0, 0) if self.trainer is None else lightning_internals.training_position(self.trainer)

    def train_dataloader(self) -> Loader:
        """Load the training split, shuffled anew for each epoch."""
        return self._loader("train", Shuffle(self.seed, self.training_position))

    def val_dataloader(self) -> Loader | list[Loader]:
        """Load the validation split. Without one, there is no loader."""
        return self._held_out_loader("val")

    def test_dataloader(self) -> Loader | list[Loader]:
        """Load the test split. Without one, there is no loader."""
        return self._held_out_loader("test")

    def predict_dataloader(self) -> Loader:
        """Load every row of `path`."""
        return self._loader("predict")

    def transfer_batch_to_device(self, batch: object, device: torch.device, dataloader_idx: int) -> object:
        """Leave a batch where it is. Batches are made on the device that uses them."""
        return batch

    def _held_out_loader(self, split: str) -> Loader | list[Loader]:
        if not self.is_scored(split):
            return []
        note = self.scoring_note(split) if split == self.scored_split else None
        if note is not None:
            limit = getattr(self.trainer, f"limit_{split}_batches", 1.0)
            is_limited = isinstance(limit, int) or limit < 1
            log.info(
                f"{note} Of those, trainer.limit_{split}_batches={limit} may leave some out." if is_limited else note
            )
        return self._loader(split)

    def _loader(self, split: str, shuffle: Shuffle | None = None) -> Loader:
        return Loader(self.size(split), partial(self.batch, split), self.batch_size, self.trainer, shuffle)

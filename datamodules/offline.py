"""What the DataModules of logged decisions share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import pandas as pd
import torch
from torch import Tensor

from litpolicy.data.account import Account
from litpolicy.data.decisions import Act, Batch, DataKind, Evaluation, Spaces, TrainedPolicy, Transitions
from litpolicy.data.offline_splits import Holdout, OfflineRequest, OfflineSplits
from litpolicy.data.readers.files import TABLE_FILES
from litpolicy.data.readers.sources import named_split
from litpolicy.data.splits import SPLITS
from litpolicy.data.trained_rows import TrainedRows
from litpolicy.runtime.types import Json, Metrics

from .base import Data
from .loader import Loader

TaskSplits = TypeVar("TaskSplits", bound=OfflineSplits[Any])


class OfflineData(Data, Generic[TaskSplits]):
    """Logged decisions, and a way to score a policy that was learned from them.

    Attributes:
        cloning_epochs: How long the behaviour-cloning baseline is trained.
        kind: What an algorithm's defaults follow.
        actions_shape_the_future: Whether an action matters beyond its own reward.
        world_ignores_actions: Whether a next state is the same whatever was done, but for showing the last action.
            Only the differences between the actions' values then count.
        trained_schema: How a trained policy reads its rows. `load_state_dict` takes it from a checkpoint.
    """

    cloning_epochs = 5
    kind: DataKind = "logs"
    actions_shape_the_future = True
    world_ignores_actions = False
    trained_schema: Any = None
    _request = OfflineRequest()
    _splits: TaskSplits | None = None
    _is_trained_on = False
    _keeps_splits = False  # as the test that follows training does

    # What a subclass supplies, beside `state_dict` and `load_state_dict`

    def make_splits(self, holdout: Holdout) -> TaskSplits:
        """Make the task's splits, with `trained_schema` if there is one."""
        raise NotImplementedError

    @property
    def monitor(self) -> str:
        """The validation metric that says which policy is best; higher is better."""
        raise NotImplementedError

    def evaluate(self, split: str, policy: Act, baselines: dict[str, Act], share: float = 1.0) -> Evaluation:
        """Run a policy on the first `share` of a held-out split, beside its own baselines and the given ones."""
        raise NotImplementedError

    def choose(self, policies: Sequence[Act], share: float = 1.0) -> int:
        """Return the place of the best policy on the validation split. They come in order, the boldest last."""
        name = self.monitor.removeprefix("val/")
        scores = [self.evaluate("val", policy, {}, share).metrics[name] for policy in policies]
        return scores.index(max(scores))

    def decide(self, policy: TrainedPolicy) -> pd.DataFrame:
        """Make a table of the policy's action for each row of the data."""
        raise NotImplementedError

    def begin_training(self) -> None:
        """Take note that the training rows are about to be learned from. That may change the `spaces`."""

    @property
    def default_action(self) -> int | None:
        """The action that is taken everywhere unless a validation `is_convincing`. None where there is no such rule."""
        return None

    def is_convincing(self, metrics: Metrics, settings_tried: int) -> bool:
        """Whether a validation's `evidence` shows that the best of some policies beats `default_action`."""
        raise NotImplementedError

    def has_passed(self, findings: Json) -> bool:
        """Whether the test's findings allow the policy to act in place of `default_action`."""
        return True

    # The splits

    def prepare(self, request: OfflineRequest) -> TaskSplits:
        """Return the splits for an algorithm's request. The loaders serve them from here on."""
        rows = self._request.trained_rows if self._keeps_splits else request.trained_rows
        if rows.own and self.scored_split is None and not self._keeps_splits:
            # A run that resumes on the rows that it was trained on keeps its splits.
            self._request = replace(request, trained_rows=TrainedRows(earlier=rows.earlier))
            if set(rows.own) == {self.describe()["fingerprint"]}:
                return self.splits
        self._request = replace(request, trained_rows=rows)
        return self.splits

    @property
    def splits(self) -> TaskSplits:
        """The splits for the last request, the command at hand and `trained_schema`."""
        holdout = self._holdout()
        if self._splits is None or not self._splits.matches(holdout, self.trained_schema):
            self._splits = self.make_splits(holdout)
        return self._splits

    def _holdout(self) -> Holdout:
        """Hold out the configured shares, or else all of a file that is named after the split being scored."""
        fractions = {"val": self.val_fraction, "test": self.test_fraction}
        rows = self._request.trained_rows
        if not self._is_scored_whole():
            return Holdout(fractions, rows)
        if 1 not in fractions.values():  # only that asks for the run's own training rows to be scored
            rows = TrainedRows(earlier=rows.all)
        return Holdout({split: float(split == self.scored_split) for split in fractions}, rows)

    def _is_scored_whole(self) -> bool:
        split = self.scored_split
        return split is not None and self.path is not None and named_split(str(self.path), TABLE_FILES) == split

    @property
    def device(self) -> torch.device:
        """Where batches are gathered."""
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    def spaces(self) -> Spaces:
        """Name what the networks take and give: as the trained policy has it, or else as the rows show."""
        return self.splits.spaces()

    def size(self, split: str) -> int:
        """Count a split's transitions."""
        return self.splits.size(split)

    def fetch(self, split: str, indices: Tensor) -> Transitions:
        """Gather a batch on the training device."""
        return self.splits.fetch(split, indices.to(self.device))

    def batch(self, split: str, indices: Tensor) -> Batch:
        """Gather a batch in the form that was requested."""
        if self._request.all_actions and self.splits.knows_all_actions:
            return self.splits.fetch_all_actions(split, indices.to(self.device), next_states=self._request.next_states)
        return self.fetch(split, indices)

    def describe(self) -> Json:
        """Return the report's `dataset`."""
        return self.splits.describe()

    def account(self) -> Account | None:
        """Tell what became of the rows that were read."""
        return self.splits.account()

    def scoring_note(self, split: str) -> str | None:
        """Say how many of the transitions `validate` or `test` scores, and how to score them all."""
        if self.path is None or not self.size(split):
            return None
        total = sum(map(self.size, SPLITS))
        note = f"Scoring {self.size(split):,} of the {total:,} transitions of {self.path}"
        if self.size(split) < total and self.splits.holdout.fractions[split] == 1:
            return f"{note}: those that were not trained on, and that the data itself puts in no other split."
        if self.size(split) < total:
            other = "test" if split == "val" else "val"
            flags = f"--data.{split}_fraction 1 --data.{other}_fraction 0"
            return f"{note}: its {split} split. To score them all, add {flags}, unless the data states its splits."
        if self._is_scored_whole():
            return f"{note}, because of its name."
        return f"{note}."

    # Lightning's hooks

    def setup(self, stage: str) -> None:
        """For training, read the data and say once what it holds."""
        is_first_fit = stage == "fit" and not self._is_trained_on
        self._is_trained_on |= is_first_fit
        super().setup(stage)
        if stage == "fit":
            self.check_for_training()
        self._keeps_splits = stage != "fit" and self.scored_split is None
        if is_first_fit:
            self.splits.introduce()

    def predict_dataloader(self) -> Loader:
        """Load one item, for `decide`. A task may carry state from row to row, so its table cannot be cut up."""
        return Loader(1, torch.clone, 1, self.trainer, None)

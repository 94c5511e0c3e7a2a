"""What an offline-RL algorithm needs from its data."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from litpolicy.data.decisions import Act, AllActions, Batch, Evaluation, Spaces, Statistics, Transitions
from litpolicy.data.readers.files import TABLE_FILES
from litpolicy.data.readers.sources import named_split
from litpolicy.data.splits import SPLITS
from litpolicy.data.trained_rows import RowRecord, TrainedRows
from litpolicy.errors import brief, listing, require
from litpolicy.runtime.types import Array, Json, Metrics

from .base import Data
from .loader import Loader

if TYPE_CHECKING:
    import pandas as pd


PREVIEWED_ROWS = 2
ROWS_AT_ONCE = 8192


class OfflineData(Data):
    """Logged decisions, and a way to score a policy that was learned from them.

    Attributes:
        gives_all_actions: Whether the loaders yield `AllActions`. An algorithm that can use them sets it.
        gives_next_states: Whether those have their next states, which an algorithm without a future does not need.
        has_small_edges: Whether rewards are nearly all noise, and actions do not change what follows, as in a market.
            An algorithm's unset settings follow this.
        trained_rows: What the policy has been trained on. `never_score` sets it, and the splits keep to it.
    """

    cloning_epochs = 5  # of the behaviour-cloning baseline
    gives_all_actions = False
    gives_next_states = True
    has_small_edges = False
    trained_rows = TrainedRows()
    _introduced = False

    @property
    def monitor(self) -> str:
        """The validation metric that says which policy is best; higher is better."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        """Where batches are gathered."""
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    def setup(self, stage: str) -> None:
        """Read the data, and say once what it holds."""
        super().setup(stage)
        if stage == "fit" and not self._introduced:
            self._introduced = True
            self.introduce()

    @property
    def fractions(self) -> dict[str, float]:
        """The share of each held-out split. A file that is named after the split being scored is all of that split."""
        fractions = {"val": self.val_fraction, "test": self.test_fraction}
        return {split: float(split == self.scored_split) for split in fractions} if self._is_scored_whole else fractions

    @property
    def named_split(self) -> str | None:
        """The split that `path` is named after, if it is a single file."""
        return None if self.path is None else named_split(str(self.path), TABLE_FILES)

    @property
    def _is_scored_whole(self) -> bool:
        return self.scored_split is not None and self.named_split == self.scored_split

    def never_score(self, rows: TrainedRows) -> None:
        """Keep out of the held-out splits what the policy has been trained on.

        Only a fraction of 1 asks for the run's own training rows to be scored. A file's name does not.
        """
        if self._is_scored_whole and 1 not in (self.val_fraction, self.test_fraction):
            rows = TrainedRows(earlier=rows.earlier | rows.own)
        if rows.fingerprints != self.trained_rows.fingerprints:
            self.trained_rows = rows
            self.forget_splits()

    def forget_splits(self) -> None:
        """Have the splits made again when they are next needed."""

    def record_training_rows(self) -> RowRecord:
        """Return what a later run knows the training rows by."""
        return {}

    def scoring_note(self, split: str) -> str | None:
        """Say how many of the transitions `validate` or `test` scores, and how to score them all."""
        if self.path is None or not self.size(split):
            return None
        total = sum(map(self.size, SPLITS))
        note = f"Scoring {self.size(split):,} of the {total:,} transitions of {self.path}"
        if self.size(split) < total and self.fractions[split] == 1:
            return f"{note}: those that were not trained on, and that the data itself puts in no other split."
        if self.size(split) < total:
            other = "test" if split == "val" else "val"
            flags = f"--data.{split}_fraction 1 --data.{other}_fraction 0"
            return f"{note}: its {split} split. To score them all, add {flags}, unless the data states its splits."
        if self._is_scored_whole:
            return f"{note}, because of its name."
        return f"{note}."

    def predict_dataloader(self) -> Loader:
        """Load one item, for `decide`. A task may carry state from row to row, so its table cannot be cut up."""
        return Loader(1, torch.clone, 1, self.trainer, None)

    def fetch(self, split: str, indices: Tensor) -> Transitions:
        """Gather a batch on the training device."""
        raise NotImplementedError

    @property
    def knows_all_actions(self) -> bool:
        """Whether `fetch_all_actions` is to be used."""
        return False

    def fetch_all_actions(self, split: str, indices: Tensor) -> AllActions:
        """Gather a batch with the result of every action."""
        raise NotImplementedError

    def batch(self, split: str, indices: Tensor) -> Batch:
        """Gather a batch in the form that the algorithm learns from."""
        return self.fetch_all_actions(split, indices) if self.gives_all_actions else self.fetch(split, indices)

    @property
    def actions_shape_the_future(self) -> bool:
        """Whether an action matters beyond its own reward."""
        return not self.knows_all_actions

    def past_inputs(self) -> list[bool]:
        """Flag the numbers in an observation that are earlier values of others."""
        return [False] * len(self.spaces().observations)

    def distinct_rows(self) -> int:
        """Count the training examples that have an outcome of their own."""
        return self.size("train")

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

    def introduce(self) -> None:
        """Log what was loaded."""

    def spaces(self) -> Spaces:
        """Describe what the networks take and give."""
        raise NotImplementedError

    def statistics(self) -> Statistics:
        """Compute what the scalers are fitted on."""
        raise NotImplementedError

    def evaluate(self, split: str, policy: Act, baselines: dict[str, Act], share: float = 1.0) -> Evaluation:
        """Run a policy on the first `share` of a held-out split, beside its own baselines and the given ones."""
        raise NotImplementedError

    def examples(self, split: str, policy: Act) -> list[dict[str, str]]:
        """Show a few held-out transitions for the report: what the log did, and what the policy does."""
        size = self.size(split)
        if not size:
            return []
        batch = self.fetch(split, torch.linspace(0, size - 1, 6).long().unique())
        spaces = self.spaces()
        observations = batch.observation.cpu().numpy()
        logged = batch.action.cpu().numpy()
        chosen = policy(observations, None if batch.mask is None else batch.mask.cpu().numpy())

        def named(names: list[str], values: Array) -> str:
            return "\n".join(f"{name} = {value:.3g}" for name, value in zip(names, values, strict=True))

        def shown(action: Array) -> str:
            return spaces.actions[int(action)] if spaces.discrete else named(spaces.actions, action)

        return [
            {"Observation": named(spaces.observations, x), "In the log": shown(was), "After training": shown(now)}
            for x, was, now in zip(observations, logged, chosen, strict=True)
        ]

    def scored_rows(self, split: str, policy: Act, share: float) -> "pd.DataFrame":
        """Make a table of the first `share` of a split: what the log did and earned, and what the policy does."""
        import pandas as pd

        spaces = self.spaces()
        parts = []
        for rows in torch.arange(round(self.size(split) * share)).split(ROWS_AT_ONCE):
            batch = self.fetch(split, rows)
            mask = None if batch.mask is None else batch.mask.cpu().numpy()
            actions = {
                "logged_action": batch.action.cpu().numpy(),
                "action": policy(batch.observation.cpu().numpy(), mask),
            }
            named = {name: _action_cells(spaces, values) for name, values in actions.items()}
            parts.append(pd.DataFrame({"row": rows, "logged_reward": batch.reward.cpu().flatten(), **named}))
        return pd.concat(parts) if parts else pd.DataFrame()

    def preview(self, rows: Sequence[int] | None) -> list[str]:
        """Write what the networks take and give, the splits, and some training transitions whole."""
        spaces = self.spaces()
        count = self.size("train")
        rows = range(min(count, PREVIEWED_ROWS)) if rows is None else rows
        require(all(0 <= row < count for row in rows), f"rows: the training split has the rows 0 to {count - 1:,}.")
        latest = [name for name, is_past in zip(spaces.observations, self.past_inputs(), strict=True) if not is_past]
        history = len(spaces.observations) - len(latest)
        lines = [
            f"Features: {listing(latest, len(latest))}" + (f", and {history:,} earlier values" if history else ""),
            f"Actions: {listing(spaces.actions, len(spaces.actions))}",
            f"Splits: {', '.join(f'{split} {self.size(split):,}' for split in SPLITS)}",
        ]
        for row in rows:
            batch = self.fetch("train", torch.tensor([row]))
            pairs = zip(spaces.observations, batch.observation[0].tolist(), strict=True)
            state = ", ".join(f"{brief(name, 80)}={value:.4g}" for name, value in pairs)
            (action,) = _action_cells(spaces, batch.action.cpu().numpy())
            lines += ["", f"Training row {row}: action {brief(action)}, reward {batch.reward.item():.4g}"]
            lines.append(textwrap.fill(state, 120, initial_indent="  ", subsequent_indent="  "))
        return lines

    def decide(self, policy: Act) -> "pd.DataFrame":
        """Make a table of the policy's action for each row of the data."""
        raise NotImplementedError


def _action_cells(spaces: Spaces, actions: Array) -> list[object]:
    """Give discrete actions by their names, and continuous ones as lists."""
    return [spaces.actions[index] for index in actions.flatten()] if spaces.discrete else list(actions.tolist())

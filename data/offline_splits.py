"""What an offline algorithm asks of its data, and the splits that it gets."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, Protocol, TypeVar

import pandas as pd
import torch
from torch import Tensor

from litpolicy.errors import brief, listing, require
from litpolicy.runtime.types import Array, Json

from .account import Account
from .decisions import Act, AllActions, Spaces, Statistics, Transitions
from .splits import SPLITS
from .trained_rows import RowRecord, TrainedRows

PREVIEWED_ROWS = 2
ROWS_AT_ONCE = 8192


@dataclass(frozen=True)
class OfflineRequest:
    """What an algorithm needs of logged decisions.

    Attributes:
        all_actions: Whether it learns from `AllActions`, where the data knows them. Otherwise it gets `Transitions`.
        next_states: Whether `AllActions` are to have their next states, which a discount of 0 has no use for.
        trained_rows: What its weights have been trained on, and so must not be held out.
    """

    all_actions: bool = False
    next_states: bool = True
    trained_rows: TrainedRows = field(default_factory=TrainedRows)


@dataclass(frozen=True)
class Holdout:
    """Which rows are held out: the shares of `val` and `test`, among the rows that were not trained on."""

    fractions: dict[str, float]
    trained_rows: TrainedRows = field(default_factory=TrainedRows)


class _HasSchema(Protocol):
    @property
    def schema(self) -> object:
        """How the rows were turned into observations and actions."""


Prepared = TypeVar("Prepared", bound=_HasSchema)


class OfflineSplits(Generic[Prepared]):
    """Logged decisions in their three splits. They are read when first needed, and never change.

    Reading waits because `predict` needs no splits, and because a checkpoint may yet say how the rows are to be read.

    Args:
        holdout: Which rows are held out.
        schema: How a trained policy reads its rows. Without one, the training split decides.
    """

    def __init__(self, holdout: Holdout, schema: object) -> None:
        self.holdout = holdout
        self._given_schema = schema

    @cached_property
    def prepared(self) -> Prepared:
        """The task's rows, read, checked and split."""
        return self.read()

    def matches(self, holdout: Holdout, schema: object) -> bool:
        """Whether splits that were made with these arguments would be the same. Asking this reads no file."""
        if holdout != self.holdout:
            return False
        is_read = "prepared" in vars(self)
        return schema == self._given_schema or (is_read and schema == self.prepared.schema)

    # What a task supplies

    def read(self) -> Prepared:
        """Read, check and split the rows."""
        raise NotImplementedError

    def spaces(self) -> Spaces:
        """Name the observations and the actions. With a schema, this reads no file."""
        raise NotImplementedError

    def size(self, split: str) -> int:
        """Count a split's transitions."""
        raise NotImplementedError

    def fetch(self, split: str, indices: Tensor) -> Transitions:
        """Gather a batch, on the device of the indices."""
        raise NotImplementedError

    @property
    def knows_all_actions(self) -> bool:
        """Whether `fetch_all_actions` may be called."""
        return False

    def fetch_all_actions(self, split: str, indices: Tensor, *, next_states: bool = True) -> AllActions:
        """Gather a batch with the result of every action, on the device of the indices."""
        raise NotImplementedError

    def statistics(self) -> Statistics:
        """Measure the training split's observations and rewards, for the scalers."""
        raise NotImplementedError

    def record_training_rows(self) -> RowRecord:
        """Return what a later run recognises the training rows by."""
        raise NotImplementedError

    def past_inputs(self) -> list[bool]:
        """Flag the numbers in an observation that are earlier values of others."""
        return [False] * len(self.spaces().observations)

    def kept_inputs(self) -> list[int]:
        """List the places in an observation that are known to matter, so that no test should drop them."""
        return []

    def distinct_rows(self) -> int:
        """Count the training examples that have an outcome of their own."""
        return self.size("train")

    def describe(self) -> Json:
        """Return the report's `dataset`. Its `fingerprint` changes whenever the training examples do."""
        raise NotImplementedError

    def account(self) -> Account | None:
        """Tell what became of the rows that were read. Generated rows have no account."""
        raise NotImplementedError

    def introduce(self) -> None:
        """Log what was read, before training."""
        raise NotImplementedError

    # Showing transitions

    def scored_rows(self, split: str, policy: Act, share: float, device: torch.device) -> pd.DataFrame:
        """Make a table of the first `share` of a split: what the log did and earned, and what the policy does."""
        spaces = self.spaces()
        parts = []
        for rows in torch.arange(round(self.size(split) * share)).split(ROWS_AT_ONCE):
            batch = self.fetch(split, rows.to(device))
            actions = {"logged_action": batch.action.cpu().numpy(), "action": _chosen(policy, batch)}
            named = {name: _action_cells(spaces, values) for name, values in actions.items()}
            parts.append(pd.DataFrame({"row": rows, "logged_reward": batch.reward.cpu().flatten(), **named}))
        return pd.concat(parts) if parts else pd.DataFrame()

    def preview(self, rows: Sequence[int] | None) -> list[str]:
        """Write what the networks take and give, the sizes of the splits, and some training transitions whole."""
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
            (action,) = _action_cells(spaces, batch.action.numpy())
            lines += ["", f"Training row {row}: action {brief(action)}, reward {batch.reward.item():.4g}"]
            lines.append(textwrap.fill(state, 120, initial_indent="  ", subsequent_indent="  "))
        return lines


def _chosen(policy: Act, batch: Transitions) -> Array:
    actions: Array = policy(batch.observation.cpu().numpy(), None if batch.mask is None else batch.mask.cpu().numpy())
    return actions


def _action_cells(spaces: Spaces, actions: Array) -> list[object]:
    """Give discrete actions by their names, and continuous ones as lists."""
    return [spaces.actions[index] for index in actions.flatten()] if spaces.discrete else list(actions.tolist())

"""The greedy policy that is evaluated, exported and loaded again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from torch import Tensor

from litpolicy.data.decisions import OBSERVATION_CLIP, ActionParts, Spaces
from litpolicy.data.readers.files import column_key
from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.messages import counted
from litpolicy.runtime.networks import MLPs
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.history import StepHistory
from litpolicy.tasks.transitions.observations import end_to_end
from litpolicy.tasks.transitions.raw_columns import RawColumn, encode_rows

from .layers import Floats, Layers, copy_layers, run_layers

NEVER = -1e30  # below any output, and above that of a forbidden action
Rows = Mapping[str, object] | Sequence[Mapping[str, object]] | pd.DataFrame
Steps = Sequence[tuple[ArrayLike | Rows, ArrayLike]]  # observations, each with the action taken in it


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """A greedy policy on raw observations. Get one from `load_policy`.

    Attributes:
        layers: The weight (outputs, inputs) and the bias of each linear layer.
        mean: With `std`, what standardises an observation.
        columns: How a row becomes an observation, if the log had raw columns.
        value_layers: A second network, with the value of each discrete action, if the algorithm has learned those.
        parts: What `act` splits an action into. An export has them; in training an action stays one index.
    """

    layers: Layers
    mean: Floats
    std: Floats
    spaces: Spaces
    columns: Sequence[RawColumn] = ()
    value_layers: Layers | None = None
    parts: ActionParts | None = None

    @classmethod
    def of(cls, networks: MLPs, index: int, mean: Tensor, std: Tensor, spaces: Spaces) -> "Policy":
        """Copy one of some networks. An action that was never logged has an untrained output, so it is put last."""
        layers = copy_layers(networks, index)
        _, bias = layers[-1]
        bias[spaces.unlogged or []] = NEVER
        return cls(layers, mean.cpu().numpy(), std.cpu().numpy(), spaces)

    def always(self, action: int) -> "Policy":
        """Return a policy of the same shape, whose last layer takes one discrete action everywhere."""
        weight, bias = self.layers[-1]
        constant = np.zeros_like(weight), np.eye(len(bias), dtype=np.float32)[action]
        return replace(self, layers=[*self.layers[:-1], constant])

    @property
    def observation_names(self) -> list[str]:
        """What each number in a state is: those of an observation, and then those of any earlier steps."""
        return self.spaces.observations

    @property
    def action_names(self) -> list[str]:
        """What each discrete action is, or each number in a continuous one."""
        return self.spaces.actions

    @property
    def action_parts(self) -> dict[str, list[str]]:
        """The choices of each part of an action, if it has parts. `action_names` are then their combinations."""
        return self.spaces.parts or {}

    @property
    def history_length(self) -> int:
        """The steps in a state, with the current one."""
        return self.spaces.history_length

    @property
    def column_names(self) -> list[str]:
        """What a row has to hold. These are the observation's names, unless the log had raw columns."""
        return [column.name for column in self.columns] or self._history.observation_names

    def act(
        self, observations: ArrayLike | Rows, mask: ArrayLike | None = None, *, history: Steps | None = None
    ) -> Any:
        """Choose the action for one observation (size,), or an array of them for several (..., size).

        A row of a table may be given as a dict or a Series, and several as a DataFrame or a list of dicts.
        A discrete action is an index into `action_names`, and `mask` (..., actions) says which are allowed.

        An action with parts is an array (parts,): each part's whole number, or its word's index in `action_parts`. Its
        mask is a tuple with an array for each part, those arrays end to end, or a flag for each of `action_names`.

        Where `history_length` is above 1, `history` lists the episode's earlier steps, oldest first and none at its
        start. Each is a pair of the observations and the action that was taken, in the forms used here.
        """
        x = run_layers(self.layers, self._standardised(observations, history))
        if not self.spaces.discrete:
            require(mask is None, "Continuous actions take no mask.")
            low, high = np.array([self.spaces.low, self.spaces.high], np.float32)
            return (np.tanh(x) * (high - low) / 2 + (high + low) / 2).clip(low, high)
        require(mask is not None or not self.spaces.masked, "This policy was trained with action masks. Pass one.")
        action = self._where_allowed(x, mask, -np.inf).argmax(-1)
        if self.parts is not None:
            return self.parts.numbers[action].copy()
        return action if action.ndim else int(action)

    def values(
        self, observations: ArrayLike | Rows, mask: ArrayLike | None = None, *, history: Steps | None = None
    ) -> Floats:
        """Estimate each discrete action's discounted return (..., actions), in the units of the log's rewards.

        They are in the order of `action_names`, and the arguments are those of `act`. An action that is forbidden,
        or that the training log never takes, gets NaN.
        """
        if self.value_layers is None:
            raise UsageError(
                "This policy has no values. IQL exports them for discrete actions, unless model.reward_normalisation "
                "shifts the rewards. For an earlier release's run, export it again."
            )
        values = run_layers(self.value_layers, self._standardised(observations, history))
        values[..., self.spaces.unlogged or []] = np.nan
        return self._where_allowed(values, mask, np.nan)

    def value_columns(self, observations: Array, mask: Array | None = None) -> dict[str, Floats]:
        """Make the columns `value_ACTION` of `predict`. A policy without values has none."""
        if self.value_layers is None:
            return {}
        values = self.values(observations, mask)
        return {f"value_{name}": column for name, column in zip(self.action_names, values.T, strict=True)}

    @cached_property
    def _history(self) -> StepHistory:
        return StepHistory(self.spaces)

    def _standardised(self, observations: ArrayLike | Rows, history: Steps | None) -> Floats:
        x = self._as_numbers(observations)
        is_whole_state = history is None and x.shape[-1:] == self.mean.shape
        if not is_whole_state:
            x = self._state(x, history)
        require(np.isfinite(x).all(), "An observation holds NaN or an infinite number.")
        return ((x - self.mean) / self.std).clip(-OBSERVATION_CLIP, OBSERVATION_CLIP)

    def _state(self, latest: Floats, history: Steps | None) -> Floats:
        """Join an observation with as many earlier steps as a state has."""
        size = self._history.size
        require(latest.shape[-1:] == (size,), f"An observation has {size} numbers, but this has shape {latest.shape}.")
        steps = list(history or ())[max(0, len(history or ()) + 1 - self.history_length) :]
        if history is None or not all(isinstance(step, tuple | list) and len(step) == 2 for step in steps):
            raise UsageError(
                f"This policy's state has {counted(self.history_length, 'step')}. Pass history: a pair (observation, "
                "action) for each earlier step of the episode, or [] at its start."
            )
        observed = [*(self._as_numbers(observation) for observation, _ in steps), latest]
        require(all(one.shape == latest.shape for one in observed), f"history needs observations {latest.shape}.")
        state = self._history.start(observed[0])
        for (_, action), following in zip(steps, observed[1:], strict=True):
            state = self._history.advance(state, self._earlier_action(action, latest.shape[:-1]), following)
        return state

    def _earlier_action(self, given: ArrayLike, batch: tuple[int, ...]) -> Array:
        """Check actions that are as `act` returns them, and encode them as in training."""
        action = np.asarray(given)
        fault = f"history has the action {brief(given, 40)}, which is not one as `act` returns it."
        count = len(self.action_names)
        each = (len(self.parts.sizes),) if self.parts else () if self.spaces.discrete else (count,)
        require(action.dtype.kind in "iuf" and action.shape == (*batch, *each), fault)
        if not self.spaces.discrete:
            return action
        index = self.parts.index(action) if self.parts else action
        require(np.isin(index, np.arange(count)).all(), fault)
        return index.astype(np.int64)

    def _where_allowed(self, outputs: Floats, mask: ArrayLike | None, otherwise: float) -> Floats:
        if mask is None:
            return outputs
        allowed = self.parts.allowed(_flat_mask(mask, outputs.shape[:-1])) if self.parts else np.asarray(mask, bool)
        require(allowed.shape == outputs.shape, f"The mask has shape {allowed.shape}, not {outputs.shape}.")
        require(allowed.any(-1).all(), "A mask allows no action.")
        return np.where(allowed, outputs, otherwise)

    def _as_numbers(self, observations: Any) -> Floats:
        """Encode raw rows. A policy without raw columns takes a table's numbers in the order in which they stand."""
        is_row = isinstance(observations, Mapping) or (bool(self.columns) and isinstance(observations, pd.Series))
        if is_row:
            return cast(Floats, self._encoded(pd.DataFrame([dict(observations)]))[0])
        if self.columns and isinstance(observations, pd.DataFrame):
            return self._encoded(observations)
        if isinstance(observations, list) and observations and isinstance(observations[0], Mapping):
            return self._encoded(pd.DataFrame(observations))
        try:
            return np.asarray(observations, np.float32)
        except (TypeError, ValueError):
            raise UsageError(f"Give numbers, or a dict with {listing(self.column_names)}.") from None

    def _encoded(self, rows: pd.DataFrame) -> Floats:
        names = self.column_names
        rows = rows.rename(columns=lambda name: name if name in names else column_key(name))
        unclear = [name for name in names if (rows.columns == name).sum() != 1]
        require(not unclear, f"A row needs one value for {listing(unclear)}. A blank is None.")
        return encode_rows(rows, self.columns) if self.columns else self._as_numbers(rows[names])


def _flat_mask(mask: Any, batch: tuple[int, ...]) -> Array:
    """Put the flags of an action's parts end to end (*batch, flags). A tuple lists parts, and all else lists rows."""
    try:
        if not batch:
            return end_to_end(mask).astype(bool)
        if isinstance(mask, tuple):
            return np.concatenate([np.asarray(part, bool) for part in mask], -1)
        if isinstance(mask, np.ndarray) and mask.dtype != np.object_:
            return mask.reshape(*mask.shape[: len(batch)], -1)
        rows = mask.to_numpy() if isinstance(mask, pd.DataFrame) else mask
        return np.stack([_flat_mask(row, batch[1:]) for row in rows])
    except (TypeError, ValueError):
        raise UsageError("Give each observation a mask, or give a tuple with an array for each part.") from None

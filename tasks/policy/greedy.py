"""The greedy policy that is evaluated, exported and loaded again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from torch import Tensor

from litpolicy.data.decisions import OBSERVATION_CLIP, Spaces
from litpolicy.data.readers.files import column_key
from litpolicy.errors import UsageError, listing, require
from litpolicy.runtime.networks import MLPs
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.raw_columns import RawColumn, encode_rows

from .layers import Floats, Layers, copy_layers, run_layers

Rows = Mapping[str, object] | Sequence[Mapping[str, object]] | pd.DataFrame


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """A greedy policy on raw observations. Get one from `load_policy`.

    Attributes:
        layers: The weight (outputs, inputs) and the bias of each linear layer.
        mean: With `std`, what standardises an observation.
        columns: How a row becomes an observation, if the log had raw columns.
        value_layers: A second network, with the value of each discrete action, if the algorithm has learned those.
    """

    layers: Layers
    mean: Floats
    std: Floats
    spaces: Spaces
    columns: Sequence[RawColumn] = ()
    value_layers: Layers | None = None

    @classmethod
    def of(cls, networks: MLPs, index: int, mean: Tensor, std: Tensor, spaces: Spaces) -> "Policy":
        """Copy one of some networks."""
        return cls(copy_layers(networks, index), mean.cpu().numpy(), std.cpu().numpy(), spaces)

    def always(self, action: int) -> "Policy":
        """Return a policy of the same shape, whose last layer takes one discrete action everywhere."""
        weight, bias = self.layers[-1]
        constant = np.zeros_like(weight), np.eye(len(bias), dtype=np.float32)[action]
        return replace(self, layers=[*self.layers[:-1], constant])

    @property
    def observation_names(self) -> list[str]:
        """What each number in an observation is."""
        return self.spaces.observations

    @property
    def action_names(self) -> list[str]:
        """What each discrete action is, or each number in a continuous one."""
        return self.spaces.actions

    @property
    def column_names(self) -> list[str]:
        """What a row has to hold. These are the observation's names, unless the log had raw columns."""
        return [column.name for column in self.columns] or self.observation_names

    def act(self, observations: ArrayLike | Rows, mask: ArrayLike | None = None) -> Any:
        """Choose the action for one observation (size,), or an array of them for several (..., size).

        A row of a table may be given as a dict or a Series, and several as a DataFrame or a list of dicts.
        A discrete action is an index into `action_names`, and `mask` (..., actions) says which are allowed.
        """
        x = run_layers(self.layers, self._standardised(observations))
        if not self.spaces.discrete:
            require(mask is None, "Continuous actions take no mask.")
            low, high = np.array([self.spaces.low, self.spaces.high], np.float32)
            return (np.tanh(x) * (high - low) / 2 + (high + low) / 2).clip(low, high)
        require(mask is not None or not self.spaces.masked, "This policy was trained with action masks. Pass one.")
        action = _where_allowed(x, mask, -np.inf).argmax(-1)
        return action if action.ndim else int(action)

    def values(self, observations: ArrayLike | Rows, mask: ArrayLike | None = None) -> Floats:
        """Estimate each discrete action's discounted return (..., actions), in the units of the log's rewards.

        The arguments are those of `act`. An action that the mask forbids gets NaN.
        """
        if self.value_layers is None:
            raise UsageError("This policy has no values. IQL learns them for discrete actions; export its run again.")
        return _where_allowed(run_layers(self.value_layers, self._standardised(observations)), mask, np.nan)

    def value_columns(self, observations: Array, mask: Array | None = None) -> dict[str, Floats]:
        """Make the columns `value_ACTION` of `predict`. A policy without values has none."""
        if self.value_layers is None:
            return {}
        values = self.values(observations, mask)
        return {f"value_{name}": column for name, column in zip(self.action_names, values.T, strict=True)}

    def _standardised(self, observations: ArrayLike | Rows) -> Floats:
        x = self._as_numbers(observations)
        if x.shape[-1:] != self.mean.shape:
            raise UsageError(f"An observation has {len(self.mean)} numbers, but this has shape {x.shape}.")
        require(np.isfinite(x).all(), "An observation holds NaN or an infinite number.")
        return ((x - self.mean) / self.std).clip(-OBSERVATION_CLIP, OBSERVATION_CLIP)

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


def _where_allowed(outputs: Floats, mask: ArrayLike | None, otherwise: float) -> Floats:
    if mask is None:
        return outputs
    allowed = np.asarray(mask, bool)
    require(allowed.shape == outputs.shape, f"The mask has shape {allowed.shape}, not {outputs.shape}.")
    require(allowed.any(-1).all(), "A mask allows no action.")
    return np.where(allowed, outputs, otherwise)

"""The greedy policy that is evaluated, exported and loaded again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from litpolicy.data.decisions import OBSERVATION_CLIP, Spaces
from litpolicy.data.readers.files import column_key
from litpolicy.errors import UsageError, listing, require
from litpolicy.runtime.networks import MLPs
from litpolicy.tasks.transitions.raw_columns import RawColumn, encode_rows

Floats = NDArray[np.float32]
Rows = Mapping[str, object] | Sequence[Mapping[str, object]] | pd.DataFrame


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """A greedy policy on raw observations. Get one from `load_policy`.

    Attributes:
        layers: The weight (outputs, inputs) and the bias of each linear layer.
        mean: With `std`, what standardises an observation.
        columns: How a row becomes an observation, if the log had raw columns.
    """

    layers: list[tuple[Floats, Floats]]
    mean: Floats
    std: Floats
    spaces: Spaces
    columns: Sequence[RawColumn] = ()

    @classmethod
    def of(cls, networks: MLPs, index: int, mean: Tensor, std: Tensor, spaces: Spaces) -> "Policy":
        """Copy one of some networks to NumPy, which answers for one observation several times faster than torch."""
        layers = [
            (weight[index].detach().T.cpu().numpy().copy(), bias[index, 0].detach().cpu().numpy().copy())
            for weight, bias in zip(networks.weights, networks.biases, strict=True)
        ]
        return cls(layers, mean.cpu().numpy(), std.cpu().numpy(), spaces)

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
        x = self._as_numbers(observations)
        if x.shape[-1:] != self.mean.shape:
            raise UsageError(f"An observation has {len(self.mean)} numbers, but this has shape {x.shape}.")
        require(np.isfinite(x).all(), "An observation holds NaN or an infinite number.")
        x = ((x - self.mean) / self.std).clip(-OBSERVATION_CLIP, OBSERVATION_CLIP)
        for weight, bias in self.layers[:-1]:
            x = np.maximum(x @ weight.T + bias, 0)
        weight, bias = self.layers[-1]
        x = x @ weight.T + bias
        if not self.spaces.discrete:
            require(mask is None, "Continuous actions take no mask.")
            low, high = np.array([self.spaces.low, self.spaces.high], np.float32)
            return (np.tanh(x) * (high - low) / 2 + (high + low) / 2).clip(low, high)
        require(mask is not None or not self.spaces.masked, "This policy was trained with action masks. Pass one.")
        if mask is not None:
            allowed = np.asarray(mask, bool)
            require(allowed.shape == x.shape, f"The mask has shape {allowed.shape}, not {x.shape}.")
            require(allowed.any(-1).all(), "A mask allows no action.")
            x = np.where(allowed, x, -np.inf)
        action = x.argmax(-1)
        return action if action.ndim else int(action)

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

"""Find which actions exist: as the settings, the environment or the file says, or else as the training rows show."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

import numpy as np

from litpolicy.data.decisions import Spaces
from litpolicy.errors import UsageError, listing, require
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.log import Log

if TYPE_CHECKING:
    from litpolicy.tasks.transitions.observations import Space

ActionType = Literal["auto", "discrete", "continuous"]
Bounds = tuple[float, float]
MAX_ACTIONS = 4096
SLACK = 1e-3  # of the range: what rounding may have put beyond a bound


def find_spaces(
    log: Log, train: Array, space: "Space | None", action_type: ActionType, bounds: Bounds | None
) -> Spaces:
    """Name a log's observations and actions.

    Args:
        log: The log.
        train: Flags its training rows.
        space: The action space of the environment or the file, if either states one.
        action_type: `data.action_type`.
        bounds: `data.action_range`.
    """
    from gymnasium.spaces import Box, Discrete

    metadata = log.metadata
    width = log.action.shape[1]
    observations = metadata.observation_names or [f"observation_{i}" for i in range(log.observation.shape[1])]
    require(
        space is None or isinstance(space, Discrete | Box),
        f"The actions are {type(space).__name__}. An action must be one discrete choice, or a Box of numbers.",
    )
    whole = width == 1 and bool((log.action % 1 == 0).all())
    if action_type != "auto":
        discrete = action_type == "discrete"
    elif space is not None:
        discrete = isinstance(space, Discrete)
    elif metadata.discrete is not None:
        discrete = metadata.discrete
    else:
        discrete = whole and not bounds
    require(not metadata.labels or (discrete and space is None), "The actions are words. Write them as numbers.")

    if discrete:
        require(whole, f"The actions should be discrete, but the log has {width} real numbers for each.")
        require(bounds is None, "data.action_range is for continuous actions, and these are discrete.")
        return Spaces(observations, metadata.labels or _action_numbers(log, space), masked=log.mask is not None)
    require(log.mask is None, "The log has action masks, but its actions are continuous. Set data.action_type.")
    low, high = _action_bounds(log, train, space, bounds)
    names = metadata.action_names or [f"action_{i}" for i in range(width)]
    return Spaces(observations, names, low.tolist(), high.tolist())


def encode_actions(log: Log, spaces: Spaces) -> Array:
    """Encode a log's actions for a policy: (rows,) indices of discrete ones, or else (rows, size) numbers."""
    count = len(spaces.actions)
    if not spaces.discrete:
        require(log.action.shape[1] == count, f"An action should be {count} numbers.")
        return log.action.astype(np.float32)
    labels = log.metadata.labels
    require(labels or spaces.numbered, f"The actions should be the words {listing(spaces.actions)}.")
    first = 0 if labels else int(spaces.actions[0])
    index = log.action[:, 0].astype(np.float64) - first
    _refuse_out_of_range(log, ~np.isin(index, np.arange(count)), [first], [first + count - 1])
    action = index.astype(np.int64)
    require((log.mask is not None) == spaces.masked, "The policy and the log differ in whether they have action masks.")
    if log.mask is not None:
        require(log.mask.shape[1] == count, f"There are {count} actions, but the masks have {log.mask.shape[1]}.")
        allowed = log.mask[np.arange(len(action)), action]
        if not allowed.all():
            place = log.where(int(allowed.argmin()))
            raise UsageError(f"{place}: the action taken is one that its mask forbids. 1 means allowed.")
    return action


def _action_numbers(log: Log, space: "Space | None") -> list[str]:
    """Name discrete actions by their numbers: those of the space, or else of the masks or the log."""
    from gymnasium.spaces import Discrete

    if isinstance(space, Discrete):
        first = int(space.start)
        count = int(space.n)
    else:
        first = min(0, int(log.action.min()))
        count = int(log.action.max()) + 1 - first if log.mask is None else log.mask.shape[1]
    require(count <= MAX_ACTIONS, f"{count:,} actions are over the limit of {MAX_ACTIONS}. Set data.action_type.")
    return [str(first + index) for index in range(count)]


def _action_bounds(log: Log, train: Array, space: "Space | None", bounds: Bounds | None) -> tuple[Array, Array]:
    """Bound continuous actions as stated, and by the training rows where no finite bound is stated."""
    from gymnasium.spaces import Box

    low = log.action[train].min(0).astype(float)
    high = log.action[train].max(0).astype(float)
    stated_low: Array | float
    stated_high: Array | float
    if bounds is not None:
        stated_low, stated_high = bounds
        low[:] = stated_low
        high[:] = stated_high
    elif isinstance(space, Box):
        size = space.low.size
        require(size == len(low), f"An action should be {size} numbers, but the log has {len(low)}.")
        stated_low = space.low.ravel()
        stated_high = space.high.ravel()
        low = np.where(np.isfinite(stated_low), stated_low, low)
        high = np.where(np.isfinite(stated_high), stated_high, high)
    else:
        require(space is None, "The environment's actions are discrete, but data.action_type is continuous.")
        return low, high
    slack = SLACK * (high - low)
    outside = (log.action < stated_low - slack) | (log.action > stated_high + slack)
    _refuse_out_of_range(log, outside.any(1), low, high)
    return low, high


def _refuse_out_of_range(log: Log, outside: Array, low: Iterable[float], high: Iterable[float]) -> None:
    if not outside.any():
        return
    row = int(outside.argmax())
    raise UsageError(
        f"{log.where(row)}: the action {_shown(log.action[row])} is out of range ({_shown(low)} to {_shown(high)}), "
        f"as in {outside.sum():,} steps. Correct the log, data.env_id or data.action_range."
    )


def _shown(values: Iterable[float]) -> str:
    return listing((f"{value:g}" for value in values), 4)

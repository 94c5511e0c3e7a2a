"""Which actions exist: as the settings, the environment or the file says, or else as the training rows show."""

from typing import Any

import numpy as np
from gymnasium import spaces

from litpolicy.datamodules.offline import Spaces
from litpolicy.errors import UsageError, listing, require
from litpolicy.lm.packing import Array

from .log import Steps

MAX_ACTIONS = 4096
SLACK = 1e-3  # of the range: what rounding may have put beyond a bound


def find_spaces(steps: Steps, train: Array, space: Any, kind: str, bounds: tuple[float, float] | None) -> Spaces:
    """`space` is Gymnasium's, or None. `kind` is auto, discrete or continuous."""
    facts = steps.facts
    action = steps.action
    observations = facts.observation_names or [f"observation_{i}" for i in range(steps.observation.shape[1])]
    require(
        space is None or isinstance(space, spaces.Discrete | spaces.Box),
        f"The actions are {type(space).__name__}. IQL takes one discrete choice, or a Box of numbers.",
    )
    whole = action.shape[1] == 1 and bool((action % 1 == 0).all())
    stated = facts.discrete if space is None else isinstance(space, spaces.Discrete)
    discrete = kind == "discrete" if kind != "auto" else (whole and not bounds) if stated is None else stated
    require(not facts.labels or (discrete and space is None), "The actions are words. Write them as numbers.")
    if discrete:
        require(whole, f"The actions should be discrete, but the log has {action.shape[1]} real numbers for each.")
        require(bounds is None, "data.action_range is for continuous actions, and these are discrete.")
        return Spaces(observations, facts.labels or _numbered(steps, space), masked=steps.mask is not None)
    require(steps.mask is None, "The log has action masks, but its actions are continuous. Set data.action_type.")
    low = action[train].min(0).astype(float)
    high = action[train].max(0).astype(float)
    if bounds is not None:
        low[:], high[:] = bounds
    elif isinstance(space, spaces.Box):
        require(
            space.low.size == len(low), f"An action should be {space.low.size} numbers, but the log has {len(low)}."
        )
        low, high = (
            np.where(np.isfinite(b), b, seen) for b, seen in ((space.low.ravel(), low), (space.high.ravel(), high))
        )
    if bounds is not None or space is not None:
        stated_low, stated_high = bounds or (space.low.ravel(), space.high.ravel())
        slack = SLACK * (high - low)
        _refuse(steps, ((action < stated_low - slack) | (action > stated_high + slack)).any(1), low, high)
    names = facts.action_names or [f"action_{i}" for i in range(len(low))]
    return Spaces(observations, names, low.tolist(), high.tolist())


def encoded_actions(steps: Steps, found: Spaces) -> Array:
    """(rows,) indices of discrete actions, or (rows, size) numbers."""
    if not found.discrete:
        require(steps.action.shape[1] == len(found.actions), f"An action should be {len(found.actions)} numbers.")
        return steps.action.astype(np.float32)
    require(steps.facts.labels or found.numbered, f"The actions should be the words {listing(found.actions)}.")
    first = 0 if steps.facts.labels else int(found.actions[0])
    count = len(found.actions)
    index = steps.action[:, 0].astype(np.float64) - first
    _refuse(steps, ~np.isin(index, np.arange(count)), [first], [first + count - 1])
    action = index.astype(np.int64)
    require(
        (steps.mask is not None) == found.masked, "The policy and the log differ in whether they have action masks."
    )
    if steps.mask is not None:
        require(steps.mask.shape[1] == count, f"There are {count} actions, but the masks have {steps.mask.shape[1]}.")
        for row in np.flatnonzero(~steps.mask[np.arange(len(action)), action])[:1]:
            raise UsageError(f"{steps.where(row)}: the action taken is one that its mask forbids. 1 means allowed.")
    return action


def _numbered(steps: Steps, space: Any) -> list[str]:
    first = int(space.start) if isinstance(space, spaces.Discrete) else min(0, int(steps.action.min()))
    count = int(steps.action.max()) + 1 - first if steps.mask is None else steps.mask.shape[1]
    count = int(space.n) if isinstance(space, spaces.Discrete) else count
    require(count <= MAX_ACTIONS, f"{count:,} actions are over the limit of {MAX_ACTIONS}. Set data.action_type.")
    return [str(first + index) for index in range(count)]


def _refuse(steps: Steps, outside: Array, low: Any, high: Any) -> None:
    for row in np.flatnonzero(outside)[:1]:
        action, lowest, highest = (listing((f"{x:g}" for x in part), 4) for part in (steps.action[row], low, high))
        raise UsageError(
            f"{steps.where(row)}: the action {action} is out of range ({lowest} to {highest}), as in {outside.sum():,} "
            "steps. Correct the log, data.env_id or data.action_range."
        )

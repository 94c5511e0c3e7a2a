"""Find which actions exist: as the settings, the environment or the file says, or else as the training rows show."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from litpolicy.data.decisions import ActionParts, Spaces
from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.environment import MAX_ACTIONS, parts_of_space, require_few_combinations
from litpolicy.tasks.transitions.log import Log, LogMetadata, Where

if TYPE_CHECKING:
    from litpolicy.tasks.transitions.observations import Space

ActionType = Literal["auto", "discrete", "continuous", "no_parts"]
Bounds = tuple[float, float]
SLACK = 1e-3  # of the range: what rounding may have put beyond a bound
CORRECT_THE_LOG = "Correct the log, data.env_id or data.action_range."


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
    from gymnasium.spaces import Box, Discrete, MultiDiscrete

    metadata = log.metadata
    width = log.action.shape[1]
    observations = metadata.observation_names or [f"observation_{i}" for i in range(log.observation.shape[1])]
    require(
        space is None or isinstance(space, Discrete | MultiDiscrete | Box),
        f"The actions are {type(space).__name__}. An action must be Discrete, MultiDiscrete, or a Box of numbers.",
    )
    whole = bool((log.action % 1 == 0).all())
    if action_type in ("discrete", "continuous"):
        discrete = action_type == "discrete"
    elif space is not None:
        discrete = not isinstance(space, Box)
    elif metadata.discrete is not None:
        discrete = metadata.discrete
    else:
        discrete = whole and not bounds and (width == 1 or action_type == "auto")
    are_words = metadata.labels or any(metadata.part_labels or ())
    require(not are_words or (discrete and space is None), "The actions are words. Write them as numbers.")

    if discrete:
        require(whole, f"The actions should be discrete, but the log has {width} real numbers for each.")
        require(bounds is None, "data.action_range is for continuous actions, and these are discrete.")
        masked = log.mask is not None
        if width == 1 and not isinstance(space, MultiDiscrete):
            return Spaces(observations, metadata.labels or _action_numbers(log, space), masked=masked)
        parts = _find_parts(log, space)
        combinations = ["_".join(choices) for choices in ActionParts(parts).combinations]
        require(len(set(combinations)) == len(combinations), "Two actions read alike with '_' between their parts.")
        return Spaces(observations, combinations, masked=masked, parts=parts)
    require(log.mask is None, "The log has action masks, but its actions are continuous. Set data.action_type.")
    low, high = _action_bounds(log, train, space, bounds)
    names = metadata.action_names or [f"action_{i}" for i in range(width)]
    return Spaces(observations, names, low.tolist(), high.tolist())


def encode_actions(
    values: Array,
    metadata: LogMetadata,
    spaces: Spaces,
    where: Where,
    subject: str = "the action",
    remedy: str = CORRECT_THE_LOG,
) -> Array:
    """Encode actions (rows, columns) for a policy: (rows,) indices of discrete ones, or else (rows, size) numbers.

    `subject` and `remedy` word the refusal of one that the policy does not have.
    """
    count = len(spaces.actions)
    width = len(spaces.parts) if spaces.parts else 1 if spaces.discrete else count
    require(values.shape[1] == width, f"An action should be {width} numbers, but the log has {values.shape[1]}.")
    if not spaces.discrete:
        return values.astype(np.float32)
    if spaces.parts:
        index = ActionParts(spaces.parts).index(values)
        if (index < 0).any():
            row = int(index.argmin())
            known = "; ".join(f"{brief(part, 20)}: {listing(choices, 6)}" for part, choices in spaces.parts.items())
            raise UsageError(
                f"{where(row)}: {subject} {_shown(values[row])} has a part that is none of its choices "
                f"({brief(known)}). {remedy}"
            )
        return index
    require(metadata.labels or spaces.numbered, f"The actions should be the words {listing(spaces.actions)}.")
    first = 0 if metadata.labels else int(spaces.actions[0])
    index = values[:, 0].astype(np.float64) - first
    outside = ~np.isin(index, np.arange(count))
    _refuse_out_of_range(values, where, outside, [first], [first + count - 1], subject, remedy)
    return index.astype(np.int64)


def with_action_masks(log: Log, spaces: Spaces) -> Log:
    """Check that a log's masks fit a policy, and give them a flag for each of its actions."""
    if not spaces.discrete:
        return log
    require((log.mask is not None) == spaces.masked, "The policy and the log differ in whether they have action masks.")
    if log.mask is None or log.next_mask is None:
        return log
    if not spaces.parts:
        count = len(spaces.actions)
        require(log.mask.shape[1] == count, f"There are {count} actions, but the masks have {log.mask.shape[1]}.")
        return log
    parts = ActionParts(spaces.parts)
    following = parts.allowed(log.next_mask)
    return replace(log, mask=parts.allowed(log.mask), next_mask=following | ~following.any(1, keepdims=True))


def require_allowed(action: Array, mask: Array | None, where: Where, subject: str = "the action taken") -> None:
    """Refuse a discrete action that its row's mask forbids."""
    if mask is None or action.ndim > 1:
        return
    allowed = mask[np.arange(len(action)), action]
    if not allowed.all():
        raise UsageError(f"{where(int(allowed.argmin()))}: {subject} is one that its mask forbids. 1 means allowed.")


def _find_parts(log: Log, space: "Space | None") -> dict[str, list[str]]:
    """List each part's choices: those of the space, or else those that the log takes or its masks count."""
    width = log.action.shape[1]
    names = log.metadata.action_names or [f"action_{i}" for i in range(width)]
    if space is not None:
        stated = parts_of_space(space)
        if stated is None or len(stated.sizes) != width:
            raise UsageError(f"The actions should be {brief(space, 80)}, but the log has {width} numbers for each.")
        return dict(zip(names, stated.choices.values(), strict=True))
    labels = log.metadata.part_labels or [None] * width
    taken = [np.unique(column) for column in log.action.T]
    sizes = [len(words or numbers) for words, numbers in zip(labels, taken, strict=True)]
    require_few_combinations(sizes, "If they are amounts, set data.action_type to continuous.")
    if log.mask is not None and log.mask.shape[1] != sum(sizes):  # the masks may count choices that were never taken
        spans = [int(numbers[-1] - min(0, numbers[0])) + 1 for numbers in taken]
        if log.mask.shape[1] in (sum(spans), math.prod(spans)):
            require_few_combinations(spans, "Train on fewer or coarser parts.")
            taken = [np.arange(min(0, numbers[0]), numbers[-1] + 1) for numbers in taken]
    choices = [words or [str(int(one)) for one in numbers] for words, numbers in zip(labels, taken, strict=True)]
    return dict(zip(names, choices, strict=True))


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
    _refuse_out_of_range(log.action, log.where, outside.any(1), low, high)
    return low, high


def _refuse_out_of_range(
    values: Array,
    where: Where,
    outside: Array,
    low: Iterable[float],
    high: Iterable[float],
    subject: str = "the action",
    remedy: str = CORRECT_THE_LOG,
) -> None:
    if not outside.any():
        return
    row = int(outside.argmax())
    raise UsageError(
        f"{where(row)}: {subject} {_shown(values[row])} is out of range ({_shown(low)} to {_shown(high)}), "
        f"as in {outside.sum():,} steps. {remedy}"
    )


def _shown(values: Iterable[float]) -> str:
    return listing((f"{value:g}" for value in values), 4)

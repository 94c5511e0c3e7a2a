"""A log of decisions in one checked form, whichever format it came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from litpolicy.datamodules.readers.splits import UNSTATED
from litpolicy.errors import UsageError, require
from litpolicy.lm.packing import Array
from litpolicy.tasks.transitions.environment import Environment, refuse_images

LARGEST = 1e30  # fp32 holds it, with room to spare


@dataclass(frozen=True)
class Facts:
    """What a file says of itself, beside its arrays."""

    observation_names: list[str] | None = None
    action_names: list[str] | None = None  # of the action columns
    labels: list[str] | None = None  # where actions were words: action i is labels[i]
    discrete: bool | None = None
    action_space: Any = None  # Gymnasium's
    environment: Environment | None = None


@dataclass(frozen=True)
class Steps:
    """Episodes end to end. Row i is a state, what was done in it, and what came of that."""

    observation: Array  # (rows, size)
    action: Array  # (rows, columns)
    reward: Array
    terminal: Array
    last: Array  # of its episode, by a terminal or a timeout
    next_observation: Array  # NaN where the log does not have it
    mask: Array | None  # (rows, actions): what was allowed
    next_mask: Array | None
    split: Array  # as stated
    where: Callable[[int], str]  # a row's place, for a message
    facts: Facts

    @cached_property
    def first(self) -> Array:
        """Whether a row begins an episode."""
        return np.roll(self.last, 1)

    @cached_property
    def episode(self) -> Array:
        """Each row's episode, counted from 0."""
        episode: Array = np.cumsum(self.first) - 1
        return episode

    @cached_property
    def usable(self) -> Array:
        """Whether a row is a transition: a timeout needs the state that followed it, and a terminal does not."""
        usable: Array = self.terminal | ~np.isnan(self.next_observation[:, 0])
        return usable

    def without_final_rows(self, final: Array) -> "Steps":
        """For logs in which an episode's last state has a row to itself, with no action."""
        moves = np.roll(final & ~self.first, -1)
        kept = np.flatnonzero(~final)
        whole = replace(self, terminal=self.terminal | (moves & np.roll(self.terminal, -1)), last=self.last | moves)
        require(len(kept), f"{self.where(0)}: no episode has a step, only a state.")
        parts: dict[str, Any] = {name: array[kept] for name, array in _arrays(whole).items()}
        return replace(self, **parts, where=lambda row: self.where(int(kept[row])))


def checked_steps(
    name: str,
    observation: Array,
    action: Array,
    reward: Array,
    terminal: Array | None,
    timeout: Array | None,
    *,
    next_observation: Array | None = None,
    mask: Array | None = None,
    where: Callable[[int], str] | None = None,
    facts: Facts | None = None,
) -> Steps:
    """Check a log's arrays. Where both flags are set the terminal wins, and an unfinished episode is a timeout."""
    given = {"observations": observation, "actions": action, "rewards": reward, "terminals": terminal}
    given |= {"timeouts": timeout, "next observations": next_observation, "action masks": mask}
    arrays = {key: np.atleast_1d(array) for key, array in given.items() if array is not None}
    where = where or (lambda row: f"{name}, step {row}")
    count = len(arrays["rewards"])
    lengths = ", ".join(f"{len(array):,} {key}" for key, array in arrays.items())
    require(all(len(array) == count for array in arrays.values()), f"{name} has arrays of unequal length: {lengths}.")
    require(count, f"{name} has no steps.")
    refuse_images(observation.shape[1:], observation.dtype, name)
    for key, array in arrays.items():
        require(array.dtype.kind in "biuf" and array.size, f"{name}: its {key} are not numbers.")
        arrays[key] = array = array.reshape(count, -1)
        if (bad := ~(np.abs(array, dtype=np.float32) < LARGEST).all(1)).any():
            raise UsageError(f"{where(int(bad.argmax()))}: the {key} hold NaN, or a number that is infinite or huge.")
        one_each = key in ("rewards", "terminals", "timeouts")
        require(array.shape[1] == 1 or not one_each, f"{name} has {array.shape[1]} {key} for each step, not one.")
        if key in ("terminals", "timeouts", "action masks") and (bad := ~np.isin(array, (0, 1)).all(1)).any():
            raise UsageError(f"{where(int(bad.argmax()))}: the {key} must be 0 or 1, or true or false.")

    terminal, timeout = (arrays.get(key, np.zeros((count, 1)))[:, 0] > 0 for key in ("terminals", "timeouts"))
    last = terminal | timeout
    require(last.any(), f"{name} has no end flags. Mark the last step of each episode in terminals or timeouts.")
    last[-1] = True
    observation = arrays["observations"].astype(np.float32, copy=False)
    following = np.where(last[:, None], np.float32(np.nan), np.roll(observation, -1, 0))
    following = arrays.get("next observations", following).astype(np.float32, copy=False)
    require(
        following.shape == observation.shape, f"{name}: its next observations differ in size from its observations."
    )
    mask = None if mask is None else arrays["action masks"] > 0
    next_mask = None if mask is None else np.roll(mask, -1, 0) | last[:, None]  # unknown after an end, so all allowed
    reward = arrays["rewards"][:, 0].astype(np.float64)
    split = np.full(count, UNSTATED)
    return Steps(
        observation,
        arrays["actions"],
        reward,
        terminal,
        last,
        following,
        mask,
        next_mask,
        split,
        where,
        facts or Facts(),
    )


def joined(parts: Sequence[Steps]) -> Steps:
    """Several logs as one."""
    if len(parts) == 1:
        return parts[0]
    shapes = [{name: array.shape[1:] for name, array in _arrays(part).items()} for part in parts]
    for part, shape in zip(parts, shapes, strict=True):
        require(shape == shapes[0], f"{part.where(0)}: its arrays differ in shape from those of {parts[0].where(0)}.")
    starts = np.cumsum([0, *(len(part.reward) for part in parts)])
    places = [part.where for part in parts]

    def where(row: int) -> str:
        index = int(np.searchsorted(starts, row, "right")) - 1
        return places[index](row - starts[index])

    arrays: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in shapes[0]}
    return replace(parts[0], **arrays, where=where)


def _arrays(steps: Steps) -> dict[str, Array]:
    values = {field.name: getattr(steps, field.name) for field in fields(steps)}
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}

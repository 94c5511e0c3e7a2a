"""A log of decisions in one checked form, whichever format it came from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from litpolicy.data.account import Account, Entry
from litpolicy.data.splits import UNSTATED
from litpolicy.errors import UsageError, require
from litpolicy.runtime.types import Array

from .environment import GymEnvironment
from .observations import refuse_images

if TYPE_CHECKING:
    from .observations import Space

Where = Callable[[int], str]  # names a row's place, for a message
LARGEST = 1e30  # fp32 holds it, with room to spare


@dataclass(frozen=True)
class LogMetadata:
    """What a file says of itself, beside its arrays."""

    observation_names: list[str] | None = None
    action_names: list[str] | None = None  # of the action columns
    mask_names: list[str] | None = None
    labels: list[str] | None = None  # where actions were words: action i is labels[i]
    part_labels: list[list[str] | None] | None = None  # the same for each of several columns, where all are discrete
    discrete: bool | None = None
    action_space: "Space | None" = None
    environment: GymEnvironment | None = None  # to evaluate in
    collected_in: GymEnvironment | None = None  # where that is another
    has_only_done: bool = False  # its end flags do not say whether an end is terminal or a timeout


@dataclass(frozen=True)
class Log:
    """Episodes end to end. Row i is a state, what was done in it, and what came of that.

    Attributes:
        account: All the rows that were read, and the fate of those that are not among these.
    """

    observation: Array  # (rows, size)
    action: Array  # (rows, columns)
    reward: Array
    terminal: Array
    last: Array  # of its episode, by a terminal or a timeout
    next_observation: Array  # NaN where the log does not have it
    mask: Array | None  # (rows, actions): what was allowed
    next_mask: Array | None
    split: Array  # as stated
    where: Where
    metadata: LogMetadata
    account: Account
    propensity: Array | None = None  # the chance that the log gave each action
    ids: Array | None = None  # a number that the rows of one customer share
    candidate: Array | None = None  # what the user's own rule does, in the form of `action`
    next_candidate: Array | None = None  # the same in the next state; NaN where the log does not say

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
    def group(self) -> Array:
        """A number for each row, which it shares with those that are held out with it: its episode's, or its id's."""
        return self.episode if self.ids is None else self.ids[self.first][self.episode]

    @cached_property
    def is_transition(self) -> Array:
        """Whether a row can be learned from: a timeout needs the state that followed it, and a terminal does not."""
        complete: Array = self.terminal | ~np.isnan(self.next_observation[:, 0])
        return complete

    def choices(self, rows: Array) -> Array:
        """Give the actions of some rows as one number each: the first, or a code for the combination of parts."""
        action = self.action[rows]
        return action[:, 0] if self.metadata.part_labels is None else np.unique(action, axis=0, return_inverse=True)[1]

    def episode_returns(self, chosen: Array | slice) -> tuple[Array, Array]:
        """Compute the return and the length of each episode among some rows."""
        _, episode, lengths = np.unique(self.episode[chosen], return_inverse=True, return_counts=True)
        return np.bincount(episode, self.reward[chosen]), lengths

    def without_final_rows(self, final: Array) -> "Log":
        """Drop the rows that hold only an episode's last state, and move their end flags to the row before."""
        kept = np.flatnonzero(~final)
        require(len(kept), f"{self.where(0)}: no episode has a step, only a state.")
        before_final = np.roll(final & ~self.first, -1)
        terminal = self.terminal | (before_final & np.roll(self.terminal, -1))
        flagged = replace(self, terminal=terminal, last=self.last | before_final)
        arrays: dict[str, Any] = {name: array[kept] for name, array in _arrays(flagged).items()}
        follows_a_step = final & ~self.first
        account = replace(
            self.account,
            used=self.account.used + int(follows_a_step.sum()),
            dropped=[*self.account.dropped, self.entry(final & self.first, "their episode has a state but no step")],
            partly_used=[*self.account.partly_used, self.entry(follows_a_step, "they give an episode's last state")],
        )
        return replace(self, **arrays, where=lambda row: self.where(int(kept[row])), account=account)

    def with_unread(self, names: Iterable[str]) -> "Log":
        """Note the columns or arrays that nothing read."""
        return replace(self, account=replace(self.account, unread=[*self.account.unread, *names]))

    def entry(self, flags: Array, reason: str, remedy: str = "") -> Entry:
        """Count the flagged rows for the account."""
        return Entry(int(flags.sum()), reason, self.where(int(flags.argmax())), remedy)


def build_log(
    name: str,
    observation: Array,
    action: Array,
    reward: Array,
    terminal: Array | None,
    timeout: Array | None,
    *,
    next_observation: Array | None = None,
    mask: Array | None = None,
    where: Where | None = None,
    metadata: LogMetadata | None = None,
) -> Log:
    """Check a log's arrays. Where both flags are set the terminal wins, and an unfinished episode is a timeout."""
    where = where or (lambda row: f"{name}, step {row}")
    given = {
        "observations": observation,
        "actions": action,
        "rewards": reward,
        "terminals": terminal,
        "timeouts": timeout,
        "next observations": next_observation,
        "action masks": mask,
    }
    arrays = {key: np.atleast_1d(array) for key, array in given.items() if array is not None}
    count = len(arrays["rewards"])
    lengths = ", ".join(f"{len(array):,} {key}" for key, array in arrays.items())
    require(all(len(array) == count for array in arrays.values()), f"{name} has arrays of unequal length: {lengths}.")
    require(count, f"{name} has no steps.")
    refuse_images(observation.shape[1:], observation.dtype, name)
    arrays = {key: _checked_matrix(array, key, name, where) for key, array in arrays.items()}

    no_flags = np.zeros((count, 1))
    terminal = arrays.get("terminals", no_flags)[:, 0] > 0
    last = terminal | (arrays.get("timeouts", no_flags)[:, 0] > 0)
    require(last.any(), f"{name} has no end flags. Mark the last step of each episode in terminals or timeouts.")
    last[-1] = True

    observation = arrays["observations"].astype(np.float32, copy=False)
    if next_observation is None:
        next_observation = np.where(last[:, None], np.float32(np.nan), np.roll(observation, -1, 0))
    else:
        next_observation = arrays["next observations"].astype(np.float32, copy=False)
    require(
        next_observation.shape == observation.shape,
        f"{name}: its next observations differ in size from its observations.",
    )

    next_mask = None
    if mask is not None:
        mask = arrays["action masks"] > 0
        next_mask = np.roll(mask, -1, 0) | last[:, None]  # unknown after an end, so all actions are allowed
    return Log(
        observation=observation,
        action=arrays["actions"],
        reward=arrays["rewards"][:, 0].astype(np.float64),
        terminal=terminal,
        last=last,
        next_observation=next_observation,
        mask=mask,
        next_mask=next_mask,
        split=np.full(count, UNSTATED),
        where=where,
        metadata=metadata or LogMetadata(),
        account=Account(read=count, used=0),
    )


def _checked_matrix(array: Array, key: str, name: str, where: Where) -> Array:
    """Check that one of a log's arrays holds what its key stands for, and reshape it to (rows, columns)."""
    require(array.dtype.kind in "biuf" and array.size, f"{name}: its {key} are not numbers.")
    array = array.reshape(len(array), -1)
    finite = (np.abs(array, dtype=np.float32) < LARGEST).all(1)
    if not finite.all():
        raise UsageError(f"{where(int(finite.argmin()))}: the {key} hold NaN, or a number that is infinite or huge.")
    if key in ("rewards", "terminals", "timeouts"):
        require(array.shape[1] == 1, f"{name} has {array.shape[1]} {key} for each step, not one.")
    if key in ("terminals", "timeouts", "action masks"):
        binary = np.isin(array, (0, 1)).all(1)
        if not binary.all():
            raise UsageError(f"{where(int(binary.argmin()))}: the {key} must be 0 or 1, or true or false.")
    return array


def join_logs(parts: Sequence[Log]) -> Log:
    """Put logs end to end. The first one's metadata stands for all."""
    if len(parts) == 1:
        return parts[0]
    shapes = [{name: array.shape[1:] for name, array in _arrays(part).items()} for part in parts]
    for part, shape in zip(parts, shapes, strict=True):
        require(shape == shapes[0], f"{part.where(0)}: its arrays differ in shape from those of {parts[0].where(0)}.")
    starts = np.cumsum([0, *(len(part.reward) for part in parts)])
    places = [part.where for part in parts]  # so that `where` does not keep the parts' arrays alive

    def where(row: int) -> str:
        index = int(np.searchsorted(starts, row, "right")) - 1
        return places[index](row - starts[index])

    arrays: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in shapes[0]}
    return replace(parts[0], **arrays, where=where, account=_joined_account([part.account for part in parts]))


def _joined_account(parts: Sequence[Account]) -> Account:
    def by_reason(entries: Iterable[Entry]) -> list[Entry]:
        joined: dict[str, Entry] = {}
        for entry in entries:
            earlier = joined.get(entry.reason)
            joined[entry.reason] = entry if earlier is None else replace(earlier, count=earlier.count + entry.count)
        return list(joined.values())

    return Account(
        read=sum(part.read for part in parts),
        used=sum(part.used for part in parts),
        dropped=by_reason(entry for part in parts for entry in part.dropped),
        partly_used=by_reason(entry for part in parts for entry in part.partly_used),
        unread=list(dict.fromkeys(name for part in parts for name in part.unread)),
    )


def _arrays(log: Log) -> dict[str, Array]:
    values = {field.name: getattr(log, field.name) for field in fields(log)}
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}

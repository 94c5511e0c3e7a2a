"""States that hold the last few steps of an episode."""

import numpy as np

from litpolicy.data.decisions import Act, ActionParts, Spaces
from litpolicy.errors import require
from litpolicy.runtime.types import Array

from .observations import MAX_OBSERVATION

MAX_HISTORY = 32


class StepHistory:
    """Makes states: the current observation, and then each earlier one with the action taken in it, latest first.

    A step from before the episode began has the episode's first observation, and no action. Actions are encoded as in
    training: indices (...), or numbers (..., size).

    Attributes:
        length: The steps in a state, with the current one.
        size: The numbers in one observation.
        no_action: What stands in a state for the action of a step from before the episode began.
    """

    def __init__(self, spaces: Spaces) -> None:
        self.spaces = spaces
        self.length = spaces.history_length
        self._parts = ActionParts(spaces.parts) if spaces.parts else None
        self.no_action = np.zeros(len(_action_inputs(spaces)), np.float32)
        if not spaces.discrete:
            self.no_action[:-1] = np.mean([spaces.low or [], spaces.high or []], 0)
        self.size = (len(spaces.observations) - (self.length - 1) * len(self.no_action)) // self.length

    @property
    def observation_names(self) -> list[str]:
        """What each number in one observation is."""
        return self.spaces.observations[: self.size]

    def start(self, observation: Array) -> Array:
        """Make the state of an episode's first observation (..., size)."""
        no_action = np.broadcast_to(self.no_action, (*observation.shape[:-1], len(self.no_action)))
        return np.concatenate([observation, *[observation, no_action] * (self.length - 1)], -1, dtype=np.float32)

    def advance(self, state: Array, action: Array, observation: Array) -> Array:
        """Make the state that follows another, given the action taken in that and what was then observed."""
        if self.length == 1:
            return observation
        older = state[..., self.size : -self.size - len(self.no_action)]
        return np.concatenate([observation, state[..., : self.size], self._inputs(action), older], -1, dtype=np.float32)

    def states(self, observation: Array, action: Array, first: Array) -> Array:
        """Make the state of each row of some episodes, which stand end to end. `first` flags their first rows."""
        rows = np.arange(len(first))
        step = rows - np.maximum.accumulate(np.where(first, rows, 0))
        inputs = self._inputs(action)
        blocks = [observation]
        for back in range(1, self.length):
            earlier = rows - np.minimum(back, step)
            blocks += [observation[earlier], np.where((step >= back)[:, None], inputs[earlier], self.no_action)]
        return np.concatenate(blocks, -1, dtype=np.float32)

    def states_of_policy(self, observation: Array, mask: Array | None, first: Array, act: Act) -> Array:
        """Make the same states where no actions are given, with a policy's own in their place."""
        states = self.start(observation)
        last = np.roll(first, -1)
        rows = np.flatnonzero(first & ~last)
        while len(rows):
            action = act(states[rows], None if mask is None else mask[rows])
            states[rows + 1] = self.advance(states[rows], action, observation[rows + 1])
            rows = rows[~last[rows + 1]] + 1
        return states

    def _inputs(self, action: Array) -> Array:
        """Turn actions into the numbers that `_action_inputs` names."""
        if not self.spaces.discrete:
            return np.concatenate([action, np.ones_like(action[..., :1])], -1)
        if self._parts is None:
            return np.asarray(action[..., None] == np.arange(len(self.no_action)))
        inputs = np.zeros((*action.shape, len(self.no_action)), bool)
        np.put_along_axis(inputs, self._parts.choice_places[action], True, -1)
        return inputs


def with_history(spaces: Spaces, length: int) -> Spaces:
    """Name the states of some steps, given the spaces of a single one."""
    step = [*spaces.observations, *_action_inputs(spaces)]
    earlier = [f"{name}[-{back}]" for back in range(1, length) for name in step]
    size = len(spaces.observations) + len(earlier)
    require(
        not earlier or size <= MAX_OBSERVATION,
        f"A state of {length} steps has {size:,} numbers; the limit is {MAX_OBSERVATION}. Lower data.history_length.",
    )
    return spaces._replace(observations=[*spaces.observations, *earlier], history_length=length)


def _action_inputs(spaces: Spaces) -> list[str]:
    """Name the numbers that an earlier action becomes: a flag for each choice, or else its own and a flag."""
    if not spaces.discrete:
        return [*spaces.actions, "action was taken"]
    parts = spaces.parts or {"action": spaces.actions}
    return [f"{part} is {choice}" for part, choices in parts.items() for choice in choices]

"""Measure what a policy does in some logged states, and which inputs its action depends on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from litpolicy.data.decisions import Spaces, Transitions
from litpolicy.runtime.messages import abridged, counted, percentage
from litpolicy.runtime.types import Array, Json
from litpolicy.tasks.outcome import SPLIT_NAMES

from .greedy import Policy
from .inputs import NamedInput, varying_inputs

ROWS = 4000  # the most states that are looked at
FEWEST_ROWS = 128  # in one shuffle, however large the network
WORK = 1e10  # the multiplications of all shuffles together, which take under a second
BLOCKS = 32  # more inputs than this are shuffled in blocks
FINALISTS = 8
NAMED = 5


@dataclass(frozen=True)
class InputEffect:
    """What shuffling an input among the states does to the action.

    Attributes:
        changes: For each number of a continuous action, its mean change as a share of its range. For a discrete action
            there is one entry: the share of the states in which it changes.
    """

    source: NamedInput
    changes: Array

    @property
    def importance(self) -> float:
        """The mean of the changes."""
        return float(self.changes.mean())


@dataclass(frozen=True)
class PolicyProfile:
    """A policy's actions in some logged states of a split, beside the log's.

    Attributes:
        effects: Those of the most important inputs, largest first. An input without any effect is left out.
    """

    split: str
    spaces: Spaces
    actions: Array
    logged_actions: Array
    effects: list[InputEffect]

    @classmethod
    def of(cls, policy: Policy, split: str, sample: Transitions) -> "PolicyProfile":
        """Run a policy on a sample of transitions, which must be in random order."""
        observations = sample.observation.cpu().numpy()
        mask = None if sample.mask is None else sample.mask.cpu().numpy()
        actions = policy.act(observations, mask)
        logged = sample.action.cpu().numpy().reshape(actions.shape)
        return cls(split, policy.spaces, actions, logged, _effects(policy, observations, mask))

    def shares(self, actions: Array) -> Array:
        """Tell how often each discrete action occurs."""
        return np.bincount(actions, minlength=len(self.spaces.actions)) / len(actions)

    def as_json(self) -> Json:
        """Return the report's `policy`."""
        sides = {"policy": self.actions, "log": self.logged_actions}
        means = {side: self.shares(taken) if self.spaces.discrete else taken.mean(0) for side, taken in sides.items()}
        return {
            "split": self.split,
            "rows": len(self.actions),
            "importance": {effect.source.name: effect.importance for effect in self.effects},
            "actions": {
                side: dict(zip(self.spaces.actions, values.tolist(), strict=True)) for side, values in means.items()
            },
        }

    def sentences(self) -> list[str]:
        """Say which states these are, and what the action depends on."""
        split = SPLIT_NAMES.get(self.split, "training")
        opening = f"This is the policy in {counted(len(self.actions), 'logged state')} of the {split} split."
        if not self.effects:
            if (self.actions != self.actions[0]).any():
                masks = " It follows the action masks." if self.spaces.masked else ""
                return [opening, f"Shuffling one input among them never changed its action.{masks}"]
            name = f", '{abridged(self.spaces.actions[self.actions[0]], 80)}'," if self.spaces.discrete else ""
            return [opening, f"It takes the same action{name} in all of them."]
        measure = (
            "the share of the actions that change"
            if self.spaces.discrete
            else "how far the action moves on average, as a share of its range,"
        )
        named = (f"'{abridged(each.source.name, 80)}' ({percentage(each.importance)})" for each in self.effects[:NAMED])
        return [
            opening,
            f"An input's importance is {measure} when that input is shuffled among those states.",
            f"Most important: {', '.join(named)}.",
        ]


def _effects(policy: Policy, observations: Array, mask: Array | None) -> list[InputEffect]:
    """Shuffle the inputs, in as many of the states as `WORK` allows. Each state keeps its own mask."""
    inputs = varying_inputs(policy.spaces.observations, observations)
    work_per_row = sum(weight.size for weight, _ in policy.layers) + 100 * observations.shape[1]
    shuffles = min(len(inputs), 3 * BLOCKS) + FINALISTS
    count = max(FEWEST_ROWS, int(WORK / work_per_row / shuffles))
    states = observations[:count]
    allowed = None if mask is None else mask[:count]
    before = policy.act(states, allowed)
    donors = np.roll(states, 1, axis=0)  # the states are in random order

    def changes(block: Sequence[NamedInput]) -> Array:
        places = [place for each in block for place in each.places]
        shuffled = states.copy()
        shuffled[:, places] = donors[:, places]
        return _changes(policy.spaces, before, policy.act(shuffled, allowed))

    effects = [InputEffect(each, changes([each])) for each in _finalists(inputs, changes)]
    return sorted((effect for effect in effects if effect.importance > 0), key=lambda effect: -effect.importance)


def _finalists(inputs: list[NamedInput], changes: Callable[[Sequence[NamedInput]], Array]) -> list[NamedInput]:
    """Narrow many inputs down: shuffle them in blocks, keep the blocks that matter most, and cut those up again."""
    while len(inputs) > FINALISTS:
        cuts = np.array_split(np.arange(len(inputs)), min(BLOCKS, len(inputs)))
        blocks = [[inputs[place] for place in cut] for cut in cuts]
        blocks.sort(key=lambda block: -float(changes(block).mean()))
        inputs = [each for block in blocks[:FINALISTS] for each in block]
    return inputs


def _changes(spaces: Spaces, before: Array, after: Array) -> Array:
    if spaces.discrete:
        return np.array([np.mean(before != after)])
    span = np.ptp(np.array([spaces.low, spaces.high]), axis=0)
    moved: Array = np.abs(after - before).mean(0) / span.clip(min=1e-12)
    return moved

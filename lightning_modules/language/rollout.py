"""A rollout as data: the samples of one update, on all processes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from litpolicy.lm.grammar.masks import Grammar
from litpolicy.lm.kernels.allowed import Allowed
from litpolicy.lm.model import LanguageModel
from litpolicy.lm.packing import Pass, Tokens
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.rewards.runner import RewardResult


@dataclass(frozen=True)
class Sample:
    """What the model wrote, as tokens whose targets are the ones that it sampled, and the reward for it."""

    sequences: list[Tokens]  # one, unless it is an episode whose template rewrites its history
    log_probs: list[float]  # the sampler's own, one for each target
    answer: Answer
    reward: RewardResult
    example: Example | None = None  # the row that it answers

    @property
    def prompt(self) -> list[int]:
        """The tokens before the first target."""
        first = self.sequences[0]
        ids: list[int] = first.ids[: first.is_target.argmax() if first.count else None].tolist()
        return ids

    @property
    def length(self) -> int:
        """The number of sampled tokens, in all turns."""
        return len(self.log_probs)

    def masks(self, grammar: Grammar) -> list[list[bytes]]:
        """Return, for each sequence, the masks that its targets were drawn under. Each turn starts the grammar anew."""
        episode = self.answer.episode
        sampled = (token for tokens in self.sequences for token in tokens.ids[tokens.is_target].tolist())
        turns = [list(islice(sampled, length)) for length in (episode.turn_lengths if episode else [self.length])]
        masks = (mask for turn in turns for mask in grammar.masks_along(turn))
        return [list(islice(masks, tokens.count)) for tokens in self.sequences]


Group = list[Sample]  # the samples for one prompt


class Draw(NamedTuple):
    """A group that was sampled for training."""

    slot: int  # its place in the global batch, which is the same however that batch is split
    retry: int  # 0, unless it replaces a group whose rewards were equal
    row: int  # its prompt's, as the input counts them
    group: Group


def with_rewards(groups: Sequence[Group], rewards: Iterable[RewardResult]) -> list[Group]:
    """Give the samples of some groups other results, which are listed end to end."""
    remaining = iter(rewards)
    return [[replace(sample, reward=next(remaining)) for sample in group] for group in groups]


def has_signal(group: Group) -> bool:
    """Whether a group's rewards differ."""
    return len({sample.reward.total for sample in group} - {None}) > 1


@dataclass(frozen=True)
class Rollout:
    """Samples, group by group. A tensor of shape (tokens,) has the targets of every sample, end to end."""

    samples: list[Sample]
    device: torch.device

    @cached_property
    def rewards(self) -> Tensor:
        """(sequences,): the totals, in which a failure ranks last. NaN where no reward applies.

        They are on the CPU and in fp64, where large rewards keep their differences.
        """
        totals = [math.nan if sample.reward.total is None else sample.reward.total for sample in self.samples]
        return torch.tensor(totals, dtype=torch.float64)

    @cached_property
    def failed(self) -> Tensor:
        """(sequences,): whether the episode broke off or a reward failed."""
        return torch.tensor([sample.reward.has_failed for sample in self.samples], device=self.device)

    @cached_property
    def lengths(self) -> Tensor:
        """(sequences,): the number of sampled tokens, stop tokens included."""
        return torch.tensor([sample.length for sample in self.samples], device=self.device)

    @cached_property
    def sequence(self) -> Tensor:
        """(tokens,): the sequence that each is in."""
        return torch.repeat_interleave(self.lengths)

    @cached_property
    def sampled(self) -> Tensor:
        """(tokens,): the sampler's own log-probabilities."""
        return torch.tensor([value for sample in self.samples for value in sample.log_probs], device=self.device)

    @cached_property
    def step_rewards(self) -> Tensor:
        """(tokens,): an environment's reward for each step, at the last token of its turn. `rewards` includes these."""
        values: list[float] = []
        for sample in self.samples:
            episode = sample.answer.episode
            turns = zip(episode.turn_lengths, episode.step_rewards, strict=True) if episode else [(sample.length, 0.0)]
            for length, reward in turns:
                values += [0.0] * (length - 1) + [reward]
        return torch.tensor(values, device=self.device)

    def rewarded(self) -> "Rollout":
        """Leave out the samples that have no reward."""
        return Rollout([sample for sample in self.samples if sample.reward.total is not None], self.device)

    def places(self, sequences: Iterable[int]) -> Tensor:
        """Find the targets of some samples within (tokens,)."""
        return torch.cat([self._places[index] for index in sequences])

    def pieces(self, samples: Iterable[int], lm: LanguageModel) -> list["Piece"]:
        """Pack some of the samples into passes. Each sample is whole within one."""
        sequences: list[Tokens] = []
        places: list[Tensor] = []
        masks: list[list[bytes]] = []
        bundles = []
        for index in samples:
            own = self.samples[index].sequences
            if self.samples[index].length:
                bundles.append(range(len(sequences), len(sequences) + len(own)))
                sequences += own
                places += self.places([index]).split([tokens.count for tokens in own])
                if lm.grammar is not None:
                    masks += self.samples[index].masks(lm.grammar)
        passes = lm.passes(sequences, bundles)
        if masks:
            passes = [_with_masks(inputs, masks) for inputs in passes]
        none = self.sequence[:0]  # for an empty pass
        return [Piece(inputs, torch.cat([none, *(places[index] for index in inputs.sequences)])) for inputs in passes]

    @cached_property
    def _places(self) -> list[Tensor]:
        return list(torch.arange(len(self.sequence), device=self.device).split(self.lengths.tolist()))


def _with_masks(inputs: Pass, masks: list[list[bytes]]) -> Pass:
    own = [mask for index in inputs.sequences for mask in masks[index]]
    return replace(inputs, allowed=Allowed.of(own)) if own else inputs


@dataclass(frozen=True)
class Piece:
    """One forward pass over a part of a rollout."""

    inputs: Pass
    places: Tensor  # of its targets, within the rollout's (tokens,)

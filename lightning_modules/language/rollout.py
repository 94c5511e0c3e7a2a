"""The samples of one update as tensors, and their forward passes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from litpolicy.lm.kernels.allowed import Allowed
from litpolicy.lm.model import LanguageModel
from litpolicy.lm.packing import Pass, Tokens
from litpolicy.rollouts.samples import Sample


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
    def longest_turns(self) -> Tensor:
        """(sequences,), on the CPU: the sampled tokens of each one's longest turn. A plain answer is one turn."""
        return torch.tensor([max(_turn_lengths(sample), default=0) for sample in self.samples])

    @cached_property
    def stopped(self) -> Tensor:
        """(sequences,), on the CPU: whether every turn ended by itself, and the context was not filled."""
        return torch.tensor([sample.answer.stopped for sample in self.samples])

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
        targets = [torch.cat([none, *(places[index] for index in inputs.sequences)]) for inputs in passes]
        return [Piece(inputs, own, self.sampled[own]) for inputs, own in zip(passes, targets, strict=True)]

    @cached_property
    def _places(self) -> list[Tensor]:
        return list(torch.arange(len(self.sequence), device=self.device).split(self.lengths.tolist()))


def _turn_lengths(sample: Sample) -> list[int]:
    episode = sample.answer.episode
    return [sample.length] if episode is None else episode.turn_lengths


def _with_masks(inputs: Pass, masks: list[list[bytes]]) -> Pass:
    own = [mask for index in inputs.sequences for mask in masks[index]]
    return replace(inputs, allowed=Allowed.of(own)) if own else inputs


@dataclass(frozen=True)
class Piece:
    """One forward pass over a part of a rollout."""

    inputs: Pass
    places: Tensor  # of its targets, within the rollout's (tokens,)
    sampled: Tensor  # the sampler's log-probabilities of them

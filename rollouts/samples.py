"""What a collector returns: rewarded samples, in groups."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from litpolicy.lm.packing import Tokens
from litpolicy.lm.sampling.grammar.masks import Grammar
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example

from .rewards.failures import Weights, for_scoring, for_training
from .rewards.runner import RewardResult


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
    def update(self) -> int:
        """How many updates the weights that wrote it had had."""
        return self.answer.update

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


def as_ranked(groups: Sequence[Group], weights: Weights) -> list[Group]:
    """Return an update's groups with the totals that are trained on, in which failures rank last."""
    return _with_rewards(groups, for_training(groups, weights))


def as_scored(groups: Sequence[Group], weights: Weights) -> list[Group]:
    """Return groups with the rewards that are reported, which no failure flatters."""
    return _with_rewards(groups, for_scoring(groups, weights))


def _with_rewards(groups: Sequence[Group], rewards: Iterable[RewardResult]) -> list[Group]:
    """Give the samples of some groups other results, which are listed end to end."""
    remaining = iter(rewards)
    return [[replace(sample, reward=next(remaining)) for sample in group] for group in groups]


def kept_groups(draws: Sequence[Draw], groups: Sequence[Group]) -> list[Group]:
    """Of some groups, one for each draw, return each slot's last. Those are the ones that are trained on."""
    return list({draw.slot: group for draw, group in zip(draws, groups, strict=True)}.values())


def has_signal(group: Group) -> bool:
    """Whether a group's rewards differ."""
    return len({sample.reward.total for sample in group} - {None}) > 1

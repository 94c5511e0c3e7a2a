"""A rollout as data: the judged answers of one update, on all processes, and what is logged about them."""

import math
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from litpolicy.lm.packing import Pass, Tokens
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Tokeniser
from litpolicy.runtime.markup import block, code
from litpolicy.tasks.rewards.runner import Verdict


@dataclass(frozen=True)
class Sample:
    """One judged answer."""

    prompt: list[int]
    answer: Answer
    verdict: Verdict


Group = list[Sample]  # the answers to one prompt


@dataclass(frozen=True)
class Rollout:
    """Samples group by group. A tensor of shape (tokens,) has every completion's tokens, end to end."""

    samples: list[Sample]
    device: torch.device

    @cached_property
    def rewards(self) -> Tensor:
        """(sequences,), NaN where there is none. On the CPU and in fp64, where large rewards keep their differences."""
        totals = [math.nan if sample.verdict.total is None else sample.verdict.total for sample in self.samples]
        return torch.tensor(totals, dtype=torch.float64)

    @cached_property
    def lengths(self) -> Tensor:
        """(sequences,), stop tokens included."""
        return torch.tensor([len(sample.answer.ids) for sample in self.samples], device=self.device)

    @cached_property
    def sequence(self) -> Tensor:
        """(tokens,): the sequence that each is in."""
        return torch.repeat_interleave(self.lengths)

    @cached_property
    def sampled(self) -> Tensor:
        """(tokens,): the sampler's own log-probabilities."""
        return torch.tensor([p for sample in self.samples for p in sample.answer.log_probs], device=self.device)

    def rewarded(self) -> "Rollout":
        """Without the samples that have no reward."""
        return Rollout([sample for sample in self.samples if sample.verdict.total is not None], self.device)

    def tokens(self, index: int) -> Tokens:
        """One sequence, to train on."""
        return Tokens.of(self.samples[index].prompt, self.samples[index].answer.ids)

    def places(self, sequences: Iterable[int]) -> Tensor:
        """Where some sequences' tokens are within (tokens,)."""
        return torch.cat([self._places[index] for index in sequences])

    @cached_property
    def _places(self) -> list[Tensor]:
        return list(torch.arange(len(self.sequence), device=self.device).split(self.lengths.tolist()))


@dataclass(frozen=True)
class Piece:
    """One forward pass over a part of a rollout."""

    work: Pass
    places: Tensor  # of its targets, within the rollout's (tokens,)


def has_signal(group: Group) -> bool:
    """Whether a group's rewards differ."""
    return len({sample.verdict.total for sample in group} - {None}) > 1


def sample_metrics(sample: Sample) -> dict[str, float]:
    """What is averaged over answers. A reward that does not apply is absent."""
    verdict = sample.verdict
    return {
        **({} if verdict.total is None else {"reward": verdict.total}),
        **{f"reward/{name}": value for name, value in verdict.parts.items()},
        "completion_length": len(sample.answer.ids),
        "truncated": not sample.answer.stopped,
        **{"logged/" + re.sub(r"[^\w./-]", "_", name): value for name, value in verdict.metrics.items()},
    }


def spread_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Each reward's standard deviation over the update, and the share of groups in which all rewards are equal."""
    rows = [sample_metrics(sample) for group in groups for sample in group]
    names = dict.fromkeys(name for row in rows for name in row if name.startswith("reward"))
    spreads = {n.replace("reward", "reward_std", 1): statistics.pstdev(r[n] for r in rows if n in r) for n in names}
    silent = {"no_signal": statistics.fmean(not has_signal(group) for group in groups)} if len(groups[0]) > 1 else {}
    return spreads | silent


def held_out_metrics(group: Group, passing: float) -> dict[str, float]:
    """For one prompt's greedy answer, followed by its sampled ones."""
    totals = [sample.verdict.total for sample in group[1:] if sample.verdict.total is not None]
    if not totals:
        return sample_metrics(group[0])
    sampled = {"sampled_reward": statistics.fmean(totals), "pass_at_k": max(totals) >= passing - 1e-9}
    return sample_metrics(group[0]) | sampled


def best_and_worst(samples: Sequence[Sample], tokeniser: Tokeniser) -> dict[str, str]:
    """Markdown for TensorBoard."""
    ranked = sorted(
        (sample for sample in samples if sample.verdict.total is not None), key=lambda s: s.verdict.total or 0
    )
    pages = {}
    for title, sample in zip(("best", "worst"), ranked[-1:] + ranked[:1], strict=False):
        facts = {"total": sample.verdict.total, **sample.verdict.parts, **sample.verdict.extras}
        line = ", ".join(code(f"{name}: {str(value)[:500]}") for name, value in facts.items())
        pages[title] = f"{line}\n\n{block(sample.answer.text)}\n\nPrompt\n\n{block(tokeniser.decode(sample.prompt))}"
    return pages

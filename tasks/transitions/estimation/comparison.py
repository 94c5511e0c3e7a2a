"""Compare many policies on held-out episodes, and choose among them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from litpolicy.data.decisions import Act, Spaces

from .episodes import LoggedEpisodes
from .estimates import FEW_ROWS, Assessment
from .fqe import FittedQ, FQEInputs
from .fqe_interval import FQEResult, doubly_robust_return

FITTED_ROWS = 20_000  # at most, since every policy has to act in each


class PolicyComparison:
    """Fits one Q network for all the policies to training rows, and corrects it by its errors on held-out episodes.

    The corrections undo what the network has of a policy's own luck. They share their noise, so differences between
    policies are far more exact than each return.
    """

    def __init__(
        self, train: LoggedEpisodes, held_out: LoggedEpisodes, spaces: Spaces, gamma: float, seed: int
    ) -> None:
        self.train = train.at(np.random.default_rng(seed).permutation(len(train.reward))[:FITTED_ROWS])
        self.held_out = held_out
        self.spaces = spaces
        self.gamma = gamma
        self.seed = seed

    def assess(self, policies: Sequence[Act]) -> list[Assessment]:
        """Estimate each policy's return, and its gain over the policy that made the log."""
        train, held_out = (self._inputs(log, policies) for log in (self.train, self.held_out))
        count = len(self.spaces.actions) if self.spaces.discrete else 0
        return [result.beside(self._behaviour) for result in self._estimate(train, held_out, count)]

    @cached_property
    def _behaviour(self) -> FQEResult:
        train, held_out = (_stacked([log.under_behaviour()]) for log in (self.train, self.held_out))
        return self._estimate(train, held_out, 1)[0]

    def _inputs(self, log: LoggedEpisodes, policies: Sequence[Act]) -> FQEInputs:
        return _stacked([log.under(policy, self.spaces) for policy in policies])

    def _estimate(self, train: FQEInputs, held_out: FQEInputs, actions: int) -> list[FQEResult]:
        q = FittedQ(train, actions, self.gamma, self.seed, torch.arange(len(train.reward)))
        group = self.held_out.episode_groups()
        parts = held_out.next_action, held_out.first_action, q.first_values(held_out), q.td_errors(held_out)
        return [
            doubly_robust_return(q, replace(held_out, next_action=after, first_action=first), values, errors, group)
            for after, first, values, errors in zip(*parts, strict=True)
        ]


def _stacked(each: list[FQEInputs]) -> FQEInputs:
    next_action = torch.stack([inputs.next_action for inputs in each])
    return replace(each[0], next_action=next_action, first_action=torch.stack([one.first_action for one in each]))


def supported_gain(found: Assessment) -> float:
    """Score a policy by its gain over the log, allowing for the error of that.

    A gain that is shown is shrunk by its own margin, to half where it is only just shown. Otherwise the score is what
    the policy may lose, which is least for one that stays near the log.
    """
    gain, low, _ = found.gain
    if low <= 0 or found.effective_rows < FEW_ROWS:
        return min(low, 0.0)
    return gain - (gain - low) ** 2 / (2 * gain)


def best_supported(found: Sequence[Assessment]) -> int:
    """Return the place of the policy to keep. If the log covers none, that is the first, which is nearest to it."""
    return int(np.argmax([supported_gain(one) if one.effective_rows >= FEW_ROWS else -np.inf for one in found]))

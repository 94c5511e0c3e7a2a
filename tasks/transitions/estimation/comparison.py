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


def best_supported(found: Sequence[Assessment]) -> int:
    """Return the place of the policy to keep. They come in order, with the nearest to the log first.

    Of those that are shown to beat the log, it is the one that gains most, once each gain is shrunk by its own error:
    to half where it is only just shown. Where none is, it is the one that can lose least.
    """
    is_covered = np.array([one.effective_rows >= FEW_ROWS for one in found])
    gain, low, _ = np.array([one.gain for one in found]).T
    is_shown = is_covered & (low > 0)
    if not is_shown.any():
        return int(np.where(is_covered, low, -np.inf).argmax())
    shrunk = gain - (gain - low) ** 2 / (2 * np.where(is_shown, gain, 1))
    return int(np.where(is_shown, shrunk, -np.inf).argmax())

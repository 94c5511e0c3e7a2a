"""IQL's V for discrete actions, computed from Q. A fitted V errs by more than good actions differ."""

import torch
from torch import Tensor

from litpolicy.data.decisions import Spaces
from litpolicy.runtime.networks import MLPs

from .networks import of_actions

SUPPORT = 0.002  # an action with less of the likeliest one's chance counts as one that the log does not take there


def exact_expectile(q: Tensor, chances: Tensor, expectile: float) -> Tensor:
    """Return an expectile of some actions' values (..., actions), where each is taken with its chance.

    It is a mean that weighs the best few actions by `expectile`, and the rest by its complement. Of all the places
    to make that cut, the right one gives the mean that is furthest from the plain one.
    """
    q, order = q.sort(-1, descending=True)
    chances = chances.expand_as(q).gather(-1, order)
    extra = (2 * expectile - 1) / (1 - expectile)
    sums = (chances * q).cumsum(-1)
    means = (sums[..., -1:] + extra * sums) / (1 + extra * chances.cumsum(-1))
    return means.amax(-1) if expectile >= 0.5 else means.amin(-1)


class ExactValue(MLPs):
    """Learns the chance that the log takes each action in a state. It sees no masks: a batch has none for next states.

    Args:
        expectiles: Each is that of an equal share of the critics, in their order.
    """

    def __init__(self, sizes: list[int], spaces: Spaces, expectiles: list[float]) -> None:
        super().__init__(1, [*sizes, len(spaces.actions)])
        self.expectiles = expectiles

    def log_chances(self, state: Tensor) -> Tensor:
        """Return the log-probabilities (1, batch, actions)."""
        return self.forward(state).log_softmax(2)

    @torch.no_grad()
    def of(self, q: Tensor, log_chances: Tensor) -> Tensor:
        """Return V (critics, batch), from every action's value (critics, batch, actions)."""
        chances = log_chances.exp()
        pairs = zip(q.chunk(len(self.expectiles)), self.expectiles, strict=True)
        return torch.cat([exact_expectile(part, chances, expectile) for part, expectile in pairs])


def cloning_loss(log_chances: Tensor, action: Tensor) -> Tensor:
    """Fit the chances to the logged actions."""
    return -of_actions(log_chances, action).mean()


def support_loss(q: Tensor, ceiling: Tensor, log_chances: Tensor, mask: Tensor | None) -> Tensor:
    """Hold the twins' values of what the log does not do in a state below a ceiling (critics, batch).

    No reward ever corrects those values, and a policy that follows Q would seek out their errors.
    """
    chances = log_chances.detach().exp()
    weight = (1 - chances / (SUPPORT * chances.amax(2, keepdim=True))).relu()
    if mask is not None:
        weight = weight * mask
    excess = (q - ceiling.repeat_interleave(2, 0)[..., None]).relu()
    return (weight * excess.square()).mean()

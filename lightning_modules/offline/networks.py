"""The critics and actors of offline algorithms."""

import math

import torch
from torch import Tensor, nn

from litpolicy.data.decisions import Spaces
from litpolicy.runtime.networks import MLPs
from litpolicy.tasks.policy.layers import Layers, copy_layers

SPREAD_SPEED = 10  # the spread has to cross orders of magnitude at the learning rate of the networks
SMALLEST_SPREAD = 1e-6


def of_actions(outputs: Tensor, action: Tensor) -> Tensor:
    """Take some discrete actions (batch, n) from each network's outputs for all, as (networks, batch × n)."""
    return outputs.gather(2, action.expand(len(outputs), -1, -1)).flatten(1)


def smaller_twin(values: Tensor) -> Tensor:
    """Take the smaller value of each pair of twins, along the first axis."""
    return torch.minimum(values[0::2], values[1::2])


class Critics(MLPs):
    """Pairs of twin Q. Each has an output for every discrete action, or takes a continuous one as input.

    A duelling Q has one more output, the state's value, which is added to the others. That value is far larger than
    the differences between actions, and each action's output would otherwise have to learn it from its own rows.
    """

    def __init__(
        self, sizes: list[int], spaces: Spaces, dropout: float, pairs: int = 1, *, duelling: bool = False
    ) -> None:
        count = len(spaces.actions)
        layers = [*sizes, count + duelling] if spaces.discrete else [sizes[0] + count, *sizes[1:], 1]
        super().__init__(2 * pairs, layers, dropout)
        self.discrete = spaces.discrete
        self.duelling = duelling

    def of(self, state: Tensor, action: Tensor) -> Tensor:
        """Return each network's values (networks, batch), for actions as `Spaces.unit` gives them.

        Several discrete actions for each state (batch, n) give (networks, batch × n).
        """
        if not self.discrete:
            return self.forward(torch.cat([state, action], 1)).flatten(1)
        return of_actions(self.of_all(state), action)

    def of_all(self, state: Tensor) -> Tensor:
        """Return each network's value (networks, batch, actions) of every discrete action."""
        outputs = self.forward(state)
        return outputs[..., :-1] + outputs[..., -1:] if self.duelling else outputs

    def twins(self, pair: int) -> list[Layers]:
        """Copy a pair of discrete critics, with one output for each action."""
        twins = [copy_layers(self, index) for index in (2 * pair, 2 * pair + 1)]
        if self.duelling:
            for layers in twins:
                weight, bias = layers[-1]
                layers[-1] = weight[:-1] + weight[-1], bias[:-1] + bias[-1]
        return twins


class Spread(nn.Module):
    """The mean absolute advantage of each critic.

    It is learned by a loss, and not measured in a batch, so that it does not depend on how an update is split.
    """

    def __init__(self, critics: int) -> None:
        super().__init__()
        self.exponent = nn.Parameter(torch.zeros(critics, 1))

    def forward(self) -> Tensor:
        """Return the spreads (critics, 1)."""
        return (SPREAD_SPEED * self.exponent).exp()

    def loss(self, advantage: Tensor) -> Tensor:
        """Return the negative log-likelihood of advantages (critics, batch) under a Laplace distribution."""
        spread = self()
        loss: Tensor = (spread.log() + (advantage.abs() + SMALLEST_SPREAD) / spread).mean() / SPREAD_SPEED
        return loss


class Actor(MLPs):
    """Policies: categorical, or Gaussian with a mean within the bounds and a deviation that ignores the state."""

    def __init__(self, sizes: list[int], spaces: Spaces, dropout: float = 0.0, count: int = 1) -> None:
        super().__init__(count, [*sizes, len(spaces.actions)], dropout)
        self.log_std = None if spaces.discrete else nn.Parameter(torch.zeros(count * len(spaces.actions)))

    def log_prob(self, state: Tensor, action: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return each action's log-probability (batch,), and how often the greedy one agrees with it."""
        log_probs, agreement = self.log_probs(state, action, mask)
        return log_probs[0], agreement

    def log_probs(self, state: Tensor, action: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return each policy's log-probabilities in the shape of `Critics.of`, and how often greedy actions agree."""
        output = self(state)
        if self.log_std is None:
            logits = output if mask is None else output.masked_fill(~mask, -torch.inf)
            agrees = logits.argmax(2) == action[:, 0]
            return of_actions(logits.log_softmax(2), action), agrees.float().mean()
        error = action - output.tanh()
        log_std = self.log_std.clamp(-5, 2).view(len(output), 1, -1)
        log_prob = -((error / log_std.exp()).square() / 2 + log_std + math.log(math.tau) / 2).sum(2)
        return log_prob, (error.abs() < 0.2).float().mean()  # within a tenth of the range

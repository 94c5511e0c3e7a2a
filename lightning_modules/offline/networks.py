"""The critics and actors of offline algorithms."""

import math

import torch
from torch import Tensor, nn

from litpolicy.data.decisions import Spaces
from litpolicy.runtime.networks import MLPs


class Critics(MLPs):
    """Pairs of twin Q. Each has an output for every discrete action, or takes a continuous one as input."""

    def __init__(self, sizes: list[int], spaces: Spaces, dropout: float, pairs: int = 1) -> None:
        count = len(spaces.actions)
        super().__init__(2 * pairs, [*sizes, count] if spaces.discrete else [sizes[0] + count, *sizes[1:], 1], dropout)
        self.discrete = spaces.discrete

    def of(self, state: Tensor, action: Tensor) -> Tensor:
        """Return each network's values (networks, batch), for actions as `Spaces.unit` gives them.

        Several discrete actions for each state (batch, n) give (networks, batch × n).
        """
        if self.discrete:
            outputs = self(state)
            values: Tensor = outputs.gather(2, action.expand(len(outputs), -1, -1))
        else:
            values = self(torch.cat([state, action], 1))
        return values.flatten(1)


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
            log_prob = logits.log_softmax(2).gather(2, action.expand(len(output), -1, -1))
            return log_prob.flatten(1), agrees.float().mean()
        error = action - output.tanh()
        log_std = self.log_std.clamp(-5, 2).view(len(output), 1, -1)
        log_prob = -((error / log_std.exp()).square() / 2 + log_std + math.log(math.tau) / 2).sum(2)
        return log_prob, (error.abs() < 0.2).float().mean()  # within a tenth of the range

"""Implicit Q-learning (Kostrikov, Nair and Levine 2021, arXiv:2110.06169)."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from litpolicy.datamodules.offline import Transitions
from litpolicy.errors import require

from .offline.algorithm import OfflineAlgorithm
from .offline.networks import Critics, MLPs


def expectile_loss(advantage: Tensor, expectile: float) -> Tensor:
    """Move V to an upper expectile of Q over the logged actions (equation 5)."""
    weight = torch.where(advantage < 0, 1 - expectile, expectile)
    return (weight * advantage.square()).mean()


def td_target(reward: Tensor, terminal: Tensor, next_value: Tensor, gamma: float) -> Tensor:
    """Return what Q should be. A timeout is not terminal, so it keeps the value of its next state."""
    return reward + gamma * (1 - terminal.float()) * next_value


def q_loss(q: Tensor, target: Tensor) -> Tensor:
    """Fit the twins (2, batch) to the target (batch,), and sum their losses (equation 6)."""
    return (q - target).square().mean(1).sum()


def policy_loss(log_prob: Tensor, advantage: Tensor, temperature: float, max_weight: float) -> Tensor:
    """Copy the logged actions, each weighted by how much better than usual it is (equation 7)."""
    weight = (temperature * advantage).exp().clamp(max=max_weight)
    return -(weight * log_prob).mean()


class IQL(OfflineAlgorithm):
    """Learn a policy from logged decisions, without ever valuing an action that the log does not hold.

    Args:
        dropout: Dropout in the Q networks and the policy. Targets and advantages never use it.
        expectile: Which expectile of Q the value is; 0.5 is the mean, and near 1 the best logged action.
        temperature: The β in the policy's weight exp(β * advantage); 0 is behaviour cloning.
        max_weight: The cap on that weight.
        policy_update_freq: The policy is trained in one update out of this many.
    """

    metric_names = ("q_loss", "v_loss", "policy_loss", "advantage", "action_agreement", "value")

    def __init__(
        self,
        *,
        dropout: float = 0.1,
        expectile: float = 0.7,
        temperature: float = 3.0,
        max_weight: float = 100.0,
        policy_update_freq: int = 2,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        require(0 <= dropout < 1, "model.dropout must be at least 0 and below 1.")
        require(0 < expectile < 1, "model.expectile must lie strictly between 0 and 1.")
        require(temperature >= 0, "model.temperature must be at least 0.")
        require(max_weight > 0, "model.max_weight must be above 0.")
        require(policy_update_freq > 0, "model.policy_update_freq must be above 0.")
        self.dropout = dropout
        self.expectile = expectile
        self.temperature = temperature
        self.max_weight = max_weight
        self.policy_update_freq = policy_update_freq

    def make_networks(self) -> None:
        """Make twin Q with its target, V and the policy."""
        self.q = Critics(self.sizes, self.spaces, self.dropout)
        self.value = MLPs(1, [*self.sizes, 1])
        self.actor = self.new_actor(self.dropout)
        self.target_q = self.target_of(self.q)

    def losses(self, batch: Transitions, *, with_policy: bool = True) -> dict[str, Tensor]:
        """Compute the three losses, and what is logged beside them. Each loss reaches only its own network."""
        state, action, reward, next_state, terminal, mask = self.scaled(batch)
        with torch.no_grad():
            target_q = self.target_q.of(state, action).amin(0)
            target = td_target(reward, terminal, self.value(next_state).view(-1), self.gamma)
        value = self.value(state).view(-1)
        advantage = target_q - value
        results = {
            "v_loss": expectile_loss(advantage, self.expectile),
            "q_loss": q_loss(self.q.of(state, action), target),
            "advantage": advantage.detach().mean(),
            "value": value.detach().mean(),
        }
        if with_policy:
            log_prob, agreement = self.actor.log_prob(state, action, mask)
            results["action_agreement"] = agreement
            results["policy_loss"] = policy_loss(log_prob, advantage.detach(), self.temperature, self.max_weight)
        return results

    def on_train_start(self) -> None:
        """List the weights once, with and without the policy's."""
        super().on_train_start()
        self._critic_weights: list[Tensor] = [*self.q.parameters(), *self.value.parameters()]
        self._all_weights = self.trained_parameters()

    def update(self, batches: list[Transitions]) -> None:
        """Take one step for Q and V, and in every few updates for the policy too."""
        with_policy = self.global_step % self.policy_update_freq == 0
        weights = self._all_weights if with_policy else self._critic_weights
        self.learn(batches, partial(self.losses, with_policy=with_policy), weights, graph=with_policy)

"""Implicit Q-learning (Kostrikov, Nair and Levine 2021, arXiv:2110.06169)."""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from litpolicy.data.decisions import AllActions, Batch
from litpolicy.errors import require
from litpolicy.runtime.networks import MLPs
from litpolicy.runtime.types import Metrics, Mode

from .core.placement import rows_per_update
from .offline.algorithm import OfflineAlgorithm
from .offline.networks import Actor, Critics
from .offline.sparsity import InputSparsity, ramp

MAX_CANDIDATES = 16


def expectile_loss(advantage: Tensor, expectile: float) -> Tensor:
    """Move V to an upper expectile of Q over the logged actions (equation 5)."""
    weight = torch.where(advantage < 0, 1 - expectile, expectile)
    return (weight * advantage.square()).mean()


def td_target(reward: Tensor, terminal: Tensor, next_value: Tensor, gamma: float) -> Tensor:
    """Return what Q should be. A timeout is not terminal, so it keeps the value of its next state."""
    return reward + gamma * (1 - terminal.float()) * next_value


def q_loss(q: Tensor, target: Tensor) -> Tensor:
    """Fit each pair of twins (pairs, 2, batch) to its target, and return the pairs' summed losses (equation 6)."""
    return (q - target[:, None]).square().mean(2).sum(1)


def policy_loss(log_prob: Tensor, advantage: Tensor, temperature: float, max_weight: float) -> Tensor:
    """Copy the logged actions, each weighted by how much better than usual it is (equation 7)."""
    weight = (temperature * advantage).exp().clamp(max=max_weight)
    return -(weight * log_prob).mean()


class IQL(OfflineAlgorithm):
    """Learn a policy from logged decisions, without ever valuing an action that the log does not hold.

    Args:
        dropout: Dropout in the Q networks and the policy. Targets and advantages never use it. Unset: 0 for markets,
            and 0.1 for logs.
        expectile: Which expectile of Q the value is; 0.5 is the mean, and near 1 the best logged action. Unset: 0.9
            for markets, and 0.7 for logs.
        temperature: The β in the policy's weight exp(β * advantage); 0 is behaviour cloning. Unset: 10 for
            markets, and 3 for logs.
        max_weight: The cap on the policy's weight exp(β * advantage).
        policy_update_freq: The policy is trained in one update out of this many. Unset: 1 for markets, and 2 for logs.
        sparsity: The strength of a group lasso on the inputs, in standard errors; 2 drops most chance inputs.
            Several strengths are trained side by side, and the one with the lowest validation loss is kept. auto is
            1.3, 1.8 and 2.4 for markets, and no lasso for logs.
    """

    metric_names = ("q_loss", "v_loss", "policy_loss", "advantage", "action_agreement", "value")
    learns_from_all_actions = True

    def __init__(
        self,
        *,
        dropout: float | None = None,
        expectile: float | None = None,
        temperature: float | None = None,
        max_weight: float = 100.0,
        policy_update_freq: int | None = None,
        sparsity: float | list[float] | Literal["auto"] | None = "auto",
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        defaults = self.defaults
        dropout = defaults.choose("dropout", dropout, logs=0.1, markets=0.0)
        expectile = defaults.choose("expectile", expectile, logs=0.7, markets=0.9)
        temperature = defaults.choose("temperature", temperature, logs=3.0, markets=10.0)
        policy_update_freq = defaults.choose("policy_update_freq", policy_update_freq, logs=2, markets=1)
        strengths = None if sparsity == "auto" else _as_list(sparsity)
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
        self.sparsity = defaults.choose("sparsity", strengths, logs=[], markets=[1.3, 1.8, 2.4])
        require(all(0 <= strength < 1e6 for strength in self.sparsity), "model.sparsity must be at least 0.")
        require(len(self.sparsity) <= MAX_CANDIDATES, f"model.sparsity takes at most {MAX_CANDIDATES} strengths.")

    def make_networks(self) -> None:
        """Make twin Q with its target, V and the policy, once for each strength of sparsity."""
        if len(self.sparsity) > 1:
            self.try_side_by_side([f"q_loss/sparsity_{strength:g}" for strength in self.sparsity])
        count = len(self.candidates)
        self.q = Critics(self.sizes, self.spaces, self.dropout, count)
        self.value = MLPs(count, [*self.sizes, 1])
        self.actor = Actor(self.sizes, self.spaces, self.dropout, count)
        self.target_q = self.target_of(self.q)

    def losses(self, batch: Batch, *, with_policy: bool = True) -> dict[str, Tensor]:
        """Compute the three losses, and what is logged beside them. Each loss reaches only its own network.

        Values have the shape (candidates, batch). Where every action's result is known, each is an entry of the batch.
        """
        state, action, reward, next_state, terminal, mask = self.scaled(batch)
        count = len(self.candidates)

        # V learns an upper expectile of the smaller target twin.
        with torch.no_grad():
            target_q = self.target_q.of(state, action).view(count, 2, -1).amin(1)
        value = self.value(state).expand(-1, -1, len(reward) // len(state)).flatten(1)
        advantage = target_q - value
        results = {
            "v_loss": expectile_loss(advantage, self.expectile),
            "advantage": advantage.detach().mean(),
            "value": value.detach().mean(),
        }

        # Q learns the reward, plus the next state's V.
        target = reward.expand(count, -1)
        if self.gamma > 0:
            with torch.no_grad():
                target = td_target(reward, terminal, self.value(next_state).flatten(1), self.gamma)
        q_losses = q_loss(self.q.of(state, action).view(count, 2, -1), target)
        results["q_loss"] = q_losses.mean()
        if count > 1:
            results.update(zip(self.candidates, q_losses.detach(), strict=True))

        # The policy is extracted by advantage-weighted regression.
        if with_policy:
            log_prob, agreement = self.actor.log_probs(state, action, mask)
            if isinstance(batch, AllActions):
                agreement = (log_prob.view(count, len(state), -1).argmax(2) == batch.action).float().mean()
            results["policy_loss"] = policy_loss(log_prob, advantage.detach(), self.temperature, self.max_weight)
            results["action_agreement"] = agreement
        return results

    def update(self, batches: list[Any]) -> None:
        """Take one step for Q and V, and in every few updates for the policy too."""
        with_policy = self.global_step % self.policy_update_freq == 0
        weights = self._all_weights if with_policy else self._critic_weights
        self.learn(batches, partial(self.losses, with_policy=with_policy), weights, graph=with_policy)
        if self.sparsity:
            step_size = self.lr * self.lr_factor(self.global_step) * ramp(self.global_step, self.total_updates)
            self._penalty.shrink(self.q, [self.value, self.actor], step_size)

    def on_train_start(self) -> None:
        """List the weights once, with and without the policy's, and set up the penalty on the inputs."""
        super().on_train_start()
        self._critic_weights: list[Tensor] = [*self.q.parameters(), *self.value.parameters()]
        self._all_weights = self.trained_parameters()
        if self.sparsity:
            share = rows_per_update(self.trainer, self.data.batch_size) / self.data.splits.distinct_rows()
            self._penalty = InputSparsity(self.sparsity, share, self.data.splits.past_inputs(), self.device)

    def default_monitor(self) -> tuple[str, Mode]:
        """On markets, select by the Q loss. It is far less noisy than the return, which then judges the choice."""
        data = self.data
        if data.has_small_edges and (self.gamma == 0 or data.default_action is not None):
            return "val/q_loss", "min"
        return super().default_monitor()

    def summarise(self, means: Metrics) -> Metrics:
        """Report the Q loss of the best candidate, and not the mean of all."""
        losses = [means[name] for name in self.candidates if name in means]
        return super().summarise(means | {"q_loss": min(losses)} if losses else means)


def _as_list(strengths: float | list[float] | None) -> list[float]:
    return [strengths] if isinstance(strengths, int | float) else list(dict.fromkeys(strengths or ()))

"""Implicit Q-learning (Kostrikov, Nair and Levine 2021, arXiv:2110.06169)."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from litpolicy.data.decisions import AllActions, Batch, Transitions
from litpolicy.errors import require
from litpolicy.runtime.networks import MLPs
from litpolicy.runtime.types import Metrics, Mode
from litpolicy.tasks.policy.greedy import Policy
from litpolicy.tasks.policy.layers import weighted_sum

from .core.placement import rows_per_update
from .offline.algorithm import OfflineAlgorithm
from .offline.candidates.grid import Grid
from .offline.exact_value import ExactValue, cloning_loss, support_loss
from .offline.networks import Actor, Critics, Spread, of_actions, smaller_twin
from .offline.sparsity import InputSparsity, ramp

EXPECTILES = [0.7, 0.9, 0.99]
TEMPERATURES = [1.0, 3.0, 10.0, 30.0]


def expectile_loss(advantage: Tensor, expectile: float) -> Tensor:
    """Move V to an upper expectile of Q over the logged actions (equation 5)."""
    weight = torch.where(advantage < 0, 1 - expectile, expectile)
    return (weight * advantage.square()).mean()


def td_target(reward: Tensor, terminal: Tensor, next_value: Tensor, gamma: float) -> Tensor:
    """Return what Q should be. A timeout is not terminal, so it keeps the value of its next state."""
    return reward + gamma * (1 - terminal.float()) * next_value


def above_their_mean(next_value: Tensor, actions: int) -> Tensor:
    """Take from the values (critics, batch × actions) that follow each state's actions their mean over the actions.

    Where no action moves the world, as no trade moves a price, that mean is the same whatever was done before, so the
    best policy stays. It is far larger and noisier than the differences, and would take up Q's capacity.
    """
    by_action = next_value.unflatten(1, (-1, actions))
    relative: Tensor = by_action - by_action.mean(2, keepdim=True)
    return relative.flatten(1)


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
        dropout: Dropout in the Q networks and the policy. Targets and advantages never use it. Unset: 0.1 for logs,
            and else 0.
        expectile: Which expectile of Q the value is; 0.5 is the mean, and near 1 the best logged action. Several are
            trained side by side, and validation chooses. Unset: 0.7 and 0.9 for logs, and 0.99 too with discrete
            actions; 0.7 for logs if plain; 0.9 for markets, and 0.9999 for positions.
        temperature: The β in the policy's weight exp(β * advantage), with advantages in units of their own spread; 0
            is behaviour cloning. Of several, validation chooses. Unset: 1, 3, 10 and 30 for logs, or 3 if plain; 10
            for markets, and 300 for positions.
        plain: IQL as in its paper: advantages are in units of the scaled rewards, and with discrete actions too,
            V and the policy are fitted by regression and Q is not duelling. Unset: true for markets alone.
        max_weight: The cap on the policy's weight exp(β * advantage), where it is fitted by weighted regression.
        policy_update_freq: The policy is trained in one update out of this many. Unset: 2 for logs, 1 for markets,
            and 8 for positions.
        sparsity: The strength of a group lasso on the inputs, in standard errors; 2 drops most chance inputs.
            Several strengths are trained side by side, and the one with the lowest validation loss is kept; for
            positions, that with the best return. auto is 1.3, 1.8 and 2.4 for markets, 1.2 for positions, and no lasso
            for logs.
    """

    metric_names = (
        *("q_loss", "v_loss", "policy_loss", "spread_loss", "support_loss"),
        *("advantage", "action_agreement", "value"),
    )
    network_settings = ("plain", "expectile", "temperature")
    learns_from_all_actions = True
    _values_are_relative = False  # see `above_their_mean`

    def __init__(
        self,
        *,
        dropout: float | None = None,
        expectile: float | list[float] | None = None,
        temperature: float | list[float] | None = None,
        plain: bool | None = None,
        max_weight: float = 100.0,
        policy_update_freq: int | None = None,
        sparsity: float | list[float] | Literal["auto"] | None = "auto",
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        choose = self.defaults.choose
        strengths = None if sparsity == "auto" else [] if sparsity is None else sparsity
        self.dropout = choose("dropout", dropout, logs=0.1, markets=0.0, positions=0.0)
        self.expectile = choose(
            "expectile", expectile, logs=0.7 if plain else EXPECTILES, markets=0.9, positions=0.9999
        )
        self.temperature = choose(
            "temperature", temperature, logs=3.0 if plain else TEMPERATURES, markets=10.0, positions=300.0
        )
        self.plain = choose("plain", plain, logs=False, markets=True, positions=False)
        self.max_weight = max_weight
        self.policy_update_freq = choose("policy_update_freq", policy_update_freq, logs=2, markets=1, positions=8)
        self.sparsity = choose("sparsity", strengths, logs=[], markets=[1.3, 1.8, 2.4], positions=[1.2])
        self.grid = Grid.of(self.temperature, self.expectile, self.sparsity)
        require(0 <= self.dropout < 1, "model.dropout must be at least 0 and below 1.")
        require(max_weight > 0, "model.max_weight must be above 0.")
        require(self.policy_update_freq > 0, "model.policy_update_freq must be above 0.")

    @property
    def is_closed_form(self) -> bool:
        """Whether V and the policy are the exact optima of their losses, given Q and the log's action chances."""
        return self.spaces.discrete and not self.plain

    def prepare(self, stage: str) -> None:
        """Learn only how the actions' values differ, where the data says that nothing else counts."""
        self._values_are_relative = self.data.world_ignores_actions
        super().prepare(stage)

    def make_networks(self) -> None:
        """Make twin Q with its target and V for each critic of the grid, and the actors."""
        if "expectile" in self.defaults.unset and self.expectile == EXPECTILES and not self.spaces.discrete:
            self.expectile = EXPECTILES[:-1]  # a network for V diverges at the highest
            self.remember_arguments({"expectile": self.expectile})
        self.grid = grid = Grid.of(self.temperature, self.expectile, self.sparsity)
        candidates = grid.candidates()
        if self._values_are_relative:  # a Q that drops the signal has steadier targets, and so a lower loss
            candidates = [candidate._replace(loss="") for candidate in candidates]
        self.try_side_by_side(candidates, grid.middle)
        self.q = Critics(self.sizes, self.spaces, self.dropout, grid.critics, duelling=self.is_closed_form)
        if self.is_closed_form:
            self.value: MLPs = ExactValue(self.sizes, self.spaces, grid.expectiles)
            actors = grid.critics if grid.strengths else 1  # clones of the log, each with the inputs of its critic
        else:
            self.value = MLPs(grid.critics, [*self.sizes, 1])
            actors = len(self.candidates)
        self.actor = Actor(self.sizes, self.spaces, self.dropout, actors)
        self.spread = None if self.plain else Spread(grid.critics)
        self.target_q = self.target_of(self.q)

    def losses(self, batch: Batch, *, with_policy: bool = True) -> dict[str, Tensor]:
        """Compute the losses, and what is logged beside them. Each loss reaches only its own network.

        Values have the shape (critics, batch). Where every action's result is known, each is an entry of the batch.
        """
        if isinstance(self.value, ExactValue):
            return self._closed_form_losses(batch, self.value, with_policy=with_policy)
        scaled = self.scaled(batch)
        state, action, *_ = scaled

        # V learns an upper expectile of the smaller target twin.
        with torch.no_grad():
            target_q = smaller_twin(self.target_q.of(state, action))
        value = self.value(state).expand(-1, -1, len(scaled.reward) // len(state)).flatten(1)
        advantage = target_q - value
        v_losses = map(expectile_loss, advantage.chunk(len(self.grid.expectiles)), self.grid.expectiles)
        results = {"v_loss": torch.stack(list(v_losses)).mean(), "value": self._cautious_mean(value.detach())}
        advantage = advantage.detach()
        results["advantage"] = advantage.mean()

        # Q learns the reward, plus the next state's V.
        results |= self._q_losses(self.q.of(state, action), scaled)

        # The policies are extracted by advantage-weighted regression.
        if with_policy:
            if self.spread is not None:
                results["spread_loss"] = self.spread.loss(advantage)
                advantage = advantage / self.spread().detach()
            log_prob, agreement = self.actor.log_probs(state, action, scaled.mask)
            if isinstance(batch, AllActions):
                agreement = (log_prob.view(len(log_prob), len(state), -1).argmax(2) == batch.action).float().mean()
            pairs = zip(log_prob.chunk(len(self.grid.temperatures)), self.grid.temperatures, strict=True)
            policy_losses = [policy_loss(part, advantage, temperature, self.max_weight) for part, temperature in pairs]
            results |= {"policy_loss": torch.stack(policy_losses).mean(), "action_agreement": agreement}
        return results

    def _closed_form_losses(self, batch: Batch, exact: ExactValue, *, with_policy: bool) -> dict[str, Tensor]:
        """Learn Q as above. V and the policy follow from it, so their networks only clone the log."""
        scaled = self.scaled(batch)
        state, action, *_, mask = scaled
        q = self.q.of_all(state)
        results = self._q_losses(of_actions(q, action), scaled)
        if not with_policy:
            return results
        assert self.spread is not None
        with torch.no_grad():
            target_q = smaller_twin(self.target_q.of_all(state))
        log_chances = exact.log_chances(state)
        value = exact.of(target_q, log_chances)
        advantage = of_actions(target_q - value[..., None], action)
        log_prob, agreement = self.actor.log_probs(state, self.spaces.unit(batch.action), mask)
        return results | {
            "v_loss": cloning_loss(log_chances, action),
            "policy_loss": -log_prob.mean(),
            "spread_loss": self.spread.loss(advantage),
            "support_loss": support_loss(q, value - self.spread().detach(), log_chances, mask),
            "value": self._cautious_mean(value),
            "advantage": advantage.mean(),
            "action_agreement": agreement,
        }

    def _q_losses(self, q: Tensor, scaled: Transitions) -> dict[str, Tensor]:
        target = scaled.reward.expand(self.grid.critics, -1)
        if self.gamma > 0:
            next_value = self._next_value(scaled.next_observation)
            if self._values_are_relative:
                next_value = above_their_mean(next_value, scaled.action.shape[1])
            target = td_target(scaled.reward, scaled.terminal, next_value, self.gamma)
        losses = q_loss(q.view(self.grid.critics, 2, -1), target)
        by_strength = {} if self._values_are_relative else self.grid.by_strength(losses.detach())
        return {"q_loss": losses.mean()} | by_strength

    def _cautious_mean(self, value: Tensor) -> Tensor:
        """Average V at the lowest expectile. If only a higher one diverges, validation passes over it."""
        return value.chunk(len(self.grid.expectiles))[0].mean()

    @torch.no_grad()
    def _next_value(self, state: Tensor) -> Tensor:
        if isinstance(self.value, ExactValue):
            return self.value.of(smaller_twin(self.target_q.of_all(state)), self.value.log_chances(state))
        return self.value.forward(state).flatten(1)

    def candidate_policy(self, candidate: int) -> Policy:
        """Copy a policy, with Q as its values. The closed form takes the best of log π_log + β · Q / spread."""
        if not self.spaces.discrete:
            return super().candidate_policy(candidate)
        temperature, critic = self.grid.place(candidate)
        twins = self.target_q.twins(critic)
        rewards = self.reward_scaler  # a shift cannot be undone, since it counts for as long as an episode lasts
        values = None if rewards.shift else weighted_sum(twins, [0.5 / rewards.scale] * 2)
        if self.spread is None:
            return replace(super().candidate_policy(candidate), value_layers=values)
        clone = super().candidate_policy(critic if self.grid.strengths else 0)
        factor = temperature / self.spread()[critic].item()
        layers = weighted_sum([clone.layers, *twins], [1, factor / 2, factor / 2])
        return replace(clone, layers=layers, value_layers=values)

    def update(self, batches: list[Any]) -> None:
        """Take one step for Q and V, and in every few updates for the policy too."""
        with_policy = self.global_step % self.policy_update_freq == 0
        weights = self._all_weights if with_policy else self._critic_weights
        self.learn(batches, partial(self.losses, with_policy=with_policy), weights, graph=with_policy)
        if self.grid.strengths:
            step_size = self.lr * self.lr_factor(self.global_step) * ramp(self.global_step, self.total_updates)
            others = [self.actor] if self.is_closed_form else [self.value, self.actor]
            self._penalty.shrink(self.q, others, step_size)

    def on_train_start(self) -> None:
        """List the weights once, with and without the policy's, and set up the penalty on the inputs."""
        super().on_train_start()
        critics = [self.q] if self.is_closed_form else [self.q, self.value]
        self._critic_weights: list[Tensor] = [weight for network in critics for weight in network.parameters()]
        self._all_weights = self.trained_parameters()
        if self.grid.strengths:
            share = rows_per_update(self.trainer, self.data.batch_size) / self.data.splits.distinct_rows()
            strengths = self.grid.strengths * len(self.grid.expectiles)
            splits = self.data.splits
            self._penalty = InputSparsity(strengths, share, splits.past_inputs(), self.device, splits.kept_inputs())

    def default_monitor(self) -> tuple[str, Mode]:
        """On markets, select by the Q loss. It is far less noisy than the return, which then judges the choice."""
        data = self.data
        if data.kind == "markets" and (self.gamma == 0 or data.default_action is not None):
            return "val/q_loss", "min"
        return super().default_monitor()

    def summarise(self, means: Metrics) -> Metrics:
        """Report the Q loss of the best strength of sparsity, and not the mean of all."""
        losses = [means[candidate.loss] for candidate in self.candidates if candidate.loss in means]
        return super().summarise(means | {"q_loss": min(losses)} if losses else means)

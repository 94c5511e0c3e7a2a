"""Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347) for language models.

The per-token KL penalty and its controller are those of Ziegler et al. 2019 (arXiv:1909.08593).
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from litpolicy.data.text.tokens import Row
from litpolicy.errors import require
from litpolicy.lm.auxiliary.critic import Critic
from litpolicy.lm.engine import Engine
from litpolicy.lm.memory.estimate import Workload
from litpolicy.runtime.machine.distributed import sum_in_place
from litpolicy.runtime.messages import log
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Checkpoint, Json

from .language.losses import clipped_loss
from .language.rollout import Piece, Rollout
from .language.rollout_algorithm import RolloutAlgorithm
from .language.weights.given import ModelOrName


def token_rewards(scores: Tensor, kl: Tensor, lengths: Tensor, kl_coef: float) -> Tensor:
    """Give each of (tokens,) its KL penalty, and each sequence's last token its score too."""
    return (-kl_coef * kl).index_add(0, lengths.cumsum(0) - 1, scores)


def gae(rewards: Tensor, values: Tensor, lengths: Tensor, gamma: float, lam: float) -> Tensor:
    """Compute generalised advantage estimates for (tokens,). A token's value is that of the state before it.

    Only sampled tokens are steps, so an episode's advantages run across its turns and skip its observations.
    """
    is_token = torch.arange(int(lengths.max()) + 1, device=lengths.device) < lengths[:, None]  # (sequences, steps + 1)
    rewards = rewards.new_zeros(is_token.shape).masked_scatter(is_token, rewards)
    values = values.new_zeros(is_token.shape).masked_scatter(is_token, values)
    advantages = torch.zeros_like(rewards)
    for t in reversed(range(is_token.shape[1] - 1)):
        td_error = rewards[:, t] + gamma * values[:, t + 1] - values[:, t]
        advantages[:, t] = td_error + gamma * lam * advantages[:, t + 1]
    return advantages[is_token]


def whitened(values: Tensor) -> Tensor:
    """Scale values to mean 0 and variance 1. A single value becomes 0."""
    centred = values - values.mean()
    variance = centred.square().sum() / max(len(values) - 1, 1)
    return centred / (variance + 1e-8).sqrt()


def value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Return half of each squared error. Moving further than `clip` from the old value gains nothing."""
    plain = (values - returns).square()
    clipped = (values.clamp(old - clip, old + clip) - returns).square()
    return torch.maximum(plain, clipped) / 2


def kl_step(kl: float, target: float, sequences: int, horizon: int) -> float:
    """Return the factor by which β moves after an update with this KL for each sequence."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return 1 + error * min(sequences / horizon, 1)


@dataclass(frozen=True)
class Targets:
    """What stays fixed over the epochs. Each is of shape (tokens,)."""

    log_probs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor
    importance: Tensor


class PPO(RolloutAlgorithm):
    """Improve a language model's reward in small steps, against a learned value of each token's state.

    Args:
        model_name_or_path: A Hub id, a model folder, or an earlier run's export/, adapters included. On SymbolicData,
            scratch makes a small new model.
        num_generations: Answers sampled for each prompt.
        temperature: Divides the logits, in sampling and in the loss.
        kl_coef: The weight β of the KL penalty against the starting policy. At 0 no reference is kept.
        kl_target: Adapt β so that an answer's KL nears this many nats. Unset: β is fixed.
        kl_horizon: Over this many answers, β changes by about a fifth at most.
        ppo_epochs: Epochs over each rollout.
        gamma: The discount from one token to the next.
        lam: GAE's λ.
        epsilon: The ratio is clipped to 1 ± this.
        value_clip: How far a value may move within one rollout.
        value_coef: The weight of the value loss.
        critic: Whether the value head reads the policy's backbone, or one of its own.
        missing_eos_penalty: Taken off the score of an answer that did not stop by itself.
    """

    applies_importance_weights = True
    metric_names = (
        *("reward", "kl", "sequence_kl", "kl_coef", "entropy", "completion_length", "policy_loss", "value_loss"),
        *("explained_variance", "ratio", "clipped", "sampler_gap"),
    )

    def __init__(
        self,
        model_name_or_path: ModelOrName,
        *,
        num_generations: int = 1,
        temperature: float = 0.7,
        kl_coef: float = 0.05,
        kl_target: float | None = None,
        kl_horizon: int = 10_000,
        ppo_epochs: int = 4,
        gamma: float = 1.0,
        lam: float = 0.95,
        epsilon: float = 0.2,
        value_clip: float = 0.2,
        value_coef: float = 0.1,
        critic: Literal["shared", "separate"] = "shared",
        missing_eos_penalty: float = 0.0,
        **settings: Any,
    ) -> None:
        super().__init__(
            model_name_or_path, num_generations=num_generations, temperature=temperature, kl_coef=kl_coef, **settings
        )
        require(min(ppo_epochs, kl_horizon) >= 1, "model.ppo_epochs and model.kl_horizon must be at least 1.")
        require(0 <= gamma <= 1 and 0 <= lam <= 1, "model.gamma and model.lam must be from 0 to 1.")
        require(0 <= epsilon < math.inf, "model.epsilon must be at least 0.")
        require(0 <= value_clip < math.inf, "model.value_clip must be at least 0.")
        require(0 <= value_coef < math.inf, "model.value_coef must be at least 0.")
        require(0 <= missing_eos_penalty < math.inf, "model.missing_eos_penalty must be at least 0.")
        require(
            kl_target is None or min(kl_target, kl_coef) > 0, "model.kl_target and its model.kl_coef must be above 0."
        )
        self.kl_target = kl_target
        self.kl_horizon = kl_horizon
        self.ppo_epochs = ppo_epochs
        self.gamma = gamma
        self.lam = lam
        self.epsilon = epsilon
        self.value_clip = value_clip
        self.value_coef = value_coef
        self.critic_kind = critic
        self.missing_eos_penalty = missing_eos_penalty
        self.kl_factor = 1.0  # what the controller has made of kl_coef

    def update(self, batches: list[list[Row]]) -> None:
        """Sample and score, estimate advantages, then take several epochs of clipped steps."""
        rollout = self.roll_out(batches).rewarded()
        if not rollout.samples:
            return
        targets, first_pass = self.targets(rollout)
        for epoch in range(self.ppo_epochs):
            generator = torch.Generator().manual_seed(derive_seed(self.seed, "minibatches", self.global_step, epoch))
            for minibatch in self.minibatches(torch.randperm(len(rollout.samples), generator=generator)):
                tokens = rollout.lengths[minibatch].sum()
                for piece in self.pieces(rollout, minibatch.sort().values):
                    log_probs, values = first_pass.pop() if first_pass else self.log_probs_and_values(piece)
                    loss = self.token_losses(log_probs, values, piece.places, targets).sum() / tokens
                    loss.backward()
                self.apply_gradients(self.trained_parameters())

    def targets(self, rollout: Rollout) -> tuple[Targets, list[tuple[Tensor, Tensor]]]:
        """Measure the rollout under the policy that wrote it. Each process runs its share, and all get the whole.

        Where the first step would repeat that very pass, its results are returned too, with their graph.
        """
        unstopped = torch.tensor([not sample.answer.stopped for sample in rollout.samples])
        scores = (rollout.rewards - self.missing_eos_penalty * unstopped).to(rollout.sampled)
        self.critic.start_at(scores.mean())

        pieces = self.pieces(rollout, torch.arange(len(rollout.samples)))
        reference = self.log_probs(rollout, pieces, self.reference) if self.reference else None
        is_reused = len(pieces) == 1 and self.num_minibatches == 1
        with torch.set_grad_enabled(is_reused):
            measured = [self.log_probs_and_values(piece) for piece in pieces]
        log_probs = torch.zeros_like(rollout.sampled)
        values = torch.zeros_like(rollout.sampled)
        for piece, (piece_log_probs, piece_values) in zip(pieces, measured, strict=True):
            log_probs[piece.places] = piece_log_probs.detach()
            values[piece.places] = piece_values.detach()
        kl = torch.zeros_like(log_probs) if reference is None else log_probs - reference
        sum_in_place([log_probs, values, kl], self.trainer.world_size)

        kl_coef = self.kl_coef * self.kl_factor if self.kl_target else self.kl_coef
        penalties = (self.missing_eos_penalty * unstopped).to(kl).index_add(0, rollout.sequence, kl_coef * kl)
        scores = scores - rollout.failed * (penalties.max() - penalties)  # a failure saves none of them by ending early
        final_scores = scores.index_add(0, rollout.sequence, -rollout.step_rewards)  # what no step has paid
        rewards = token_rewards(final_scores, kl, rollout.lengths, kl_coef) + rollout.step_rewards
        # A critic that still overrates the cost of the steps to come would make failing look like an escape from them.
        needs_whole_returns = rollout.failed.any() and rollout.step_rewards.any()
        advantages = gae(rewards, values, rollout.lengths, self.gamma, 1.0 if needs_whole_returns else self.lam)
        returns = advantages + values

        metrics: dict[str, Tensor | float] = {"sampler_gap": (log_probs - rollout.sampled).abs().mean()}
        variance = returns.var(correction=0)
        if variance > 1e-12:
            metrics["explained_variance"] = 1 - advantages.var(correction=0) / variance
        if self.reference:
            sequence_kl = kl.sum().item() / len(scores)
            metrics.update(kl=kl.mean(), sequence_kl=sequence_kl, kl_coef=kl_coef)
            if self.kl_target and math.isfinite(sequence_kl):
                self.kl_factor *= kl_step(sequence_kl, self.kl_target, len(scores), self.kl_horizon)
        self.train_means.update(metrics, len(scores))
        importance = self.importance_weights(log_probs, rollout.sampled)
        return Targets(log_probs, values, whitened(advantages), returns, importance), measured if is_reused else []

    def token_losses(self, log_probs: Tensor, values: Tensor, places: Tensor, targets: Targets) -> Tensor:
        """Compute the loss of each token in one pass. `places` is where they are in the rollout."""
        log_ratio = log_probs - targets.log_probs[places]
        policy, clipped = clipped_loss(log_ratio, targets.advantages[places], self.epsilon, self.epsilon)
        value = value_loss(values, targets.values[places], targets.returns[places], self.value_clip)
        metrics = {"policy_loss": policy, "value_loss": value, "ratio": log_ratio.exp(), "clipped": clipped.float()}
        self.train_means.update({name: tensor.mean() for name, tensor in metrics.items()}, len(places))
        return targets.importance[places] * policy + self.value_coef * value

    def log_probs_and_values(self, piece: Piece) -> tuple[Tensor, Tensor]:
        """Run the policy and the critic on one pass. With a shared backbone, one forward gives both."""
        scores = self.score(piece)
        with self.autocast():
            return scores.log_probs, self.critic(piece.inputs, scores)

    # The critic and the controller, in memory and on disk

    def add_networks(self) -> list[Engine]:
        """Make the critic, from an earlier export's if there is one."""
        self.critic = Critic(self.lm.network, separate=self.critic_kind == "separate")
        if self.critic.load(self.lm.source, is_expected=self.lm.source.exported_by == "PPO"):
            log.info("The value head continues from that export's.")
        return [self.critic.engine] if self.critic.engine else []

    def workload(self, stage: str) -> Workload:
        """Count a separate critic as a second model to train, which keeps activations of its own."""
        workload = super().workload(stage)
        if stage != "fit" or self.critic_kind == "shared":
            return workload
        return replace(workload, trained_networks=2, bytes_per_trained_weight=2 * workload.bytes_per_trained_weight)

    def fixed_settings(self) -> Json:
        """Add the kind of critic."""
        return super().fixed_settings() | {"critic": self.critic_kind}

    def export(self, folder: Path, *, merge_lora: bool, dtype: torch.dtype = torch.float32) -> None:
        """Write a plain causal LM, with the value head in a file beside it."""
        super().export(folder, merge_lora=merge_lora, dtype=dtype)
        self.critic.save(folder, dtype)

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Add the controller's state."""
        super().on_save_checkpoint(checkpoint)
        checkpoint["ppo"] = {"kl_factor": self.kl_factor}

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Restore the controller's state."""
        super().on_load_checkpoint(checkpoint)
        self.kl_factor = checkpoint["ppo"]["kl_factor"]

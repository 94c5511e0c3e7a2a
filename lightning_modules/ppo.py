"""Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347) for language models.

The per-token KL penalty and its controller are those of Ziegler et al. 2019 (arXiv:1909.08593).
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from litpolicy.errors import require
from litpolicy.lm.critic import Critic
from litpolicy.lm.engine import Engine
from litpolicy.runtime.messages import log
from litpolicy.runtime.seeds import derive_seed

from .core.distributed import sum_in_place
from .language.losses import clipped_loss
from .language.rollout import Piece, Rollout
from .language.rollout_algorithm import RolloutAlgorithm


def token_rewards(scores: Tensor, kl: Tensor, lengths: Tensor, kl_coef: float) -> Tensor:
    """(tokens,): the KL penalty, plus each sequence's score at its last token."""
    return (-kl_coef * kl).index_add(0, lengths.cumsum(0) - 1, scores)


def gae(rewards: Tensor, values: Tensor, lengths: Tensor, gamma: float, lam: float) -> Tensor:
    """(tokens,): generalised advantage estimates. A token's value is that of the state before it."""
    real = torch.arange(int(lengths.max()) + 1, device=lengths.device) < lengths[:, None]  # (sequences, longest + 1)
    rewards, values = (x.new_zeros(real.shape).masked_scatter(real, x) for x in (rewards, values))
    advantages = torch.zeros_like(rewards)
    for t in reversed(range(real.shape[1] - 1)):
        surprise = rewards[:, t] + gamma * values[:, t + 1] - values[:, t]
        advantages[:, t] = surprise + gamma * lam * advantages[:, t + 1]
    return advantages[real]


def whitened(values: Tensor) -> Tensor:
    """Mean 0 and variance 1. A single value becomes 0."""
    centred = values - values.mean()
    return centred / (centred.square().sum() / max(len(values) - 1, 1) + 1e-8).sqrt()


def value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Half of each token's squared error, which gains nothing from moving further than `clip` from the old value."""
    return torch.maximum((values - returns).square(), (values.clamp(old - clip, old + clip) - returns).square()) / 2


def kl_step(kl: float, target: float, sequences: int, horizon: int) -> float:
    """The factor by which β moves after an update with this KL for each sequence."""
    return 1 + min(max(kl / target - 1, -0.2), 0.2) * min(sequences / horizon, 1)


@dataclass(frozen=True)
class Targets:
    """What stays fixed over the epochs. Each is of shape (tokens,)."""

    log_probs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


class PPO(RolloutAlgorithm):
    """Improve a language model's reward in small steps, against a learned value of each token's state.

    Args:
        model_name_or_path: A Hub id, a model folder, or an earlier run's export/, adapters included.
        num_generations: Answers sampled for each prompt.
        temperature: Divides the logits, in sampling and in the loss.
        kl_coef: The weight β of the KL penalty against the starting policy. At 0 no reference is kept.
        kl_target: Adapt β so that an answer's KL nears this many nats. Unset: β is fixed.
        kl_horizon: Over this many answers, β changes by about a fifth at most.
        ppo_epochs: Passes over each rollout.
        gamma: The discount from one token to the next.
        lam: GAE's λ.
        epsilon: The ratio is clipped to 1 ± this.
        value_clip: How far a value may move within one rollout.
        value_coef: The weight of the value loss.
        critic: Whether the value head reads the policy's backbone, or one of its own.
        missing_eos_penalty: Taken off the score of an answer that did not stop by itself.
    """

    metric_names = (
        *("reward", "kl", "sequence_kl", "kl_coef", "entropy", "completion_length", "policy_loss", "value_loss"),
        *("explained_variance", "ratio", "clipped", "sampler_gap"),
    )
    fixed_on_resume = (*RolloutAlgorithm.fixed_on_resume, "critic")

    def __init__(
        self,
        model_name_or_path: str,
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
        for key in ("epsilon", "value_clip", "value_coef", "missing_eos_penalty"):
            require(0 <= self.hparams[key] < math.inf, f"model.{key} must be at least 0.")
        require(
            kl_target is None or min(kl_target, kl_coef) > 0, "model.kl_target and its model.kl_coef must be above 0."
        )
        self.kl_factor = 1.0  # what the controller has made of kl_coef

    def update(self, batches: list[list[int]]) -> None:
        """Sample and score, estimate advantages, then take several epochs of clipped steps."""
        rollout = self.roll_out(batches).rewarded()
        if not rollout.samples:
            return
        targets, measured = self.targets(rollout)
        for epoch in range(self.hparams["ppo_epochs"]):
            generator = torch.Generator().manual_seed(derive_seed(self.seed, "minibatches", self.global_step, epoch))
            for minibatch in self.minibatches(torch.randperm(len(rollout.samples), generator=generator)):
                tokens = rollout.lengths[minibatch].sum()
                for piece in self.pieces(rollout, minibatch.sort().values):
                    log_probs, values = measured.pop() if measured else self.log_probs_and_values(piece)
                    (self.token_losses(log_probs, values, piece.places, targets).sum() / tokens).backward()
                self.apply_gradients(self.trained_parameters())

    def targets(self, rollout: Rollout) -> tuple[Targets, list[tuple[Tensor, Tensor]]]:
        """Measure the rollout under the policy that wrote it. Each process runs its share, and all get the whole.

        Where the first step would repeat that very pass, its results are returned too, with their graph.
        """
        keys = self.hparams
        pieces = self.pieces(rollout, torch.arange(len(rollout.samples)))
        unstopped = torch.tensor([not sample.answer.stopped for sample in rollout.samples])
        scores = (rollout.rewards - keys["missing_eos_penalty"] * unstopped).to(rollout.sampled)
        self.critic.start_at(scores.mean())
        log_probs = torch.zeros_like(rollout.sampled)
        values = torch.zeros_like(rollout.sampled)
        reference = self.log_probs(rollout, pieces, self.reference) if self.reference else log_probs
        with torch.set_grad_enabled(reused := len(pieces) == keys["num_minibatches"] == 1):
            measured = [self.log_probs_and_values(piece) for piece in pieces]
        for piece, pair in zip(pieces, measured, strict=True):
            log_probs[piece.places], values[piece.places] = (tensor.detach() for tensor in pair)
        kl = log_probs - reference
        sum_in_place([log_probs, values, kl], self.trainer.world_size)

        kl_coef = keys["kl_coef"] * (self.kl_factor if keys["kl_target"] else 1)
        rewards = token_rewards(scores, kl, rollout.lengths, kl_coef)
        advantages = gae(rewards, values, rollout.lengths, keys["gamma"], keys["lam"])
        returns = advantages + values

        metrics: dict[str, Tensor | float] = {"sampler_gap": (log_probs - rollout.sampled).abs().mean()}
        if (variance := returns.var(correction=0)) > 1e-12:
            metrics["explained_variance"] = 1 - advantages.var(correction=0) / variance
        if self.reference:
            sequence_kl = kl.sum().item() / len(scores)
            metrics |= {"kl": kl.mean(), "sequence_kl": sequence_kl, "kl_coef": kl_coef}
            if keys["kl_target"] and math.isfinite(sequence_kl):
                self.kl_factor *= kl_step(sequence_kl, keys["kl_target"], len(scores), keys["kl_horizon"])
        self.train_means.update(metrics, len(scores))
        return Targets(log_probs, values, whitened(advantages), returns), measured if reused else []

    def token_losses(self, log_probs: Tensor, values: Tensor, at: Tensor, targets: Targets) -> Tensor:
        """The loss of each token in one pass. `at` is where they are in the rollout."""
        keys = self.hparams
        log_ratio = log_probs - targets.log_probs[at]
        policy, clipped = clipped_loss(log_ratio, targets.advantages[at], keys["epsilon"], keys["epsilon"])
        value = value_loss(values, targets.values[at], targets.returns[at], keys["value_clip"])
        metrics = {"policy_loss": policy, "value_loss": value, "ratio": log_ratio.exp(), "clipped": clipped.float()}
        self.train_means.update({name: tensor.mean() for name, tensor in metrics.items()}, len(at))
        losses: Tensor = policy + keys["value_coef"] * value
        return losses

    def log_probs_and_values(self, piece: Piece) -> tuple[Tensor, Tensor]:
        """With a shared backbone, one forward pass gives both."""
        scores = self.score(piece)
        with self.autocast():
            return scores.log_probs, self.critic(piece.work, scores)

    # The critic and the controller, in memory and on disk

    def add_networks(self) -> list[Engine]:
        """The value head."""
        self.critic = Critic(self.model, separate=self.hparams["critic"] == "separate")
        if self.critic.load(self.source):
            log.info("The value head continues from that export's.")
        return [self.critic.engine] if self.critic.engine else []

    def trained_networks(self) -> int:
        """A separate critic keeps activations of its own."""
        return 1 if self.hparams["critic"] == "shared" else 2

    def bytes_per_trained_weight(self) -> int:
        """A separate critic is a second model to train."""
        own = super().bytes_per_trained_weight()
        return own if self.hparams["critic"] == "shared" else 2 * own - 4 * bool(self.hparams["kl_coef"])

    def export(self, folder: Path, *, merge_lora: bool) -> None:
        """A plain causal LM, with the value head in a file beside it."""
        super().export(folder, merge_lora=merge_lora)
        self.critic.save(folder)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the controller's state."""
        super().on_save_checkpoint(checkpoint)
        checkpoint["ppo"] = {"kl_factor": self.kl_factor}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """See `on_save_checkpoint`."""
        super().on_load_checkpoint(checkpoint)
        self.kl_factor = checkpoint["ppo"]["kl_factor"]

"""Implicit Q-learning (Kostrikov, Nair and Levine 2021, arXiv:2110.06169)."""

import copy
from pathlib import Path
from typing import Any, Literal, cast

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from litpolicy.datamodules.offline import OfflineData, Spaces, Statistics, Transitions
from litpolicy.errors import require
from litpolicy.runtime.seeds import derive_seed

from .core.algorithm import Algorithm
from .core.schedules import lr_factor
from .offline.captured import CapturedUpdates
from .offline.cloning import clone_behaviour
from .offline.networks import Actor, Critics, MLPs, Scaler
from .offline.policy import Policy, save_policy, snapshot, usage


def expectile_loss(advantage: Tensor, expectile: float) -> Tensor:
    """Equation 5: V moves to an upper expectile of Q over the logged actions."""
    return (torch.where(advantage < 0, 1 - expectile, expectile) * advantage.square()).mean()


def td_target(reward: Tensor, terminal: Tensor, next_value: Tensor, gamma: float) -> Tensor:
    """A timeout is not terminal, so it keeps the value of its next state."""
    return reward + gamma * (1 - terminal.float()) * next_value


def q_loss(q: Tensor, target: Tensor) -> Tensor:
    """Equation 6, summed over the twins. q: (2, batch); target: (batch,)."""
    return (q - target).square().mean(1).sum()


def policy_loss(log_prob: Tensor, advantage: Tensor, temperature: float, max_weight: float) -> Tensor:
    """Equation 7: copy the logged actions, each weighted by how much better than usual it is."""
    return -((temperature * advantage).exp().clamp(max=max_weight) * log_prob).mean()


class IQL(Algorithm):
    """Learn a policy from logged decisions, without ever valuing an action that the log does not hold.

    Args:
        hidden_dim: The width of every network.
        num_layers: Hidden layers in every network.
        dropout: Dropout in the Q networks and the policy. Targets and advantages never use it.
        expectile: Which expectile of Q the value is; 0.5 is the mean, and near 1 the best logged action.
        temperature: The β in the policy's weight exp(β * advantage); 0 is behaviour cloning.
        max_weight: The cap on that weight.
        gamma: The discount.
        tau: How far the target networks move towards Q in each update.
        policy_update_freq: The policy is trained in one update out of this many.
        reward_normalisation: By the training split. std divides by the deviation, and standard also subtracts the
            mean; returns makes the episodes' returns span 1,000 and minus_one subtracts 1, as in the paper.
        reward_scale: What rewards are multiplied by, in place of the normalisation's own factor.
        lr: The peak learning rate, which decays to 0 along a cosine.
        weight_decay: AdamW's weight decay.
        max_grad_norm: The norm to clip gradients to; trainer.gradient_clip_val overrides it.
    """

    data_type = OfflineData
    metric_names = ("q_loss", "v_loss", "policy_loss", "advantage", "action_agreement", "value")
    fixed_on_resume = ("hidden_dim", "num_layers")

    def __init__(
        self,
        *,
        hidden_dim: int = 256,
        num_layers: int = 2,
        dropout: float = 0.1,
        expectile: float = 0.7,
        temperature: float = 3.0,
        max_weight: float = 100.0,
        gamma: float = 0.99,
        tau: float = 0.005,
        policy_update_freq: int = 2,
        reward_normalisation: Literal["std", "standard", "returns", "minus_one", "none"] = "std",
        reward_scale: float | None = None,
        lr: float = 3e-4,
        weight_decay: float = 1e-4,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(lr, max_grad_norm)
        self.save_hyperparameters(logger=False)
        for key in ("hidden_dim", "num_layers", "policy_update_freq", "max_weight", "reward_scale"):
            require(self.hparams[key] is None or self.hparams[key] > 0, f"model.{key} must be above 0.")
        require(min(temperature, weight_decay) >= 0, "model.temperature and model.weight_decay must be at least 0.")
        require(0 <= dropout < 1, "model.dropout must be at least 0 and below 1.")
        require(0 < expectile < 1, "model.expectile must lie strictly between 0 and 1.")
        require(0 <= gamma <= 1 and 0 < tau <= 1, "model.gamma and model.tau must lie between 0 and 1.")
        self.spaces: Spaces | None = None

    # The method

    def losses(self, batch: Transitions, *, with_policy: bool = True) -> dict[str, Tensor]:
        """The three losses, and what is logged beside them. Each loss reaches only its own network."""
        assert self.spaces is not None
        keys = self.hparams
        action = self.spaces.unit(batch.action)
        state = self.scaler(batch.observation)
        next_state = self.scaler(batch.next_observation)
        with torch.no_grad():
            target_q = self.target_q.of(state, action).amin(0)
            reward = (batch.reward.view(-1) - self.reward_shift) * self.reward_scale
            target = td_target(reward, batch.terminal.view(-1), self.value(next_state).view(-1), keys["gamma"])
        value = self.value(state).view(-1)
        advantage = target_q - value
        results = {
            "v_loss": expectile_loss(advantage, keys["expectile"]),
            "q_loss": q_loss(self.q.of(state, action), target),
            "advantage": advantage.detach().mean(),
            "value": value.detach().mean(),
        }
        if with_policy:
            log_prob, results["action_agreement"] = self.actor.judge(state, action, batch.mask)
            results["policy_loss"] = policy_loss(log_prob, advantage.detach(), keys["temperature"], keys["max_weight"])
        return results

    def update(self, batches: list[Transitions]) -> None:
        """One backward pass and one optimiser step for all the networks, then the targets follow."""
        with_policy = self.global_step % self.hparams["policy_update_freq"] == 0
        if self._captured.update(batches, with_policy=with_policy):  # the same, as one CUDA graph
            return
        total = self.global_count(sum(len(batch.action) for batch in batches))
        for batch in batches:
            if count := len(batch.action):
                self.train_means.update(self.gradients(batch, count / total, with_policy=with_policy), count)
        if self.apply_gradients(self.trained[with_policy]):
            with torch.no_grad():
                torch._foreach_lerp_(*self.followers, self.hparams["tau"])

    def gradients(self, batch: Transitions, share: float, *, with_policy: bool) -> dict[str, Tensor]:
        """Add a batch's share of the update's gradient, and return its metrics."""
        with self.autocast():
            results = self.losses(batch, with_policy=with_policy)
        torch.autograd.backward((results["v_loss"] + results["q_loss"] + results.get("policy_loss", 0.0)) * share)
        return results

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """One AdamW. It passes over the policy, decay included, in updates that give it no gradient."""
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trained, self.lr, weight_decay=self.hparams["weight_decay"], fused=True)

    def lr_factor(self, update: int) -> float:
        """Cosine decay."""
        return lr_factor(update, self.total_updates, "cosine")

    # Networks

    @property
    def data(self) -> OfflineData:
        """The logged decisions."""
        return cast(OfflineData, super().data)

    @property
    def reward_scale(self) -> float:
        """With tiny rewards every weight would be 1, and IQL would be behaviour cloning."""
        rewards = self.rewards
        kind = self.hparams["reward_normalisation"]
        divisor = {"returns": rewards.get("range", 0) / 1000, "minus_one": 1, "none": 1}.get(kind, rewards["std"])
        return float(self.hparams["reward_scale"] or 1 / (divisor or rewards["max"] or 1.0))

    @property
    def reward_shift(self) -> float:
        """Where episodes can terminate, a shift changes which policy is best, so there is none by default."""
        return {"standard": self.rewards["mean"], "minus_one": 1.0}.get(self.hparams["reward_normalisation"], 0.0)

    def prepare(self, stage: str) -> None:
        """Size the networks by the data. For any other stage than `fit`, the checkpoint does that."""
        if stage == "fit" and self.spaces is None:
            self.build(self.data.spaces(), self.data.statistics())

    def build(self, spaces: Spaces, statistics: Statistics) -> None:
        """Make the networks, from the run's seed."""
        self.spaces = spaces
        self.scaler = Scaler(statistics.mean, statistics.std)
        self.rewards = dict(zip(("mean", "std", "max", "range"), statistics[2:], strict=True))
        self.sizes = [len(spaces.observations), *[self.hparams["hidden_dim"]] * self.hparams["num_layers"]]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(self.seed, "weights"))
            self.q = Critics(self.sizes, spaces, self.hparams["dropout"])
            self.value = MLPs(1, [*self.sizes, 1])
            self.actor = Actor(self.sizes, spaces, self.hparams["dropout"])
        self.target_q = copy.deepcopy(self.q).requires_grad_(False)
        self.target_q.dropout = 0.0

    def on_train_start(self) -> None:
        """List the weights once: walking the modules would cost as much as a small update's arithmetic."""
        super().on_train_start()
        critics = list[Tensor]([*self.q.parameters(), *self.value.parameters()])
        self.trained = {False: critics, True: [*critics, *self.actor.parameters()]}  # by whether the policy is
        self.followers = list[Tensor](self.target_q.parameters()), list[Tensor](self.q.parameters())
        self._captured = CapturedUpdates(self)

    def on_train_end(self) -> None:
        """Free the graphs."""
        super().on_train_end()
        self._captured.release()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Store what the networks were sized by."""
        super().on_save_checkpoint(checkpoint)
        checkpoint["iql"] = {"spaces": list(self.spaces or ()), "rewards": self.rewards}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Make networks that fit the stored weights."""
        super().on_load_checkpoint(checkpoint)
        spaces = Spaces(*checkpoint["iql"]["spaces"])
        weights = checkpoint["state_dict"]
        if self.spaces != spaces:
            rewards = (checkpoint["iql"]["rewards"][key] for key in ("mean", "std", "max"))
            self.build(spaces, Statistics(weights["scaler.mean"], weights["scaler.std"], *rewards))
        self.rewards = checkpoint["iql"]["rewards"]

    # Evaluation and export

    def policy(self, network: MLPs | None = None) -> Policy:
        """The greedy policy as it is now."""
        require(self.spaces, "IQL has no trained weights yet. Pass --config RUN/config.yaml, or --ckpt_path.")
        spaces = self.data.spaces()
        require(spaces == self.spaces, "The data's states or actions are not those trained on. Restore its settings.")
        return snapshot(network or self.actor, self.scaler, spaces)

    def default_monitor(self) -> tuple[str, Literal["min", "max"]]:
        """What the policy earns in the task; the losses say little about that."""
        return self.data.monitor, "max"

    def validation_step(self, batch: Transitions, batch_idx: int) -> None:
        """The losses on held-out transitions."""
        if len(batch.action):
            self.eval_means.update(self.losses(batch), len(batch.action))

    test_step = validation_step

    def on_validation_start(self) -> None:
        """Refuse data that does not fit, before any network sees it."""
        super().on_validation_start()
        self.policy()

    def on_test_start(self) -> None:
        """As for validation."""
        self.policy()

    def on_validation_epoch_end(self) -> None:
        """Run the policy in the task."""
        self._evaluate("val", {})

    def on_test_epoch_end(self) -> None:
        """Run the policy in the task, beside behaviour cloning."""
        rivals = {}
        if self.trainer.is_global_zero and self.data.size("train"):
            clone = clone_behaviour(self.data, self.scaler, self.sizes, derive_seed(self.seed, "cloning"))
            rivals["behaviour_cloning"] = self.policy(clone).act
        self._evaluate("test", rivals)

    def _evaluate(self, split: str, rivals: dict[str, Any]) -> None:
        outcome = None
        if self.trainer.is_global_zero:
            evaluation = self.data.evaluate(split, self.policy().act, rivals, self.evaluated_share(split))
            outcome = evaluation.metrics, evaluation.findings
            self.figures |= evaluation.figures
            self.record.examples[split] = self.data.examples(split, self.policy().act)
            if isinstance(self.logger, TensorBoardLogger):
                for name, figure in evaluation.figures.items():
                    self.logger.experiment.add_figure(f"{split}/{name}", figure, self.global_step, close=False)
        metrics, findings = self.trainer.strategy.broadcast(outcome) or ({}, {})
        self.record.results.update(findings)
        self.publish(split, {**self.summarise(self.eval_means.take()), **metrics})

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        """Warn when the values pass anything that the rewards could add up to."""
        gamma = self.hparams["gamma"]
        value = abs(means.get("value", 0.0))
        if value * (1 - gamma) > 2 * (self.rewards["max"] + abs(self.reward_shift)) * self.reward_scale and value > 1:
            self.warnings.add(
                f"The values are blowing up: they exceed what rewards scaled by {self.reward_scale:.3g} can add up to. "
                "Lower model.lr, model.expectile or model.gamma."
            )
        return means

    def predict_step(self, batch: Tensor, batch_idx: int) -> Any:
        """A table with the action for each row of the data."""
        return self.data.decide(self.policy().act) if len(batch) else None

    def export(self, folder: Path, *, merge_lora: bool) -> None:
        """The policy and its scaler."""
        save_policy(self.policy(), folder, self.rewards["mean"], self.rewards["std"], self.data.state_dict())

    def usage(self) -> str:
        """For the model card."""
        return usage(self.data.spaces())

"""What algorithms on logged decisions share: scaling, the gradient step, evaluation beside baselines, the export."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar, cast

import pandas as pd
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn

from litpolicy.data.decisions import (
    Act,
    AllActions,
    Batch,
    Evaluation,
    Spaces,
    Statistics,
    Transitions,
)
from litpolicy.data.offline_splits import OfflineRequest, OfflineSplits
from litpolicy.data.trained_rows import TrainedRows
from litpolicy.datamodules.offline import OfflineData
from litpolicy.errors import UsageError, require
from litpolicy.lightning_modules.core.algorithm import Algorithm
from litpolicy.lightning_modules.core.checkpoints.resume import require_same_settings
from litpolicy.lightning_modules.core.schedules import lr_factor
from litpolicy.runtime.messages import log
from litpolicy.runtime.networks import MLPs
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.storage.migrations import upgrade
from litpolicy.runtime.types import Checkpoint, Json, Metrics, Mode

from . import choice
from .captured import CapturedSteps, StepResult
from .cloning import clone_behaviour
from .defaults import Defaults
from .earlier_run import earlier_checkpoint, trained_rows_of
from .networks import Actor, Scaler
from .policy import Policy, save_policy, snapshot, usage
from .stored import KEY, mark_withheld

Network = TypeVar("Network", bound=nn.Module)
Losses = Callable[[Any], dict[str, Tensor]]


class OfflineAlgorithm(Algorithm):
    """Learns a policy from logged decisions. A subclass writes `make_networks` and `losses`.

    Args:
        hidden_dim: The width of every network. Unset: 32 for markets, and 256 for logs.
        num_layers: Hidden layers in every network.
        gamma: The discount. Unset: 0 for markets, which a trade does not change, and 0.99 for logs.
        tau: How far the target networks move towards their sources in each update. Unset: 0.01 for markets, and 0.005
            for logs.
        reward_normalisation: By the training split. std divides by the deviation, and standard also subtracts the
            mean; returns makes the episodes' returns span 1,000 and minus_one subtracts 1, as in IQL's paper.
        reward_scale: What rewards are multiplied by, in place of the normalisation's own factor.
        lr: The peak learning rate, which decays to 0 along a cosine. Unset: 0.003 for markets, and 0.0003 for logs.
        weight_decay: AdamW's weight decay. Unset: 0.5 for markets, and 0.0001 for logs.
        max_grad_norm: The norm to clip gradients to; trainer.gradient_clip_val overrides it.
        allow_changed_data: Resume from a checkpoint although the rows are no longer those that it was trained on.
        init_from: An earlier run's folder or checkpoint, whose weights, scaler and columns this run starts from. The
            rows that it was trained on are never held out.
    """

    data_type = OfflineData
    learns_from_all_actions: ClassVar[bool] = False  # whether `losses` takes `AllActions` too
    actor: Actor  # the network whose greedy action is evaluated and exported
    choice: Tensor  # the candidate that acts, and an action that overrides it or else `NO_ACTION`

    def __init__(
        self,
        *,
        hidden_dim: int | None = None,
        num_layers: int = 2,
        gamma: float | None = None,
        tau: float | None = None,
        reward_normalisation: Literal["std", "standard", "returns", "minus_one", "none"] = "std",
        reward_scale: float | None = None,
        lr: float | None = None,
        weight_decay: float | None = None,
        max_grad_norm: float | None = None,
        allow_changed_data: bool = False,
        init_from: str | None = None,
    ) -> None:
        defaults = Defaults()
        super().__init__(defaults.choose("lr", lr, logs=3e-4, markets=3e-3), max_grad_norm)
        self._defaults = defaults
        hidden_dim = defaults.choose("hidden_dim", hidden_dim, logs=256, markets=32)
        gamma = defaults.choose("gamma", gamma, logs=0.99, markets=0.0)
        tau = defaults.choose("tau", tau, logs=0.005, markets=0.01)
        weight_decay = defaults.choose("weight_decay", weight_decay, logs=1e-4, markets=0.5)
        require(hidden_dim > 0, "model.hidden_dim must be above 0.")
        require(num_layers > 0, "model.num_layers must be above 0.")
        require(reward_scale is None or reward_scale > 0, "model.reward_scale must be above 0.")
        require(weight_decay >= 0, "model.weight_decay must be at least 0.")
        require(0 <= gamma <= 1 and 0 < tau <= 1, "model.gamma and model.tau must lie between 0 and 1.")
        self.allow_changed_data = allow_changed_data
        self.init_from = init_from
        self.candidates = ["the only one"]
        self.hidden_dim = hidden_dim
        self.num_layers = num_layers
        self.gamma = gamma
        self.tau = tau
        self.reward_normalisation = reward_normalisation
        self.weight_decay = weight_decay
        self._given_reward_scale = reward_scale
        self._reward_statistics: Metrics = {}
        self._spaces: Spaces | None = None
        self._targets: list[tuple[nn.Module, nn.Module]] = []  # each with its source
        self._target_weights: list[tuple[Tensor, Tensor]] = []
        self._trained_rows = TrainedRows()
        self._has_data = False  # `load_from_checkpoint` gives none
        self._is_withheld = False  # whether the data's default action stands in for a policy that has shown no gain

    # What a subclass supplies

    def make_networks(self) -> None:
        """Set `self.actor` and any other networks. The run's seed decides their starting weights."""
        raise NotImplementedError

    def losses(self, batch: Transitions) -> dict[str, Tensor]:
        """Return means over a batch, named as in `metric_names`. Those whose names end in `loss` are minimised."""
        raise NotImplementedError

    def update(self, batches: list[Transitions]) -> None:
        """Take one step on the sum of the losses."""
        self.learn(batches, self.losses, self.trained_parameters())

    # What a subclass calls

    @property
    def data(self) -> OfflineData:
        """The logged decisions."""
        return cast(OfflineData, super().data)

    @property
    def spaces(self) -> Spaces:
        """The observations and the actions that the networks were made for."""
        if self._spaces is None:
            name = type(self).__name__
            raise UsageError(f"{name} has no trained weights yet. Pass --config RUN/config.yaml, or --ckpt_path.")
        return self._spaces

    @property
    def sizes(self) -> list[int]:
        """The width of a network's input, and of each hidden layer."""
        return [len(self.spaces.observations), *[self.hidden_dim] * self.num_layers]

    @property
    def reward_scale(self) -> float:
        """What rewards are multiplied by, so that advantages have a useful size whatever their unit."""
        if self._given_reward_scale is not None:
            return self._given_reward_scale
        statistics = self._reward_statistics
        if self.reward_normalisation in ("minus_one", "none"):
            return 1.0
        divisor = statistics.get("range", 0) / 1000 if self.reward_normalisation == "returns" else statistics["std"]
        return 1 / (divisor or statistics["max"] or 1.0)

    @property
    def reward_shift(self) -> float:
        """What is taken off each reward. By default nothing: where episodes end, that changes the best policy."""
        if self.reward_normalisation == "standard":
            return self._reward_statistics["mean"]
        return 1.0 if self.reward_normalisation == "minus_one" else 0.0

    def try_side_by_side(self, metrics: list[str]) -> None:
        """Say that `actor` holds one policy for each of these metrics. That with the lowest in validation acts."""
        self.candidates = metrics
        self.train_means.include(metrics)
        self.eval_means.include(metrics)

    def scaled(self, batch: Batch) -> Transitions:
        """Put a batch as networks take it: standardised observations, normalised rewards, and `Spaces.unit` actions.

        `AllActions` gives every action for each observation (batch, actions), and the rest for each pair of those.
        """
        if isinstance(batch, AllActions):
            state = self.scaler(batch.observation)
            rows, actions = batch.reward.shape
            reward = (batch.reward.flatten() - self.reward_shift) * self.reward_scale
            following = batch.next_observation
            next_state = state[:1] if following is None else self.scaler(following.flatten(0, 1))
            every_action = torch.arange(actions, device=reward.device).expand(rows, -1)
            return Transitions(state, every_action, reward, next_state, torch.full_like(reward, following is None))
        return Transitions(
            observation=self.scaler(batch.observation),
            action=self.spaces.unit(batch.action),
            reward=(batch.reward.view(-1) - self.reward_shift) * self.reward_scale,
            next_observation=self.scaler(batch.next_observation),
            terminal=batch.terminal.view(-1).float(),
            mask=batch.mask,
        )

    def new_actor(self, dropout: float = 0.0) -> Actor:
        """Make a network with one output for each action, or for each number in a continuous one."""
        return Actor(self.sizes, self.spaces, dropout)

    def target_of(self, network: Network) -> Network:
        """Make a frozen copy of a network, without dropout, which moves towards it by `tau` after each step."""
        target = copy.deepcopy(network).requires_grad_(False)
        if isinstance(target, MLPs):
            target.dropout = 0.0
        self._targets.append((target, network))
        return target

    def trained_parameters(self) -> list[Tensor]:
        """Return the weights of all networks but the targets."""
        return [weight for weight in self.parameters() if weight.requires_grad]

    def learn(
        self, batches: list[Any], losses: Losses, weights: Sequence[Tensor], graph: Hashable | None = None
    ) -> None:
        """Take one optimiser step for some weights, move the targets, and log the metrics.

        Steps that are given the same `graph` must do the same work, and may then be replayed as one CUDA graph.
        """
        step = partial(self._step, losses, weights)
        result = step(batches) if graph is None else self.captured.run(graph, step, weights, batches)
        for metrics, count in result.metrics:
            self.train_means.update(metrics, count)
        self.count_step(float(result.norm))

    def _step(self, losses: Losses, weights: Sequence[Tensor], batches: list[Batch]) -> StepResult:
        """Do all of an update that runs on the device. On one GPU it never waits for that, so it can be captured."""
        total = self.global_count(sum(len(batch.action) for batch in batches))
        metrics = []
        for batch in batches:
            count = len(batch.action)
            if count:
                with self.autocast():
                    results = losses(batch)
                loss = sum(value for name, value in results.items() if name.endswith("loss"))
                torch.autograd.backward(cast(Tensor, loss) * (count / total))
                metrics.append((results, count))
        norm = self.step_optimizer(weights)
        self._move_targets(norm.isfinite())
        return StepResult(metrics, norm)

    def _move_targets(self, has_stepped: Tensor) -> None:
        """Move each target towards its source, unless the step was skipped. A GPU decides that without the host."""
        rate = self.tau * (bool(has_stepped) if has_stepped.is_cpu else has_stepped)
        with torch.no_grad():
            for target, source in self._target_weights:
                target.lerp_(source, rate)

    # Getting ready

    def settle_defaults(self, data: OfflineData) -> None:
        """Give the settings that were left unset their values for this kind of data, and record those."""
        settings = self._defaults.settle(vars(self), for_markets=data.has_small_edges)
        vars(self).update(settings)
        self.remember_arguments(settings)

    def prepare(self, stage: str) -> None:
        """Size the networks by the data. For any other stage than `fit`, the checkpoint does that."""
        data = self.data
        self._has_data = True
        self.settle_defaults(data)
        splits = self._request_splits()
        if stage != "fit" or self._spaces is not None:
            return
        if self.init_from is None:
            self.build(splits.spaces(), splits.statistics())
        else:
            self._start_from(earlier_checkpoint(self.init_from, type(self).__name__, type(data).__qualname__))
        if data.default_action is not None:
            self.register_buffer(choice.KEY, self.choice)  # so that checkpoints hold it
        if self.gamma == 0 and data.actions_shape_the_future:
            self.warnings.add("With model.gamma=0, the policy ignores what follows its actions. See iql_logs.yaml.")
        if len(self.candidates) > 1 and not self._is_validated():
            self.warnings.add("Without validation, the first of the settings acts, whether or not it is the best.")
        if data.default_action is not None and not self._is_validated():
            self.warnings.add(
                "Without validation, the export stays out unless the test shows an edge. See data.evidence_level."
            )

    def _is_validated(self) -> bool:
        return self.data.is_scored("val") and bool(self.trainer.limit_val_batches)

    def _request_splits(self) -> OfflineSplits[Any]:
        request = OfflineRequest(self.learns_from_all_actions, self.gamma > 0, self._trained_rows)
        return self.data.prepare(request)

    def _start_from(self, checkpoint: Checkpoint) -> None:
        require_same_settings(checkpoint, self.fixed_settings(), self.arguments)
        self.data.load_state_dict(checkpoint[type(self.data).__qualname__])
        self._build_for(checkpoint)
        self.load_state_dict({**checkpoint["state_dict"], choice.KEY: choice.first_choice()})
        self._trained_rows = TrainedRows(earlier=trained_rows_of(checkpoint, type(self.data), self.warnings))
        self._request_splits()
        self.policy()
        log.info(f"Starting from update {checkpoint['global_step']:,} of {self.init_from}, with its scaler.")

    def build(self, spaces: Spaces, statistics: Statistics) -> None:
        """Make the scaler and the networks."""
        self._spaces = spaces
        self.scaler = Scaler(statistics.mean, statistics.std)
        self._reward_statistics = {
            "mean": statistics.reward_mean,
            "std": statistics.reward_std,
            "max": statistics.reward_max,
            "range": statistics.return_range,
        }
        self._targets = []
        self.register_buffer(choice.KEY, choice.first_choice(), persistent=len(self.candidates) > 1)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(self.seed, "weights"))
            self.make_networks()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Make one AdamW. It passes over weights, decay included, in updates that give them no gradient."""
        return torch.optim.AdamW(self.trained_parameters(), self.lr, weight_decay=self.weight_decay, fused=True)

    def lr_factor(self, update: int) -> float:
        """Decay along a cosine."""
        return lr_factor(update, self.total_updates, "cosine")

    def on_train_start(self) -> None:
        """List the targets' weights once: walking the modules would cost as much as a small update's arithmetic."""
        super().on_train_start()
        assert self._shape is not None
        own = self._trained_rows.own | {self._shape.fingerprint: self.data.splits.record_training_rows()}
        self._trained_rows = replace(self._trained_rows, own=own)
        self._is_withheld = self.data.default_action is not None and not self._is_validated()
        self._target_weights = []
        for target, source in self._targets:
            self._target_weights += zip(target.parameters(), source.parameters(), strict=True)
        targets = [target for target, _ in self._target_weights]
        self.captured = CapturedSteps(self.trainer, self.data.batch_size, targets, self.warnings)

    def on_train_end(self) -> None:
        """Free the graphs."""
        super().on_train_end()
        self.captured.release()

    # Checkpoints

    def fixed_settings(self) -> Json:
        """Return the settings that size the networks."""
        return {"hidden_dim": self.hidden_dim, "num_layers": self.num_layers}

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Add what the networks were sized by, what rewards are normalised by, and what was trained on."""
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY] = {
            "spaces": list(self.spaces),
            "rewards": self._reward_statistics,
            "trained_rows": vars(self._trained_rows),
            "is_withheld": self._is_withheld,
        }

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Make networks that fit the stored weights."""
        upgrade("checkpoint", checkpoint, "The file given as ckpt_path")
        stored = checkpoint.get(KEY)
        if stored is not None:  # any other checkpoint is refused below
            self._trained_rows = TrainedRows(**stored["trained_rows"])
            self._is_withheld = stored["is_withheld"]
        data_state = self._shape and checkpoint.get(type(self.data).__qualname__)
        if data_state:  # its rows are read with the columns that it was trained on
            self.data.load_state_dict(data_state)
        if self._has_data:
            self._request_splits()
        super().on_load_checkpoint(checkpoint)
        self._build_for(checkpoint)

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False) -> Any:
        """Load weights. Only runs that had something to choose have stored their choice."""
        own = self.state_dict()
        odd = [name for name, weight in state_dict.items() if name in own and weight.shape != own[name].shape]
        require(not odd, "The checkpoint's networks have other sizes. Use its run's model.sparsity and other settings.")
        self.choice.copy_(state_dict.get(choice.KEY, choice.first_choice()))
        weights = {name: weight for name, weight in state_dict.items() if name != choice.KEY}
        if choice.KEY in own:
            weights[choice.KEY] = self.choice
        return super().load_state_dict(weights, strict, assign)

    def _build_for(self, checkpoint: Checkpoint) -> None:
        spaces = Spaces(*checkpoint[KEY]["spaces"])
        rewards = checkpoint[KEY]["rewards"]
        if self._spaces != spaces:
            weights = checkpoint["state_dict"]
            moments = weights["scaler.mean"], weights["scaler.std"]
            self.build(spaces, Statistics(*moments, rewards["mean"], rewards["std"], rewards["max"]))
        self._reward_statistics = rewards

    # Evaluation and export

    def policy(self, network: MLPs | None = None) -> Policy:
        """Copy the greedy policy as it is now. One that has shown no gain takes the data's default action."""
        tested = self._tested_policy(network)
        if network is None and self._is_withheld and self.data.default_action is not None:
            return snapshot(self.actor, self.scaler, self.spaces, always=self.data.default_action)
        return tested

    def _tested_policy(self, network: MLPs | None = None) -> Policy:
        """Copy the policy that is scored, which is the same whatever its test has shown."""
        require(
            self.spaces == self.data.spaces(),
            "The data's states or actions are not those trained on. Restore its settings.",
        )
        if network is not None:
            return snapshot(network, self.scaler, self.spaces)
        candidate, action = self.choice.tolist()
        return snapshot(self.actor, self.scaler, self.spaces, candidate, None if action == choice.NO_ACTION else action)

    def default_monitor(self) -> tuple[str, Mode]:
        """Select on what the policy earns in the task; the losses say little about that."""
        return self.data.monitor, "max"

    def validation_step(self, batch: Transitions, batch_idx: int) -> None:
        """Measure the losses on held-out transitions."""
        if len(batch.action):
            self.eval_means.update(self.losses(batch), len(batch.action))

    test_step = validation_step

    def on_validation_start(self) -> None:
        """Refuse data that does not fit, before any network sees it."""
        super().on_validation_start()
        self.policy()

    def on_test_start(self) -> None:
        """Do the same for the test."""
        self.policy()

    def on_validation_epoch_end(self) -> None:
        """Run the policy in the task."""
        self._evaluate("val", {})

    def on_test_epoch_end(self) -> None:
        """Run the policy in the task, beside behaviour cloning."""
        baselines: dict[str, Act] = {}
        if self.trainer.is_global_zero and self.data.size("train"):
            clone = clone_behaviour(self.data, self.scaler, self.sizes, derive_seed(self.seed, "cloning"))
            baselines["behaviour_cloning"] = self.policy(clone).act
        self._evaluate("test", baselines)

    def _evaluate(self, split: str, baselines: dict[str, Act]) -> None:
        """Evaluate on the main process, and publish on all."""
        metrics: Metrics = {}
        findings: Json = {}
        means = self.eval_means.take()

        def run() -> Evaluation:
            return self.data.evaluate(split, self._tested_policy().act, baselines, self._evaluated_share(split))

        if self.trainer.is_global_zero:
            if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
                evaluation = choice.choose(self.choice, self.candidates, means, self.data, run)
            else:
                evaluation = run()
            act = self._tested_policy().act
            metrics = evaluation.metrics
            findings = evaluation.findings
            if split == "test":
                findings |= choice.describe(self.choice, self.candidates, self.actor, self.spaces.observations)
                if self.data.default_action is not None:
                    findings["is_withheld"] = not self.data.has_passed(findings)
            self.tables.update(evaluation.tables)
            self.figures.update(evaluation.figures)
            self.record.examples[split] = self.data.splits.examples(split, act, self.data.device)
            if isinstance(self.logger, TensorBoardLogger):
                for name, figure in evaluation.figures.items():
                    self.logger.experiment.add_figure(f"{split}/{name}", figure, self.global_step, close=False)
        metrics, findings, chosen = self.trainer.strategy.broadcast((metrics, findings, self.choice.tolist()))
        self.choice.copy_(torch.tensor(chosen))
        if "is_withheld" in findings:
            self._withhold(findings["is_withheld"])
        self.record.results.update(findings)
        self.publish(split, self.summarise(means) | metrics)

    def _withhold(self, is_withheld: bool) -> None:
        """Note whether the policy has failed its test. The run's own test also marks its checkpoints."""
        self._is_withheld = is_withheld
        if self.trainer.is_global_zero and self.run_folder is not None and self.trainer.ckpt_path is None:
            mark_withheld(self.run_folder / "checkpoints", is_withheld)

    def _evaluated_share(self, split: str) -> float:
        """Return how much of `val` or `test` the Trainer's limits let it run."""
        trainer = self.trainer
        if split == "test":
            return trainer.num_test_batches[0] / len(self.data.test_dataloader())
        batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        return batches[0] / len(self.data.val_dataloader())

    def summarise(self, means: Metrics) -> Metrics:
        """Warn when a logged `value` passes anything that the rewards could add up to."""
        value = abs(means.get("value", 0.0))
        largest_reward = (self._reward_statistics["max"] + abs(self.reward_shift)) * self.reward_scale
        if value > 1 and value * (1 - self.gamma) > 2 * largest_reward:
            self.warnings.add(
                f"The values are blowing up: they exceed what rewards scaled by {self.reward_scale:.3g} can add up to. "
                "Lower model.lr or model.gamma, or IQL's model.expectile."
            )
        return means

    def scored_rows(self, split: str) -> pd.DataFrame:
        """Make a table of what the policy does at each row of a split."""
        return self.data.splits.scored_rows(
            split, self._tested_policy().act, self._evaluated_share(split), self.data.device
        )

    def preview(self, rows: Sequence[int] | None) -> list[str]:
        """Show the observations, the actions and some training rows."""
        self.data.print_account()
        return self.data.splits.preview(rows)

    def predict_step(self, batch: Tensor, batch_idx: int) -> pd.DataFrame | None:
        """Make a table with the action for each row of the data."""
        if self._is_withheld and self.data.default_action is not None:
            self.warnings.add("The policy stays out: no test has shown an edge, and data.evidence_level is not null.")
        return self.data.decide(self.policy().act) if len(batch) else None

    def export(self, folder: Path, *, merge_lora: bool) -> None:
        """Write the policy and its scaler."""
        save_policy(self.policy(), folder, type(self).__name__, self._reward_statistics, self.data.state_dict())

    def export_after_test(self, folder: Path) -> None:
        """Write the policy again, where its test decides whether it may act."""
        super().export_after_test(folder)
        if self.data.default_action is not None:
            self.export(folder, merge_lora=False)

    def usage(self) -> str:
        """Write the model card's section on acting."""
        return usage(self.data.spaces(), self.data.state_dict())

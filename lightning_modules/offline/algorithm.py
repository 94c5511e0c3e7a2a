"""The base of algorithms on logged decisions: the gradient step, and Lightning's hooks around their parts."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, cast

import pandas as pd
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn

from litpolicy.data.decisions import Batch, Evaluation, Spaces, Statistics, Transitions
from litpolicy.data.offline_splits import OfflineRequest, OfflineSplits
from litpolicy.data.trained_rows import TrainedRows
from litpolicy.datamodules.offline import OfflineData
from litpolicy.errors import UsageError, require
from litpolicy.lightning_modules.core.algorithm import Algorithm
from litpolicy.lightning_modules.core.checkpoints.resume import require_same_settings
from litpolicy.lightning_modules.core.schedules import lr_factor
from litpolicy.runtime.machine.cores import at_most_threads
from litpolicy.runtime.messages import log
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Checkpoint, Json, Metrics, Mode
from litpolicy.tasks.policy.export import save_policy, usage
from litpolicy.tasks.policy.greedy import Policy

from .candidates.choice import Candidate, Choice
from .captured import CapturedSteps, StepMetrics
from .defaults import DataDefaults
from .earlier_run import EarlierRun
from .evaluation import PolicyEvaluator
from .networks import Actor
from .scalers import ObservationScaler, RewardNormalisation, RewardScaler, scale_batch
from .stored import OfflineState, mark_withheld
from .targets import Network, PolyakAverage, frozen_copy

Losses = Callable[[Any], dict[str, Tensor]]
WORK_FOR_A_THREAD = 20_000_000  # weights times rows. With less, threads mostly wait for each other.


class OfflineAlgorithm(Algorithm):
    """Learns a policy from logged decisions. A subclass writes `make_networks` and `losses`.

    Args:
        hidden_dim: The width of every network. Unset: 32 for markets and positions, and 256 for logs.
        num_layers: Hidden layers in every network.
        gamma: The discount. Unset: 0 for markets, which a trade does not change, 0.995 for positions, and 0.99
            for logs.
        tau: How far the target networks move towards their sources in each update. Unset: 0.01 for markets, 0.2 for
            positions, and 0.005 for logs.
        reward_normalisation: By the training split. std divides by the deviation, and standard also subtracts the
            mean; returns makes the episodes' returns span 1,000 and minus_one subtracts 1, as in IQL's paper.
        reward_scale: What rewards are multiplied by, in place of the normalisation's own factor.
        lr: The peak learning rate, which decays to 0 along a cosine. Unset: 0.003 for markets, 0.02 for
            positions, and 0.0003 for logs.
        weight_decay: AdamW's weight decay. Unset: 0.5 for markets, 0 for positions, and 0.0001 for logs.
        max_grad_norm: The norm to clip gradients to; trainer.gradient_clip_val overrides it.
        allow_changed_data: Resume from a checkpoint although the rows are no longer those that it was trained on.
        init_from: An earlier run's folder or checkpoint, whose weights, scaler and columns this run starts from. The
            rows that it was trained on are never held out.
    """

    data_type = OfflineData
    learns_from_all_actions: ClassVar[bool] = False  # whether `losses` takes `AllActions` too
    network_settings: ClassVar[tuple[str, ...]] = ()  # that decide which networks there are; see `_adopt_networks`
    actor: Actor  # the network whose greedy action is evaluated and exported
    choice: Tensor  # a `Choice`, which is saved and restored with the weights

    def __init__(
        self,
        *,
        hidden_dim: int | None = None,
        num_layers: int = 2,
        gamma: float | None = None,
        tau: float | None = None,
        reward_normalisation: RewardNormalisation = "std",
        reward_scale: float | None = None,
        lr: float | None = None,
        weight_decay: float | None = None,
        max_grad_norm: float | None = None,
        allow_changed_data: bool = False,
        init_from: str | None = None,
    ) -> None:
        defaults = DataDefaults()
        super().__init__(defaults.choose("lr", lr, logs=3e-4, markets=3e-3, positions=2e-2), max_grad_norm)
        self.defaults = defaults
        hidden_dim = defaults.choose("hidden_dim", hidden_dim, logs=256, markets=32, positions=32)
        gamma = defaults.choose("gamma", gamma, logs=0.99, markets=0.0, positions=0.995)
        tau = defaults.choose("tau", tau, logs=0.005, markets=0.01, positions=0.2)
        weight_decay = defaults.choose("weight_decay", weight_decay, logs=1e-4, markets=0.5, positions=0.0)
        require(hidden_dim > 0, "model.hidden_dim must be above 0.")
        require(num_layers > 0, "model.num_layers must be above 0.")
        require(reward_scale is None or reward_scale > 0, "model.reward_scale must be above 0.")
        require(weight_decay >= 0, "model.weight_decay must be at least 0.")
        require(0 <= gamma <= 1 and 0 < tau <= 1, "model.gamma and model.tau must lie between 0 and 1.")
        self.allow_changed_data = allow_changed_data
        self.init_from = init_from
        self.candidates = [Candidate()]
        self.hidden_dim = hidden_dim
        self.num_layers = num_layers
        self.gamma = gamma
        self.tau = tau
        self.reward_normalisation = reward_normalisation
        self.weight_decay = weight_decay
        self.reward_scale = reward_scale
        self._first_choice = Choice()
        self._spaces: Spaces | None = None
        self._targets: list[tuple[nn.Module, nn.Module]] = []  # each with its source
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

    def candidate_policy(self, candidate: int) -> Policy:
        """Copy a candidate's greedy policy as it is now: by default, that network of `actor`."""
        return Policy.of(self.actor, candidate, self.scaler.mean, self.scaler.std, self.spaces)

    # What a subclass calls

    @property
    def data(self) -> OfflineData[OfflineSplits[Any]]:
        """The logged decisions."""
        return cast("OfflineData[OfflineSplits[Any]]", super().data)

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

    def try_side_by_side(self, candidates: list[Candidate], first: int = 0) -> None:
        """Say that there are several policies, of which validation chooses one. Until it has, `first` acts."""
        self.candidates = candidates
        self._first_choice = Choice(first)
        losses = dict.fromkeys(candidate.loss for candidate in candidates if candidate.loss)
        self.train_means.include(losses)
        self.eval_means.include(losses)

    def scaled(self, batch: Batch) -> Transitions:
        """Standardise a batch's observations, normalise its rewards, and encode its actions as networks take them."""
        return scale_batch(batch, self.spaces, self.scaler, self.reward_scaler)

    def new_actor(self, dropout: float = 0.0) -> Actor:
        """Make a network with one output for each action, or for each number in a continuous one."""
        return Actor(self.sizes, self.spaces, dropout)

    def target_of(self, network: Network) -> Network:
        """Make a frozen copy of a network, without dropout, which moves towards it by `tau` after each step."""
        target = frozen_copy(network)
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

    def run_update(self, batches: list[Any]) -> None:
        """Update on as many threads as the networks have work for."""
        with at_most_threads(self._threads):
            super().run_update(batches)

    def _step(self, losses: Losses, weights: Sequence[Tensor], batches: list[Batch]) -> StepMetrics:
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
        self._polyak.step(norm.isfinite())
        return StepMetrics(metrics, norm)

    # Getting ready

    def prepare(self, stage: str) -> None:
        """Give unset settings their values for this data, and ask for its splits. `fit` sizes the networks by those."""
        data = self.data
        self._has_data = True
        settings = self.defaults.settle(vars(self), data.kind)
        vars(self).update(settings)
        self.remember_arguments(settings)
        splits = self._request_splits()
        if stage != "fit" or self._spaces is not None:
            return
        if self.init_from is None:
            self.build(splits.spaces(), splits.statistics())
        else:
            self._start_from(EarlierRun.open(self.init_from, type(self).__name__, type(data)))
        if data.default_action is not None:
            self.register_buffer("choice", self.choice)  # so that checkpoints hold it
        if self.gamma == 0 and data.actions_shape_the_future:
            self.warnings.add("With model.gamma=0, the policy ignores what follows its actions. See iql_logs.yaml.")
        if len(self.candidates) > 1 and not self._is_validated():
            name = self.candidates[self._first_choice.candidate].name
            self.warnings.add(f"Without validation, nothing chooses among the settings, and {name} acts.")
        if data.default_action is not None and not self._is_validated():
            self.warnings.add(
                "Without validation, the export stays out unless the test shows an edge. See data.evidence_level."
            )

    def _is_validated(self) -> bool:
        return self.data.is_scored("val") and bool(self.trainer.limit_val_batches)

    def _request_splits(self) -> OfflineSplits[Any]:
        request = OfflineRequest(self.learns_from_all_actions, self.gamma > 0, self._trained_rows)
        return self.data.prepare(request)

    def _start_from(self, run: EarlierRun) -> None:
        checkpoint = run.checkpoint
        require_same_settings(checkpoint, self.fixed_settings(), self.arguments)
        self.data.load_state_dict(run.data_state)
        self._build_for(checkpoint)
        self.load_state_dict({**checkpoint["state_dict"], "choice": torch.tensor(self._first_choice)})
        self._trained_rows = run.trained_rows(self.warnings)
        self._request_splits()
        self._require_same_spaces()
        log.info(f"Starting from update {checkpoint['global_step']:,} of {self.init_from}, with its scaler.")

    def build(self, spaces: Spaces, statistics: Statistics) -> None:
        """Make the scalers and the networks."""
        self._spaces = spaces
        self.scaler = ObservationScaler(statistics.mean, statistics.std)
        self.reward_scaler = RewardScaler.of(statistics.rewards, self.reward_normalisation, self.reward_scale)
        self._targets = []
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(self.seed, "weights"))
            self.make_networks()
        self.register_buffer("choice", torch.tensor(self._first_choice), persistent=len(self.candidates) > 1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Make one AdamW. It passes over weights, decay included, in updates that give them no gradient."""
        return torch.optim.AdamW(self.trained_parameters(), self.lr, weight_decay=self.weight_decay, fused=True)

    def lr_factor(self, update: int) -> float:
        """Decay along a cosine."""
        return lr_factor(update, self.total_updates, "cosine")

    def on_train_start(self) -> None:
        """Record the training rows, and set up the step on the training device."""
        super().on_train_start()
        assert self._shape is not None
        self.data.begin_training()
        self._spaces = self.data.spaces()
        own = self._trained_rows.own | {self._shape.fingerprint: self.data.splits.record_training_rows()}
        self._trained_rows = replace(self._trained_rows, own=own)
        self._is_withheld = self.data.default_action is not None and not self._is_validated()
        work = self.data.batch_size * sum(weight.numel() for weight in self.trained_parameters())
        self._threads = max(1, work // WORK_FOR_A_THREAD)
        self._polyak = PolyakAverage(self._targets, self.tau)
        self.captured = CapturedSteps(self.trainer, self.data.batch_size, self._polyak.targets, self.warnings)

    def on_train_end(self) -> None:
        """Free the graphs."""
        super().on_train_end()
        self.captured.release()

    # Checkpoints

    def fixed_settings(self) -> Json:
        """Return the settings that size the networks."""
        return {"hidden_dim": self.hidden_dim, "num_layers": self.num_layers}

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Add the `OfflineState`."""
        super().on_save_checkpoint(checkpoint)
        state = OfflineState(self.spaces, self.reward_scaler.statistics, self._trained_rows, self._is_withheld)
        state.write_into(checkpoint)

    def adopt_settings(self, checkpoint: Checkpoint) -> None:
        """Have the rows read with the columns that the weights know, and make networks that fit those weights."""
        state = OfflineState.of(checkpoint)
        self._trained_rows = state.trained_rows
        self._is_withheld = state.is_withheld
        if self._has_data:
            data_state = checkpoint.get(type(self.data).__qualname__)
            if data_state:
                self.data.load_state_dict(data_state)
            self._request_splits()
        self._build_for(checkpoint)

    def _build_for(self, checkpoint: Checkpoint) -> None:
        state = OfflineState.of(checkpoint)
        has_other_networks = self._adopt_networks(checkpoint["hyper_parameters"])
        if has_other_networks or self._spaces != state.spaces:
            weights = checkpoint["state_dict"]
            self.build(state.spaces, Statistics.of(weights["scaler.mean"], weights["scaler.std"], state.rewards))
        self.reward_scaler = RewardScaler.of(state.rewards, self.reward_normalisation, self.reward_scale)

    def _adopt_networks(self, stored: Json) -> bool:
        """Give the unset `network_settings` a checkpoint's values, and return whether any has changed.

        Of those that were set, only one number may become another, since the networks then stay the same.
        """
        changed = {key: stored[key] for key in self.network_settings if stored.get(key) not in (None, vars(self)[key])}
        adopted = {key: was for key, was in changed.items() if key in self.defaults.unset}
        for key, was in changed.items():
            are_numbers = {type(was), type(vars(self)[key])} <= {int, float}
            message = f"The checkpoint has model.{key}={was}, which cannot change. Leave that key unset."
            require(key in adopted or are_numbers, message)
        vars(self).update(adopted)
        self.remember_arguments(adopted)
        return bool(adopted)

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False) -> Any:
        """Load weights. Only runs that had something to choose have stored their choice."""
        own = self.state_dict()
        odd = [name for name, weight in state_dict.items() if name in own and weight.shape != own[name].shape]
        require(not odd, "The checkpoint's networks have other sizes. Use its run's model.sparsity and other settings.")
        weights = dict(state_dict)
        self.choice.copy_(weights.pop("choice", torch.tensor(Choice())))
        if "choice" in own:
            weights["choice"] = self.choice
        return super().load_state_dict(weights, strict, assign)

    # Evaluation

    def default_monitor(self) -> tuple[str, Mode]:
        """Select on what the policy earns in the task; the losses say little about that."""
        return self.data.monitor, "max"

    def on_validation_start(self) -> None:
        """Refuse data that does not fit, before any network sees it."""
        super().on_validation_start()
        self._require_same_spaces()

    def on_test_start(self) -> None:
        """Refuse data that does not fit, before any network sees it."""
        self._require_same_spaces()

    def _require_same_spaces(self) -> None:
        is_same = self.spaces == self.data.spaces()
        require(is_same, "The data's states or actions are not those trained on. Restore its settings.")

    def validation_step(self, batch: Transitions, batch_idx: int) -> None:
        """Measure the losses on held-out transitions."""
        if len(batch.action):
            self.eval_means.update(self.losses(batch), len(batch.action))

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        """Run the policy in the task. During training, this also chooses the candidate that acts."""
        self._evaluate("val")

    def on_test_epoch_end(self) -> None:
        """Run the policy in the task, beside the baselines."""
        self._evaluate("test")

    def _evaluate(self, split: str) -> None:
        """Evaluate on the main process, and publish on all."""
        trainer = self.trainer
        means = self.eval_means.take()
        choice = self._choice()
        evaluation = Evaluation({})
        if trainer.is_global_zero:
            policies = [self.candidate_policy(candidate) for candidate in range(len(self.candidates))]
            evaluator = PolicyEvaluator(self.data, self.candidates, policies, self._evaluated_share(split))
            if split == "test":
                evaluation = evaluator.test(choice, self.scaler, self.sizes, derive_seed(self.seed, "cloning"))
            elif trainer.state.fn == "fit" and not trainer.sanity_checking:
                choice, evaluation = evaluator.select(means)
            else:
                evaluation = evaluator.validate(choice)
            self._keep_for_report(split, evaluation)
        metrics, findings, choice = trainer.strategy.broadcast((evaluation.metrics, evaluation.findings, choice))
        self.choice.copy_(torch.tensor(choice))
        if "is_withheld" in findings:
            self._is_withheld = findings["is_withheld"]
            if trainer.is_global_zero and self.run_folder is not None and trainer.ckpt_path is None:
                mark_withheld(self.run_folder / "checkpoints", self._is_withheld)  # only the run's own test does
        self.record.results.update(findings)
        self.publish(split, self.summarise(means) | metrics)

    def _evaluated_share(self, split: str) -> float:
        """Return how much of `val` or `test` the Trainer's limits let it run."""
        trainer = self.trainer
        if split == "test":
            return trainer.num_test_batches[0] / len(self.data.test_dataloader())
        batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        return batches[0] / len(self.data.val_dataloader())

    def _keep_for_report(self, split: str, evaluation: Evaluation) -> None:
        self.tables.update(evaluation.tables)
        self.figures.update(evaluation.figures)
        if isinstance(self.logger, TensorBoardLogger):
            for name, figure in evaluation.figures.items():
                self.logger.experiment.add_figure(f"{split}/{name}", figure, self.global_step, close=False)

    def summarise(self, means: Metrics) -> Metrics:
        """Warn when a logged `value` passes anything that the rewards could add up to."""
        value = abs(means.get("value", 0.0))
        rewards = self.reward_scaler
        if value > 1 and value * (1 - self.gamma) > 2 * rewards.largest:
            self.warnings.add(
                f"The values are blowing up: they exceed what rewards scaled by {rewards.scale:.3g} can add up to. "
                "Lower model.lr or model.gamma, or IQL's model.expectile."
            )
        return means

    # Using the policy

    def policy(self) -> Policy:
        """Copy the greedy policy as it is now. One that has shown no gain takes the data's default action."""
        self._require_same_spaces()
        action = self.data.default_action if self._is_withheld else None
        return self.chosen_policy() if action is None else self.chosen_policy().always(action)

    def chosen_policy(self) -> Policy:
        """Copy the policy that is scored, whatever its test has shown."""
        choice = self._choice()
        return choice.of(self.candidate_policy(choice.candidate))

    def _choice(self) -> Choice:
        return Choice(*self.choice.tolist())

    def scored_rows(self, split: str) -> pd.DataFrame:
        """Make a table of what the scored policy does at each row of a split, whatever its test has shown."""
        act = self.chosen_policy().act
        return self.data.splits.scored_rows(split, act, self._evaluated_share(split), self.data.device)

    def preview(self, rows: Sequence[int] | None) -> list[str]:
        """Show the observations, the actions and some training rows."""
        self.data.print_account()
        return self.data.splits.preview(rows)

    def predict_step(self, batch: Tensor, batch_idx: int) -> pd.DataFrame | None:
        """Make a table with the action for each row of the data."""
        if self._is_withheld and self.data.default_action is not None:
            self.warnings.add("The policy stays out: no test has shown an edge, and data.evidence_level is not null.")
        return self.data.decide(self.policy()) if len(batch) else None

    def check_export(self, *, merge_lora: bool, dtype: torch.dtype) -> None:
        """Refuse to round the policy, which is small, and would no longer act as it was tested."""
        name = type(self).__name__
        require(dtype == torch.float32, f"export.dtype is for language models. {name}'s policy is always in float32.")

    def export(self, folder: Path, *, merge_lora: bool, dtype: torch.dtype = torch.float32) -> None:
        """Write the policy and its scaler."""
        save_policy(self.policy(), folder, type(self).__name__, self.reward_scaler.statistics, self.data.state_dict())

    def export_after_test(self, folder: Path) -> None:
        """Write the policy again, where its test decides whether it may act."""
        super().export_after_test(folder)
        if self.data.default_action is not None:
            self.export(folder, merge_lora=False)

    def usage(self) -> str:
        """Write the model card's section on acting."""
        has_values = self.chosen_policy().value_layers is not None
        return usage(self.data.spaces(), self.data.state_dict(), has_values=has_values)

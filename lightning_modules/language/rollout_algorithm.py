"""What GRPO and PPO share: the update's rollout, its passes, and the reference policy."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import pandas as pd
import torch
from torch import Tensor

from litpolicy.data.text.encoders import Prompts
from litpolicy.data.text.splits.request import RowRequest
from litpolicy.data.text.splits.text_splits import TextSplits
from litpolicy.data.text.tokens import Encoder, Row
from litpolicy.errors import require
from litpolicy.lm.auxiliary.reference import Reference
from litpolicy.lm.engine import Scores
from litpolicy.lm.hub.unsaved.loaded import BY_NAME
from litpolicy.lm.memory.estimate import Workload
from litpolicy.lm.packing import Tokens
from litpolicy.lm.sampling.draws import Sampling
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.agents.world import AgentSettings, World
from litpolicy.rollouts.collector import Collector
from litpolicy.rollouts.columns import check_columns
from litpolicy.rollouts.monitoring.failures import count_failures
from litpolicy.rollouts.monitoring.metrics import held_out_metrics, passing_total, phase_metrics
from litpolicy.rollouts.monitoring.monitor import RolloutMonitor, best_and_worst, sample_page
from litpolicy.rollouts.rewards.runner import RewardRunner
from litpolicy.rollouts.samplers.protocol import NO_PICTURES
from litpolicy.rollouts.samples import Draw, as_ranked, as_scored, kept_groups
from litpolicy.rollouts.updates.drawing import GroupDrawer, UpdateRequest
from litpolicy.rollouts.updates.schedule import RolloutSchedule, ScheduleSettings
from litpolicy.rollouts.user_code.importing import describe, listed
from litpolicy.runtime.internals.lightning_internals import when_the_stage_ends
from litpolicy.runtime.machine.distributed import Processes
from litpolicy.runtime.metrics import Timings, mean_by_name
from litpolicy.runtime.types import Checkpoint, Json, Metrics, Mode

from .algorithm import LanguageAlgorithm
from .evaluation.board import Board
from .evaluation.evaluator import HeldOut, Measurement
from .evaluation.scores import ScoredRow
from .reference_rewards import gold_warnings, reference_rewards, untested_warnings
from .rollout import Piece, Rollout
from .task_rules import RewardSettings, find_reward_runner, require_overlap_to_be_safe
from .weights.given import ModelOrName

Entry = str | Json
CODE_KEYS = ("rewards", "tools", "environment_factory", "environment")  # whose values name a user's code
IMPORTANCE_CAP = 3.0  # where the sampler can differ from the trainer


class RolloutAlgorithm(LanguageAlgorithm):
    """Learns from rewards for its own answers. A subclass writes `update`.

    Args:
        num_generations: Answers sampled for each prompt.
        kl_coef: The weight β of the KL penalty against the starting policy. At 0 no reference is kept.
        num_minibatches: Optimiser steps in one epoch over a rollout.
        rewards: One or a list of file.py:name, import paths, reward-model ids or folders, or class_path entries; from
            Python, also functions and modules. Unset: the data's own.
        reward_weights: One for each reward. Unset: all 1.
        reward_timeout: The seconds that one call of a reward may take.
        reward_workers: Above 1, each reward function is called on this many slices of a batch, in parallel threads.
        on_reward_error: If a reward raises, hangs or returns nonsense, stop with a checkpoint; or go on, try each
            answer again, and rank those that still fail last.
        temperature: Divides the logits, in sampling and in the loss.
        top_k: Sample from this many likeliest tokens. Unset: from all.
        top_p: Sample from the likeliest tokens that hold this share of the probability.
        eval_generations: The k of pass@k: answers sampled for each held-out prompt, beside the greedy one. 0
            evaluates only that.
        pass_reward: The total reward that counts as a pass. Unset: the sum of the positive weights.
        rollout_log_mb: The most megabytes that the run's rollouts/ may hold. 0 writes none.
        tools: One or a list of functions that the model may call, named as rewards are. A class stands for its public
            methods, and each episode has its own instance.
        environment_factory: A class or a function that makes an environment whose methods are tools, as in TRL; or a
            mapping of those, chosen by each row's `environment` column.
        environment: A class with `reset` and `step`, named as rewards are. Each episode has its own instance.
        max_turns: The most turns of the model's in an episode. Unset: until it is done, or fills data.max_length.
        tool_timeout: The seconds that one call of a tool, of `reset` or of `step` may take.
        parallel_tools: Run different episodes' calls at the same time, in threads. Otherwise they take turns in the
            main thread.
        max_observation_length: The most characters that the model is shown of a result or a step's observation.
        vllm_url: One or a list of vLLM servers to sample from. Unset: sample in this process.
        vllm_timeout: The seconds that a server may go without any progress, and that all of them may be down.
        max_staleness: How many updates a sample's weights may lag. Above 0, later updates are sampled and rewarded in
            other threads while this one trains.
        importance_cap: Weigh each token by the trainer's probability over the sampler's, up to this; 0 does not. Unset:
            3 with vllm_url or max_staleness, and otherwise 0. In bf16, try 3.

    Attributes:
        applies_importance_weights: Whether `update` does so itself. Otherwise `score` weighs each token's gradient.
    """

    applies_importance_weights: ClassVar[bool] = False
    code_arguments = CODE_KEYS
    grammar_use = "trained"
    lr_for_all_weights = 2e-6
    lr_for_an_adapter = 3e-4

    def __init__(
        self,
        model_name_or_path: ModelOrName,
        *,
        num_generations: int,
        kl_coef: float,
        num_minibatches: int = 1,
        rewards: Entry | list[Entry] | Callable[..., Any] | Sequence[Entry | Callable[..., Any]] | None = None,
        reward_weights: list[float] | None = None,
        reward_timeout: float = 300.0,
        reward_workers: int = 1,
        on_reward_error: Literal["stop", "skip"] = "stop",
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        eval_generations: int = 4,
        pass_reward: float | None = None,
        rollout_log_mb: float = 1000.0,
        tools: Entry | list[Entry] | Callable[..., Any] | Sequence[Entry | Callable[..., Any]] | None = None,
        environment_factory: Entry | Callable[..., Any] | None = None,
        environment: Entry | Callable[..., Any] | None = None,
        max_turns: int | None = None,
        tool_timeout: float = 60.0,
        parallel_tools: bool = True,
        max_observation_length: int = 10_000,
        vllm_url: str | list[str] | None = None,
        vllm_timeout: float = 120.0,
        max_staleness: int = 0,
        importance_cap: float | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(model_name_or_path, **settings)
        require(min(num_generations, num_minibatches) >= 1, "model.num_generations and num_minibatches start at 1.")
        require(0 <= kl_coef < math.inf, "model.kl_coef must be at least 0.")
        require(eval_generations >= 0, "model.eval_generations must be at least 0.")
        require(rollout_log_mb >= 0, "model.rollout_log_mb must be at least 0.")
        self.num_generations = num_generations
        self.kl_coef = kl_coef
        self.num_minibatches = num_minibatches
        self.eval_generations = eval_generations
        self.pass_reward = pass_reward
        self.sampling = Sampling(temperature, top_k, top_p)

        entries = listed(rewards)
        self.remember_arguments({"rewards": list(map(describe, entries)) or None})  # a checkpoint holds no code
        self.reward_settings = RewardSettings(entries, reward_weights, reward_timeout, reward_workers, on_reward_error)

        self.agent_settings = AgentSettings(
            listed(tools),
            environment_factory,
            environment,
            max_turns,
            tool_timeout,
            parallel_tools,
            max_observation_length,
        )
        environments = {"environment_factory": environment_factory, "environment": environment}
        described = {key: None if entry is None else describe(entry) for key, entry in environments.items()}
        self.remember_arguments({"tools": list(map(describe, listed(tools))) or None, **described})

        urls = [vllm_url] if isinstance(vllm_url, str) else vllm_url or []
        require(not urls or self.lm.settings.loaded is None, f"vLLM servers read a model's files. {BY_NAME}.")
        self.schedule = RolloutSchedule(self.lm, ScheduleSettings(urls, vllm_timeout, max_staleness), self.autocast)
        require(not importance_cap or importance_cap >= 1, "model.importance_cap must be at least 1, or 0 for none.")
        if importance_cap is None and self.schedule.settings.can_differ:
            importance_cap = IMPORTANCE_CAP
        self.importance_cap = importance_cap

        self.turn_dropout_off("distort the ratio")  # it would differ from 1 before a step is taken
        self.train_means.include(["resampled", *phase_metrics(Timings(), 0, has_tools=True)])
        self.rollout_monitor = RolloutMonitor(self.warnings, pass_reward, rollout_log_mb)
        self.latest_rollout: Rollout | None = None
        self._reward_runner: RewardRunner | None = None
        self._checked_data: object = None  # whose columns are known to suit the rewards
        self._finished: list[tuple[list[Draw], list[Answer]]] = []  # each `roll_out` of this update, with its control

    # What `update` calls

    @property
    def reference(self) -> Reference | None:
        """The starting policy, to pass to `log_probs`. There is none where `kl_coef` is 0."""
        return self.lm.reference if self.kl_coef > 0 else None

    def roll_out(self, batches: list[list[Row]], resamples: int = 0) -> Rollout:
        """Sample and reward this process's prompts, and return the samples of all processes.

        A group whose rewards are all equal is replaced by a new prompt's, up to `resamples` times.
        """
        with self.collector.seconds.timing("trainer_idle"):
            later = self.later_updates(self.schedule.settings.max_staleness)
            updates = enumerate([(self.current_epoch, batches), *later], self.global_step)
            requests = [self._request(update, epoch, own, resamples) for update, (epoch, own) in updates]
            draws = self.schedule.draw(self._drawer(self.collector), requests)
            self._finished.append((draws, self._control_answers(draws)))
        groups = kept_groups(draws, as_ranked([draw.group for draw in draws], self.collector.rewards.weights))
        if resamples:
            self.train_means.update({"resampled": len(draws) / len(groups) - 1}, 1)
        rollout = Rollout([sample for group in groups for sample in group], self.device)
        self.latest_rollout = self._rescored(rollout) if self._is_renormalised else rollout
        return self.latest_rollout

    def minibatches(self, order: Tensor) -> list[Tensor]:
        """Cut the global rollout's sequences into those of each optimiser step."""
        return [part for part in order.tensor_split(self.num_minibatches) if len(part)]

    def pieces(self, rollout: Rollout, sequences: Tensor) -> list[Piece]:
        """Pack this process's share of some sequences into passes. Neighbours share a prompt, so they stay together."""
        mine = sequences.tensor_split(self.trainer.world_size)[self.global_rank].tolist()
        return rollout.pieces(mine, self.lm)

    def score(self, piece: Piece) -> Scores:
        """Compute the log-probability of each of a piece's targets, at the sampling temperature."""
        with self.autocast():
            scores = self.lm.score(piece.inputs, temperature=self.sampling.temperature)
        if self.importance_cap and not self.applies_importance_weights and scores.log_probs.requires_grad:
            weights = self.importance_weights(scores.log_probs.detach(), piece.sampled)
            scores.log_probs.register_hook(weights.mul)
        return scores

    def importance_weights(self, log_probs: Tensor, sampled: Tensor) -> Tensor:
        """Return what makes up for each token's having been drawn from another policy: min(π / π_sampler, cap)."""
        if not self.importance_cap:
            return torch.ones_like(sampled)
        return (log_probs - sampled).exp().clamp(max=self.importance_cap)

    def log_probs(self, rollout: Rollout, pieces: Sequence[Piece], reference: Reference | None = None) -> Tensor:
        """Compute (tokens,) without a gradient, under the policy or a reference. Tokens outside the pieces get 0."""
        found = torch.zeros_like(rollout.sampled)
        with torch.no_grad(), reference.active() if reference else nullcontext():
            for piece in pieces:
                found[piece.places] = self.score(piece).log_probs
        return found

    def _control_answers(self, draws: list[Draw]) -> list[Answer]:
        """Have the starting weights answer as often, if the task compares with that. A failure here costs no step."""
        search = self.data.search_task()
        if search is None or not search.has_control:
            return []
        assert self.lm.reference is not None
        with self.lm.reference.active(in_place=True), self.schedule.with_current_weights(self.collector, 0) as control:
            return self._drawer(control).control(self.global_step, draws)

    def _request(self, update: int, epoch: int, batches: list[list[Row]], resamples: int) -> UpdateRequest:
        rows = {}  # by their slots in the global batch
        for number, batch in enumerate(batches):
            first_slot = (number * self.trainer.world_size + self.global_rank) * self.data.batch_size
            rows.update({slot: row.number for slot, row in enumerate(batch, first_slot)})
        state = self._trainer_state(epoch, update)
        return UpdateRequest(update, self._samplers.taken(rows), self.num_generations, resamples, state)

    def _drawer(self, collector: Collector) -> GroupDrawer:
        state = self._trainer_state(*self.evaluated_moment)
        return GroupDrawer(collector, self.text_splits, self.seed, self._samplers, state)

    def _trainer_state(self, epoch: int, update: int) -> object:
        from transformers import TrainerState

        return TrainerState(epoch, update, self.total_updates or max(self.trainer.max_steps, 1))

    @property
    def _samplers(self) -> Processes:
        """The processes that play episodes. Servers have one client, so nothing changes their weights midway."""
        return replace(self.run_processes, main_takes_all=bool(self.schedule.settings.vllm_url))

    @property
    def _is_renormalised(self) -> bool:
        """Whether the sampler's log-probabilities are of the tokens that top-k and top-p leave, as a server's are."""
        return bool(self.schedule.settings.vllm_url and (self.sampling.top_k or self.sampling.top_p < 1))

    def _rescored(self, rollout: Rollout) -> Rollout:
        """Replace the sampler's log-probabilities by our own, under the weights that wrote the samples."""
        pieces = self.pieces(rollout, torch.arange(len(rollout.samples)))
        with self.schedule.as_writer_of(self.global_step):
            log_probs = self.global_sum(self.log_probs(rollout, pieces)).split_with_sizes(rollout.lengths.tolist())
        samples = [replace(one, log_probs=own.tolist()) for one, own in zip(rollout.samples, log_probs, strict=True)]
        return Rollout(samples, self.device)

    @contextmanager
    def answering(self) -> Iterator[Collector]:
        """Lend the collector the run's sampler, with the weights as they are now."""
        with self.schedule.with_current_weights(self.collector, self.evaluated_moment[1]) as collector:
            yield collector

    # Getting ready

    def prepare(self, stage: str) -> None:
        """Check any servers before the weights are loaded, and see that the stage leaves nothing behind."""
        is_training = stage == "fit"
        name = ".vllm-weights" if is_training else f".vllm-weights-{os.getpid()}"  # a run may be tested as it trains
        folder = Path(self.trainer.log_dir or self.trainer.default_root_dir).absolute() / name
        self.schedule.open(folder, is_training=is_training)
        self.schedule.snapshots.needs_tensors = self._samplers.takes_work or self._is_renormalised
        when_the_stage_ends(self.trainer, self.schedule.close)
        super().prepare(stage)

    def row_request(self, stage: str) -> RowRequest:
        """Ask for prompts. An environment may give rows theirs, and with tools the model makes its own calls."""
        if self.agent_settings.has_environment:
            return RowRequest("starts")
        return RowRequest("requests" if self.agent_settings.tools else "prompts")

    def check_model(self) -> None:
        """Give a new model its task's symbols. Refuse an adapter on it, whose base would be gone after the run."""
        search = self.data.search_task()
        if search is not None:
            self.lm.settings.symbols = tuple(search.symbols.items())
        require(
            self.lm.settings.lora is None or not self.lm.is_from_scratch,
            "A model that starts from nothing trains all its weights. Set model.lora to null.",
        )
        super().check_model()

    def reward_runner(self, world: World) -> RewardRunner:
        """Import the rewards, once."""
        if self._reward_runner is None:
            self._reward_runner = find_reward_runner(self.reward_settings, self.data, world, self.importer)
        return self._reward_runner

    def row_encoder(self, rows: TextSplits) -> Encoder:
        """Require the columns that the rewards need, and have the prompts tokenised."""
        world = self.collector.world
        if self._checked_data is not self.data:
            check_columns(self.collector.rewards, world, rows)
        schemas = None if world.is_empty else world.schemas
        return Prompts(self.lm.tokeniser, self.lm.source.max_positions, self.max_new_tokens, schemas, bool(world.pools))

    def check_rows(self) -> None:
        """Count the unusable gold answers and tests, once for each data. Refuse what cannot run as it is set up."""
        require(not (self.schedule.settings.vllm_url and self.text_splits.has_pictures()), NO_PICTURES.format("a row"))
        if self._checked_data is not self.data:
            rewards = self.collector.rewards.rewards
            for warning in (*untested_warnings(rewards, self.text_splits), *gold_warnings(rewards, self.text_splits)):
                self.warnings.add(warning)
            self._checked_data = self.data
        if self.schedule.overlaps:
            require_overlap_to_be_safe(self.data, self.collector.rewards, self.collector.world)

    def check_sampler(self, workload: Workload) -> None:
        """Refuse servers that cannot serve this run."""
        if self.schedule.servers is not None:
            self.schedule.servers.check(workload.longest_row)

    def workload(self, stage: str) -> Workload:
        """Describe the worst case for the memory plan: all answers are of full length, and share only their prompt."""
        workload = super().workload(stage)
        episode_length = self.collector.settings.max_length
        longest = min(workload.longest_row + self.max_new_tokens, self.lm.source.max_positions or sys.maxsize)
        updates = []
        for prompts in workload.updates:
            sequences = []
            for number, prompt in enumerate([*prompts] * self.num_generations):
                length = self.max_new_tokens if episode_length is None else episode_length - len(prompt.ids)
                sequences.append(Tokens.of(prompt.ids, [number] * length))
            updates.append(sequences[: math.ceil(len(sequences) / self.num_minibatches)])
        search = self.data.search_task()
        return replace(
            workload,
            longest_row=episode_length or longest,
            longest_prompt=workload.longest_row,
            has_reference=stage == "fit" and (self.kl_coef > 0 or (search is not None and search.has_control)),
            samples=self.schedule.servers is None,
            max_staleness=self.schedule.settings.max_staleness if self.schedule.overlaps else 0,
            samples_in_updates=stage == "fit",
            updates=updates,
        )

    def remarks_on(self, example: Example) -> list[str]:
        """Tell a preview what the rewards give a row's own answer."""
        rewards = self.collector.rewards
        return reference_rewards(rewards, self.lm.tokeniser, example, has_episodes=not self.collector.world.is_empty)

    # Evaluation

    def default_monitor(self) -> tuple[str, Mode]:
        """Select on the reward of greedy answers to held-out prompts."""
        return "val/reward", "max"

    def measure_held_out(self, held_out: HeldOut) -> Measurement:
        """Reward a greedy answer to each prompt, and `eval_generations` sampled ones."""
        rewards = self.collector.rewards
        with self.answering() as collector:
            groups = self._drawer(collector).held_out(held_out.split, held_out.count, self.eval_generations)
        failures = count_failures(groups, self.warnings, are_skipped=rewards.skip_failures)
        passing = passing_total(rewards.weights, self.pass_reward)
        rows = [
            ScoredRow(held_out_metrics(group, passing), group[0].answer) for group in as_scored(groups, rewards.weights)
        ]
        sampled = [sample.answer for group in groups for sample in group[1:]]
        return Measurement(mean_by_name(row.metrics for row in rows) | failures, rows, sampled=sampled)

    def on_test_epoch_end(self) -> None:
        """Score the test split, and the baselines of a search."""
        super().on_test_epoch_end()
        search = self.data.search_task()
        baselines = {} if search is None else search.baselines()
        if baselines:
            self.record.results["baselines"] = baselines

    def predict_step(self, batch: list[Row], batch_idx: int) -> pd.DataFrame:
        """Answer the rows that fall to this process."""
        return super().predict_step(list(self._samplers.taken({row.number: row for row in batch}).values()), batch_idx)

    # Observing the finished rollouts

    def on_train_start(self) -> None:
        """Open the log of the rollouts, at the update that the run goes on from."""
        super().on_train_start()
        search = self.data.search_task()
        self.trainer.should_stop |= search is not None and search.is_solved()
        folder = self.run_folder if self.trainer.is_global_zero else None
        self.rollout_monitor.open_log(folder and folder / "rollouts", self.global_step)

    def run_update(self, batches: list[list[Row]]) -> None:
        """Run an update, show its rollouts to those who observe them, and time its phases."""
        start = time.perf_counter()
        seconds = self.collector.seconds
        seconds.clear()
        self._finished = []
        super().run_update(batches)
        for draws, control in self._finished:
            metrics = self.rollout_monitor.observe(self.global_step + 1, draws, self.collector)
            metrics |= self._show_to_search(draws, control)
            self.log_mean(metrics, sum(len(draw.group) for draw in draws if draw.retry == 0))
        phases = phase_metrics(seconds, time.perf_counter() - start, has_tools=not self.collector.world.is_empty)
        self.train_means.update(phases, self._samplers.takes_work)

    def _show_to_search(self, draws: list[Draw], control: list[Answer]) -> Metrics:
        """Show a search the answers, and those of its control. Stop once it is solved."""
        search = self.data.search_task()
        if search is None:
            return {}
        metrics = search.observe("train", [sample.answer for draw in draws if not draw.retry for sample in draw.group])
        replacements = [sample.answer for draw in draws if draw.retry for sample in draw.group]
        if replacements:
            search.observe("train", replacements)
        if control:
            search.observe("control", control)
        self.trainer.should_stop |= search.is_solved()
        return metrics

    def summarise(self, means: Metrics) -> Metrics:
        """Show the latest rollout's best and worst answers, and warn of what the means reveal."""
        if self.latest_rollout is not None:
            board = Board(self.logger, self.global_step)
            for title, sample in best_and_worst(self.latest_rollout.samples).items():
                board.show_text(f"train/{title}", sample_page(sample, self.lm.tokeniser))
                board.show_pictures(f"train/{title}", sample.sequences[-1].pictures)
        if self._is_renormalised and not self.schedule.overlaps:  # ours have only been compared with themselves
            means.pop("sampler_gap", None)
        if "seconds/sampler_idle" in means:  # one update's sampling may have been done during the ones before
            means["seconds/sampler_idle"] = max(means["seconds/sampler_idle"], 0.0)
        self.rollout_monitor.check_means(means, self.trainer.precision, self.collector.rewards)
        return means

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Save the monitor's state, and the earlier weights that are to write the next updates."""
        super().on_save_checkpoint(checkpoint)
        checkpoint["litpolicy"]["health"] = self.rollout_monitor.state_dict()
        checkpoint["litpolicy"]["snapshots"] = self.schedule.snapshots.stored(self.global_step)

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Restore the monitor's state, and any earlier weights."""
        super().on_load_checkpoint(checkpoint)
        self.rollout_monitor.load_state_dict(checkpoint["litpolicy"]["health"])
        if self.schedule.overlaps:
            self.schedule.snapshots.restore(checkpoint["litpolicy"].get("snapshots", {}))

"""What GRPO and PPO share: the update's rollout, its passes, and the reference policy."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from litpolicy.data.text.encoders import Prompts
from litpolicy.data.text.tokens import Row
from litpolicy.datamodules.text_rows import Reading, TextRows
from litpolicy.errors import require
from litpolicy.lm.auxiliary.reference import Reference
from litpolicy.lm.engine import Scores
from litpolicy.lm.memory.estimate import Workload
from litpolicy.lm.packing import Tokens
from litpolicy.lm.sampling.draws import Sampling
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.agents.world import AgentSettings
from litpolicy.rollouts.user_code.importing import describe, listed
from litpolicy.runtime.types import Checkpoint, Json, Metrics, Mode

from .algorithm import LanguageAlgorithm
from .collector import Collector, RewardSettings
from .display import best_and_worst
from .metrics import training_metrics
from .monitoring.health import Health
from .monitoring.reference_rewards import gold_warnings, reference_rewards
from .monitoring.rollout_log import RolloutLog
from .rollout import Draw, Group, Piece, Rollout

Entry = str | Json
MAX_GAP = {"32-true": 0.01, "bf16-mixed": 0.25}  # a mean difference in log-probability that rounding cannot explain


class RolloutAlgorithm(LanguageAlgorithm):
    """Learns from rewards for its own answers. A subclass writes `update`.

    Args:
        num_generations: Answers sampled for each prompt.
        kl_coef: The weight β of the KL penalty against the starting policy. At 0 no reference is kept.
        num_minibatches: Optimiser steps in one pass over a rollout.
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
        eval_generations: The k of pass@k: answers sampled for each held-out prompt, beside the greedy one.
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
    """

    code_arguments = ("rewards", "tools", "environment_factory", "environment")
    grammar_use = "trained"
    lr_for_all_weights = 2e-6
    lr_for_an_adapter = 3e-4

    def __init__(
        self,
        model_name_or_path: str,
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
        self.rollout_log_mb = rollout_log_mb
        self.sampling = Sampling(temperature, top_k, top_p)

        entries = listed(rewards)
        self.remember_arguments({"rewards": list(map(describe, entries)) or None})  # a checkpoint holds no code
        reward_settings = RewardSettings(entries, reward_weights, reward_timeout, reward_workers, on_reward_error)
        self.collector = Collector(self, reward_settings)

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

        self.turn_dropout_off("distort the ratio")  # it would differ from 1 before a step is taken
        self.train_means.include(
            ["resampled", "seconds/sampling", "seconds/tools", "seconds/reward", "seconds/training"]
        )
        self.latest_rollout: Rollout | None = None
        self._health = Health()
        self._draws: list[Draw] = []  # of the current update
        self._totals: list[float | None] = []  # that their samples were ranked by
        self._rollout_log: RolloutLog | None = None
        self._has_control = False

    # What `update` calls

    @property
    def reference(self) -> Reference | None:
        """The starting policy, to pass to `log_probs`. There is none where `kl_coef` is 0."""
        return None if self._has_control and self.kl_coef == 0 else self.lm.reference

    def roll_out(self, batches: list[list[Row]], resamples: int = 0) -> Rollout:
        """Sample and reward this process's prompts, and return the samples of all processes.

        A group whose rewards are all equal is replaced by a new prompt's, up to `resamples` times.
        """
        draws = self.collector.draw(batches, self.num_generations, resamples)
        ranked = self.collector.ranked([draw.group for draw in draws])
        kept = list({draw.slot: group for draw, group in zip(draws, ranked, strict=True)}.values())  # each slot's last
        self._log_first_draws([draw.group for draw in draws if draw.retry == 0])
        self._warn_if_learning_nothing(kept)
        self._draws += draws
        self._totals += [sample.reward.total for group in ranked for sample in group]
        replacements = [sample.answer for draw in draws if draw.retry > 0 for sample in draw.group]
        if replacements:
            self.data.review("train", replacements)  # for the task to remember
        if self._has_control:
            self.data.review("control", self.collector.control_answers(draws))
        if resamples:
            self.train_means.update({"resampled": len(draws) / len(kept) - 1}, 1)
        self.latest_rollout = Rollout([sample for group in kept for sample in group], self.device)
        return self.latest_rollout

    def minibatches(self, order: Tensor) -> list[Tensor]:
        """Cut the global rollout's sequences into those of each optimiser step."""
        return [part for part in order.tensor_split(self.num_minibatches) if len(part)]

    def pieces(self, rollout: Rollout, sequences: Tensor) -> list[Piece]:
        """Pack this process's share of some sequences into passes. Neighbours share a prompt, so they stay together."""
        mine = sequences.tensor_split(self.trainer.world_size)[self.global_rank].tolist()
        return rollout.pieces(mine, self.lm)

    def score(self, piece: Piece) -> Scores:
        """Run one pass, at the sampling temperature."""
        with self.autocast():
            return self.lm.score(piece.inputs, temperature=self.sampling.temperature)

    def log_probs(self, rollout: Rollout, pieces: Sequence[Piece], reference: Reference | None = None) -> Tensor:
        """Compute (tokens,) without a gradient, under the policy or a reference. Tokens outside the pieces get 0."""
        found = torch.zeros_like(rollout.sampled)
        with torch.no_grad(), reference.active() if reference else nullcontext():
            for piece in pieces:
                found[piece.places] = self.score(piece).log_probs
        return found

    # Getting ready

    def before_reading(self, data: object) -> None:
        """Learn the task's symbols, and whether it wants a control."""
        super().before_reading(data)
        if isinstance(data, TextRows):
            self.lm.settings.symbols = tuple(data.symbols.items())
            self._has_control = data.has_control

    @property
    def reading(self) -> Reading:
        """Rows are prompts. An environment may give them theirs, and with tools the model makes its own calls."""
        if self.agent_settings.has_environment:
            return "starts"
        return "requests" if self.agent_settings.tools else "prompts"

    def check_model(self) -> None:
        """Refuse an adapter whose base would be gone after the run."""
        require(
            self.lm.settings.lora is None or not self.lm.is_from_scratch,
            "A model that starts from nothing trains all its weights. Set model.lora to null.",
        )
        super().check_model()

    def prepare_rows(self) -> None:
        """Find the rewards and the columns that they need, then tokenise the prompts."""
        self.collector.check_columns()
        prompts = Prompts(self.lm.tokeniser, self.lm.source.max_positions, self.max_new_tokens)
        if self.agent is not None:
            prompts = replace(prompts, schemas=self.agent.world.schemas, may_be_empty=bool(self.agent.world.pools))
        self.data.tokenise(prompts)
        for warning in gold_warnings(self.collector.runner.rewards, self.data):
            self.warnings.add(warning)

    def needs_reference(self, stage: str) -> bool:
        """Keep the starting weights for a KL penalty, or for the task's control."""
        return stage == "fit" and (self.kl_coef > 0 or self._has_control)

    def workload(self, stage: str) -> Workload:
        """Add that every update samples."""
        return replace(super().workload(stage), samples=True, samples_in_updates=stage == "fit")

    def sequences_of(self, rows: list[Row]) -> list[Tokens]:
        """Give each prompt its group of the longest answers, which differ from their first token on."""
        sequences = []
        for number, prompt in enumerate(super().sequences_of(rows) * self.num_generations):
            length = self.max_new_tokens if self.agent is None else self.agent.context - len(prompt.ids)
            sequences.append(Tokens.of(prompt.ids, [number] * length))
        return sequences[: math.ceil(len(sequences) / self.num_minibatches)]

    def longest_row(self) -> int:
        """Return the length of the longest prompt with the longest answer, or of the longest episode."""
        if self.agent is not None:
            return self.agent.context
        longest = super().longest_row() + self.max_new_tokens
        return min(longest, self.lm.source.max_positions or longest)

    def on_train_start(self) -> None:
        """Open the log of the rollouts, at the update that the run goes on from."""
        super().on_train_start()
        self.trainer.should_stop |= self.data.is_solved()
        self._rollout_log = None
        if self.run_folder is not None and self.trainer.is_global_zero:
            self._rollout_log = RolloutLog(self.run_folder / "rollouts", self.rollout_log_mb * 1e6, self.global_step)
            self._rollout_log.is_full = self._log_is_full in self.warnings
        if not self.rollout_log_mb:
            self._rollout_log = None

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Add what the warnings of learning nothing rest on, and the symbols of a model that started from nothing."""
        super().on_save_checkpoint(checkpoint)
        if self.lm.is_from_scratch:
            checkpoint["litpolicy"]["symbols"] = dict(self.lm.settings.symbols)
        checkpoint["litpolicy"]["health"] = self._health.stored()

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Take those up."""
        settings = self.lm.settings
        settings.symbols = settings.symbols or tuple(checkpoint.get("litpolicy", {}).get("symbols", {}).items())
        super().on_load_checkpoint(checkpoint)
        self._health = Health(checkpoint["litpolicy"].get("health", ()))

    def remarks_on(self, example: Example) -> list[str]:
        """Tell a preview what the rewards give a row's own answer."""
        return reference_rewards(self.collector.runner, self.lm.tokeniser, example, has_episodes=self.agent is not None)

    # Evaluation

    def default_monitor(self) -> tuple[str, Mode]:
        """Select on the reward of greedy answers to held-out prompts."""
        return "val/reward", "max"

    def validation_step(self, batch: list[Row], batch_idx: int) -> None:
        """Do nothing yet: sampling is much faster in batches larger than those of training."""

    test_step = validation_step

    def evaluate_start(self, split: str) -> Metrics:
        """Score a held-out split."""
        return self.collector.evaluate(split, self.eval_generations, self.pass_reward)

    def on_validation_epoch_end(self) -> None:
        """Score the validation split."""
        if not self.trainer.sanity_checking:
            self.publish("val", self.collector.evaluate("val", self.eval_generations, self.pass_reward))

    def on_test_epoch_end(self) -> None:
        """Score the test split, and the task's baselines."""
        self.publish("test", self.collector.evaluate("test", self.eval_generations, self.pass_reward))
        baselines = self.data.baselines()
        if baselines:
            self.record.results["baselines"] = baselines

    # What is logged

    def run_update(self, batches: list[list[Row]]) -> None:
        """Run an update, and time its phases."""
        start = time.perf_counter()
        seconds = self.collector.seconds
        seconds.clear()
        self._draws = []
        self._totals = []
        super().run_update(batches)
        self._log_rollouts()
        self.trainer.should_stop |= self.data.is_solved()
        names = ("sampling", "reward") if self.agent is None else ("sampling", "tools", "reward")
        phases = {f"seconds/{phase}": seconds[phase] for phase in names}
        phases["seconds/training"] = time.perf_counter() - start - sum(phases.values())
        self.train_means.update(phases, 1)

    def _log_first_draws(self, groups: list[Group]) -> None:
        """Log the groups as first drawn, since resampling would bias their metrics."""
        answers = [sample.answer for group in groups for sample in group]
        metrics = training_metrics(self.collector.scored(groups), self.collector.ranked(groups))
        metrics |= self.data.review("train", answers) | self.collector.count_failures(groups)
        self.log_mean(metrics, len(answers))

    def _warn_if_learning_nothing(self, groups: list[Group]) -> None:
        can_stop = bool(self.stops.token_ids or self.stops.strings)
        passing = self.collector.passing_total(self.pass_reward)
        for warning in self._health.warnings(groups, passing, can_stop=can_stop):
            self.warnings.add(warning)

    def _log_rollouts(self) -> None:
        if self._rollout_log is not None:
            self._rollout_log.write(self.global_step + 1, self._draws, self._totals, self.lm.tokeniser)
            if self._rollout_log.is_full:
                self.warnings.add(self._log_is_full)

    @property
    def _log_is_full(self) -> str:
        return f"rollouts/ has reached model.rollout_log_mb={self.rollout_log_mb:g}, so later rollouts are not written."

    def summarise(self, means: Metrics) -> Metrics:
        """Show the latest rollout's best and worst answers, and warn of what the means reveal."""
        if self.latest_rollout is not None:
            for title, page in best_and_worst(self.latest_rollout.samples, self.lm.tokeniser).items():
                self.show_text(f"train/{title}", page)
        if means.get("sampler_gap", 0) > MAX_GAP[self.trainer.precision]:
            self.warnings.add(
                "The sampler's log-probabilities differ from the trainer's by more than rounding explains "
                "(train/sampler_gap). Set trainer.precision to 32-true, or GRPO's model.importance_cap to 3."
            )
        others = means.get("seconds/sampling", 0) + means.get("seconds/training", 0)
        if means.get("seconds/reward", 0) > max(others, 2) and self.collector.settings.workers == 1:
            self.warnings.add(
                "The rewards take most of each update. If they wait for something, set model.reward_workers."
            )
        return means

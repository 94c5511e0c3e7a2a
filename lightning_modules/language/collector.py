"""A language model whose answers are judged by rewards: asking, judging, and held-out scores."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any, Literal, TypeVar

from litpolicy.errors import RunError, UsageError, brief, listing, require, summary_of
from litpolicy.lightning_modules.core.distributed import gathered
from litpolicy.lightning_modules.core.means import mean_by_name
from litpolicy.lm.sampling.draws import Sampling
from litpolicy.lm.sampling.requests import Request
from litpolicy.runtime.messages import progress
from litpolicy.runtime.seeds import derive_seed
from litpolicy.tasks.rewards.finding import describe, find_rewards
from litpolicy.tasks.rewards.guard import as_failure
from litpolicy.tasks.rewards.models import ModelReward
from litpolicy.tasks.rewards.runner import Case, Judge

from .algorithm import LanguageAlgorithm
from .rollout import Group, Sample, held_out_metrics

T = TypeVar("T")
Entry = str | dict[str, Any]
PROMPTS_AT_ONCE = 64  # in evaluation, whatever data.batch_size is


class JudgedAlgorithm(LanguageAlgorithm):
    """Samples answers, and has them judged.

    Args:
        rewards: One or a list of file.py:name, import paths, reward-model ids or folders, or class_path entries; from
            Python, also functions and modules. Unset: the data's own.
        reward_weights: One for each reward. Unset: all 1.
        reward_timeout: The seconds that one call of a reward may take.
        reward_workers: Above 1, each reward function is called on this many slices of a batch, in parallel threads.
        on_reward_error: If a reward raises, hangs or returns nonsense, stop with a checkpoint, or skip those answers.
        temperature: Divides the logits, in sampling and in the loss.
        top_k: Sample from this many likeliest tokens. Unset: from all.
        top_p: Sample from the likeliest tokens that hold this share of the probability.
        eval_generations: The k of pass@k: answers sampled for each held-out prompt, beside the greedy one.
        pass_reward: The total reward that counts as a pass. Unset: the sum of the positive weights.
    """

    def __init__(
        self,
        model_name_or_path: str,
        *,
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
        **settings: Any,
    ) -> None:
        super().__init__(model_name_or_path, **settings)
        require(0 < reward_timeout < 1e8, "model.reward_timeout must be above 0 and below 1e8 seconds.")
        require(1 <= reward_workers <= 1024, "model.reward_workers must be from 1 to 1,024.")
        require(eval_generations >= 0, "model.eval_generations must be at least 0.")
        self._entries = list(rewards) if isinstance(rewards, list | tuple) else [] if rewards is None else [rewards]
        self.hparams["rewards"] = list(map(describe, self._entries)) or None  # a checkpoint holds no code
        self.sampling = Sampling(temperature, top_k, top_p)
        self.seconds = defaultdict[str, float](float)

    @cached_property
    def judge(self) -> Judge:
        """The rewards, imported."""
        keys = self.hparams
        entries = self._entries or self.data.rewards()
        require(entries, f"{type(self.data).__name__} brings no reward. Set model.rewards, as in my_file.py:my_reward.")
        rewards = find_rewards(entries, keys["reward_weights"], lambda: self.source.tokenizer)
        return Judge(rewards, keys["reward_timeout"], keys["reward_workers"], keys["on_reward_error"] == "skip")

    def prepare_rows(self) -> None:
        """Find the rewards and the columns that they need, then tokenise the prompts."""
        for reward in self.judge.rewards:
            columns = self.data.column_names(until=reward.needs)
            require(
                reward.needs <= set(columns),
                f"The reward {reward.name} needs the column {listing(sorted(reward.needs - set(columns)))}, but the "
                f"data has: {listing(columns)}.",
            )
        self.data.tokenise(self.tokeniser, self.source.max_positions, self.stops.max_new_tokens)

    def longest_row(self) -> int:
        """The longest prompt with the longest answer."""
        longest = super().longest_row() + self.stops.max_new_tokens
        return min(longest, self.source.max_positions or longest)

    def ask(self, split: str, rows: list[int], seeds: Sequence[Sequence[int | None]]) -> list[Group]:
        """For each row, one judged answer for each of its seeds."""
        from transformers import TrainerState

        examples = self.data.examples(split, rows)
        prompts = self.data.prompts(split, rows)
        asked = [(e, Request(p, seed)) for e, p, own in zip(examples, prompts, seeds, strict=True) if e for seed in own]
        with self._timed("sampling"):
            answers = self.sample([request for _, request in asked])
        cases = [Case(e, request.prompt, answer) for (e, request), answer in zip(asked, answers, strict=True)]
        for reward in self.judge.rewards:
            if isinstance(reward.function, ModelReward):
                reward.function.load(self.device)
                reward.function.day = self.tokeniser.day
        steps = self.total_updates or max(self.trainer.max_steps, 1)
        with self._timed("reward"):
            verdicts = self.judge(cases, TrainerState(*self.evaluated_moment, steps))
        samples = (Sample(case.prompt_ids, case.answer, verdict) for case, verdict in zip(cases, verdicts, strict=True))
        return [list(islice(samples, len(own))) for own in seeds]

    def everyone(self, work: Callable[[], list[T]]) -> list[T]:
        """Join the results of all processes. If one fails, all stop here, with the weights still fit to save."""
        try:
            results = work()
            error = None
        except BaseException as caught:  # a task's own code may call sys.exit, as a reward may
            results = []
            error = as_failure(caught)
        account = None
        if error is not None:
            status = 2 if isinstance(error, UsageError) else 1
            account = summary_of(error) or f"{type(error).__name__}: {brief(error, 400)}", status
        shares = gathered((results, account), self.trainer.world_size)
        for rank, (_, failure) in enumerate(shares):
            if failure:
                self.stopped_between_updates = True
                raise error or RunError(f"Process {rank} failed: {failure[0]}", failure[1])
        return [result for share, _ in shares for result in share]

    def note_failures(self, groups: Sequence[Group]) -> dict[str, float]:
        """Warn once for each reward whose failures are skipped, and return their share."""
        failures = [sample.verdict.failure for group in groups for sample in group]
        for name, _, why in (failure.partition(": ") for failure in failures if failure):
            opening = f"Answers on which the reward {name} fails are skipped."
            if not any(warning.startswith(opening) for warning in self.warnings):
                self.warnings.add(f"{opening} The first failure: {why}")
        return {"reward_failures": sum(map(bool, failures)) / len(failures)} if self.judge.skip_failures else {}

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - start

    # Evaluation

    def default_monitor(self) -> tuple[str, Literal["min", "max"]]:
        """The reward of greedy answers to held-out prompts."""
        return "val/reward", "max"

    def validation_step(self, batch: list[int], batch_idx: int) -> None:
        """Nothing yet: sampling is much faster in batches larger than those of training."""

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        """See `evaluate`."""
        if not self.trainer.sanity_checking:
            self.publish("val", self.evaluate("val"))

    def on_test_epoch_end(self) -> None:
        """See `evaluate`."""
        self.publish("test", self.evaluate("test"))

    def evaluate_start(self, split: str) -> dict[str, float]:
        """See `evaluate`."""
        return self.evaluate(split)

    def evaluate(self, split: str) -> dict[str, float]:
        """Answer each held-out prompt greedily, and k times with draws that are the same at every evaluation."""
        count = self.evaluated_rows(split)
        keys = self.hparams
        mine = list(range(self.global_rank, count, self.trainer.world_size))

        def work() -> list[tuple[int, Group]]:
            groups = []
            for at in progress(range(0, len(mine), PROMPTS_AT_ONCE), f"Answering {split}", "batch"):
                rows = mine[at : at + PROMPTS_AT_ONCE]
                draws = range(keys["eval_generations"])
                seeds = [[None, *(derive_seed(self.seed, split, row, draw) for draw in draws)] for row in rows]
                groups += self.ask(split, rows, seeds)
            return list(zip(mine, groups, strict=True))

        groups = [group for _, group in sorted(self.everyone(work), key=lambda pair: pair[0])]
        if not groups:
            return {}
        passing = keys["pass_reward"]
        passing = sum(max(reward.weight, 0) for reward in self.judge.rewards) if passing is None else passing
        examples = [example for example in self.data.examples(split, list(range(count))) if example]
        greedy = [group[0].answer for group in groups]
        self.show_answers(split, examples, greedy)
        scores = self.everyone(lambda: [self.data.score(examples[row], greedy[row]) for row in mine])
        review = self.data.review(split, [sample.answer for group in groups for sample in group[1:] or group])
        metrics = mean_by_name(held_out_metrics(group, passing) for group in groups)
        return metrics | mean_by_name(scores) | review | self.note_failures(groups)

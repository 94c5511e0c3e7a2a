"""Collect samples for an algorithm: have the model answer prompts, run the rewards, and score held-out splits."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, islice
from typing import Literal, TypeVar

from litpolicy.data.readers.files import column_key
from litpolicy.data.text.tokens import Row
from litpolicy.errors import RunError, UsageError, brief, listing, require, summary_of
from litpolicy.lightning_modules.core.means import mean_by_name
from litpolicy.lm.packing import Tokens
from litpolicy.lm.sampling.requests import Answer, Request
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.rewards.failures import applying_rewards, for_scoring, for_training
from litpolicy.rollouts.rewards.finding import find_rewards
from litpolicy.rollouts.rewards.models import ModelReward
from litpolicy.rollouts.rewards.runner import Completion, RewardResult, RewardRunner
from litpolicy.rollouts.rewards.signature import NamedReward
from litpolicy.runtime.machine.distributed import all_gather
from litpolicy.runtime.messages import in_batches
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.storage.redaction import redacted_message
from litpolicy.runtime.time_limits import as_failure
from litpolicy.runtime.types import Metrics

from .agent import Agent, Start, reset_seed, warn_of_faults
from .algorithm import LanguageAlgorithm
from .metrics import held_out_metrics
from .monitoring.failures import warn_of_rewards
from .monitoring.scores import ScoredRow
from .rollout import Draw, Group, Sample, has_signal, with_rewards

T = TypeVar("T")
PROMPTS_AT_ONCE = 64  # in evaluation, whatever data.batch_size is


@dataclass(frozen=True)
class RewardSettings:
    """Which rewards to run, and how. `RolloutAlgorithm` documents each."""

    entries: Sequence[object]
    weights: Sequence[float] | None
    timeout: float
    workers: int
    on_error: Literal["stop", "skip"]

    def __post_init__(self) -> None:
        require(0 < self.timeout < 1e8, "model.reward_timeout must be above 0 and below 1e8 seconds.")
        require(1 <= self.workers <= 1024, "model.reward_workers must be from 1 to 1,024.")


class Collector:
    """Samples answers from an algorithm's model, and has them rewarded.

    Attributes:
        seconds: The time spent on `sampling`, on `tools` and on the `reward` since this was last cleared.
    """

    def __init__(self, algorithm: LanguageAlgorithm, rewards: RewardSettings) -> None:
        self.algorithm = algorithm
        self.settings = rewards
        self.seconds: defaultdict[str, float] = defaultdict(float)

    # Rewards

    @cached_property
    def runner(self) -> RewardRunner:
        """The rewards, imported."""
        data = self.algorithm.data
        settings = self.settings
        entries = settings.entries or data.rewards()
        agent = self.algorithm.agent
        own = [] if agent is None else agent.world.rewards()
        require(
            entries or own, f"{type(data).__name__} brings no reward. Set model.rewards, as in my_file.py:my_reward."
        )
        rewards = find_rewards(entries, settings.weights, self.algorithm.importer, own)
        return RewardRunner(rewards, settings.timeout, settings.workers, skip_failures=settings.on_error == "skip")

    def check_columns(self) -> None:
        """Import the rewards, and refuse data that lacks a column which one of them needs."""
        self.algorithm.data.is_read_by_rewards = self._is_read
        agent = self.algorithm.agent
        given = {"environments"} if agent is not None and agent.world.pools else set()
        if agent is not None:
            self._require_columns("The environment's reset", agent.world.needed_columns())
        for reward in self.runner.rewards:
            columns = self._require_columns(f"The reward {reward.name}", reward.needs - given)
            for name in {"final_answers", "reasonings"}.intersection(columns):
                require(
                    not reward.names(name),
                    f"The reward {reward.name} asks for `{name}`, which is what the model wrote, but the data has a "
                    "column of that name too. Rename the column.",
                )
            if reward.alternatives and not reward.alternatives & set(columns):
                columns = self.algorithm.data.column_names(until=reward.alternatives)
                require(
                    reward.alternatives & set(columns),
                    f"The reward {reward.name} needs a column named {' or '.join(sorted(reward.alternatives))}, but "
                    f"the data has: {listing(columns)}.",
                )

    def _require_columns(self, reader: str, needs: set[str]) -> list[str]:
        columns = self.algorithm.data.column_names(until=needs)
        missing = sorted(needs - set(columns))
        require(not missing, f"{reader} needs the column {listing(missing)}, but the data has: {listing(columns)}.")
        return columns

    def _is_read(self, column: str) -> bool:
        if self.algorithm.agent is not None and self.algorithm.agent.world.reads(column):
            return True
        return any(reward.takes(name) for reward in self.runner.rewards for name in (column, column_key(column)))

    def passing_total(self, pass_reward: float | None) -> float:
        """Return the total reward that counts as a pass."""
        return sum(max(reward.weight, 0) for reward in self.runner.rewards) if pass_reward is None else pass_reward

    def ranked(self, groups: Sequence[Group]) -> list[Group]:
        """Return an update's groups with the totals that are trained on, by which no failure pays."""
        return with_rewards(groups, for_training(groups, self.runner.weights))

    def scored(self, groups: Sequence[Group]) -> list[Group]:
        """Return groups with the rewards that are reported, which no failure flatters."""
        return with_rewards(groups, for_scoring(groups, self.runner.weights))

    def count_failures(self, groups: Sequence[Group]) -> Metrics:
        """Warn once of each way in which a tool or a reward fails. Returns the share of failed rewards."""
        samples = [sample for group in groups for sample in group]
        warn_of_faults((sample.answer for sample in samples), self.algorithm.warnings)
        warn_of_rewards(groups, self.algorithm.warnings)
        if not self.runner.skip_failures:
            return {}
        return {"reward_failures": sum(bool(sample.reward.failure) for sample in samples) / len(samples)}

    def _run_rewards(self, completions: list[Completion]) -> list[RewardResult]:
        algorithm = self.algorithm
        for reward in self.runner.rewards:
            if isinstance(reward.function, ModelReward):
                reward.function.load(algorithm.device)
                reward.function.day = algorithm.lm.day
        with self._timed("reward"):
            return self.runner(completions, self._trainer_state())

    def _trainer_state(self) -> object:
        from transformers import TrainerState

        algorithm = self.algorithm
        epoch, update = algorithm.evaluated_moment
        return TrainerState(epoch, update, algorithm.total_updates or max(algorithm.trainer.max_steps, 1))

    def _find_withheld(self, reward: NamedReward, groups: Sequence[Group]) -> None:
        """Find the groups that got only None from a reward because of their answers, and not because of their row.

        The reward is asked about each such row with an answer that it did give a number. All processes call this
        together, with the groups of all.
        """
        accepted = next((one.answer for group in groups for one in group if reward.name in one.reward.parts), None)
        unsure = [group for group in groups if reward.name not in applying_rewards(group) and group[0].length]
        if accepted is None or not unsure or "environments" in reward.needs:  # those have been reset or closed
            return
        mine = range(self.algorithm.global_rank, len(unsure), self.algorithm.trainer.world_size)

        def ask() -> list[int]:
            firsts = [unsure[index][0] for index in mine]
            swapped = [self._completion(one.example, one.prompt, accepted) for one in firsts if one.example]
            with self._timed("reward"):
                return list(compress(mine, self.runner.gives_numbers(reward, swapped, self._trainer_state())))

        for index in self._from_all_processes(ask):
            for sample in unsure[index]:
                sample.reward.missing.add(reward.name)

    # Sampling

    def sample_groups(self, split: str, rows: Sequence[Row], seeds: Sequence[Sequence[int | None]]) -> list[Group]:
        """Sample and reward a group for each row, with one answer for each of its seeds. None means greedy."""
        texts = [example for example in self.algorithm.data.examples(split, [row.number for row in rows]) if example]
        agent = self.algorithm.agent
        samples = iter(self._answer(rows, texts, seeds) if agent is None else self._play(agent, texts, seeds))
        return [list(islice(samples, len(row_seeds))) for row_seeds in seeds]

    def _play(self, agent: Agent, examples: Sequence[Example], seeds: Sequence[Sequence[int | None]]) -> list[Sample]:
        """Play and reward episodes. One that could not start has no tokens, and no reward."""
        algorithm = self.algorithm
        starts = []
        for example, row_seeds in zip(examples, seeds, strict=True):
            shared = reset_seed(row_seeds[0] or algorithm.seed, example)
            starts += [Start(example, seed, shared) for seed in row_seeds]
        with ExitStack() as episodes:
            with self._timed("sampling"), algorithm.autocast():
                completions = episodes.enter_context(agent.playing(starts, algorithm.stops, algorithm.sampling))
            rewards = iter(self._run_rewards([one for one in completions if one.answer.log_probs]))
        self.seconds["sampling"] -= agent.waited
        self.seconds["tools"] += agent.waited
        return [_sample(one, next(rewards) if one.answer.log_probs else RewardResult()) for one in completions]

    def _answer(
        self, rows: Sequence[Row], texts: Sequence[Example], seeds: Sequence[Sequence[int | None]]
    ) -> list[Sample]:
        """Sample and reward answers of one turn."""
        examples = []
        requests = []
        for row, example, row_seeds in zip(rows, texts, seeds, strict=True):
            prompt = row.sequences[0].ids.tolist()
            examples += [example] * len(row_seeds)
            requests += [Request(prompt, seed) for seed in row_seeds]
        with self._timed("sampling"):
            answers = self.algorithm.sample(requests)
        completions = list(map(self._completion, examples, [request.prompt for request in requests], answers))
        return list(map(_sample, completions, self._run_rewards(completions)))

    def _completion(self, example: Example, prompt: list[int], answer: Answer) -> Completion:
        message = None
        if isinstance(example.prompt, list) and answer.episode is None:
            message = self.algorithm.lm.tokeniser.parsed_message(prompt, answer.ids, example.tools)
        return Completion(example, prompt, answer, message)

    def draw(self, batches: Sequence[Sequence[Row]], generations: int, resamples: int) -> list[Draw]:
        """Sample this process's part of an update, and return the draws of all processes, in the order of the slots."""
        algorithm = self.algorithm
        rows: dict[int, Row] = {}
        for number, batch in enumerate(batches):
            first_slot = (number * algorithm.trainer.world_size + algorithm.global_rank) * algorithm.data.batch_size
            rows.update(enumerate(batch, first_slot))
        with algorithm.lm.whole():
            draws = self._from_all_processes(lambda: self._draw_slots(rows, generations, resamples))
        draws.sort(key=lambda draw: (draw.slot, draw.retry))
        for reward in self.runner.rewards:
            self._find_withheld(reward, [draw.group for draw in draws])
        return draws

    def _draw_slots(self, rows: dict[int, Row], generations: int, resamples: int) -> list[Draw]:
        """Sample a group for each slot. One with equal rewards is followed by a new prompt's, `resamples` times."""
        data = self.algorithm.data
        key = self.algorithm.seed, "train", self.algorithm.global_step
        draws = []
        for retry in range(resamples + 1):
            seeds = [[derive_seed(*key, slot, retry, index) for index in range(generations)] for slot in rows]
            groups = dict(zip(rows, self.sample_groups("train", list(rows.values()), seeds), strict=True))
            file_rows = data.file_rows("train")
            draws += [Draw(slot, retry, int(file_rows[rows[slot].number]), group) for slot, group in groups.items()]
            tied = [slot for slot, group in groups.items() if not has_signal(*self.ranked([group]))]
            if not tied or retry == resamples:
                break
            numbers = [data.random_row(derive_seed(*key, slot, retry)) for slot in tied]
            rows = dict(zip(tied, data.token_rows("train", numbers), strict=True))
        return draws

    def control_answers(self, draws: Sequence[Draw]) -> list[Answer]:
        """Have the starting weights answer the prompts of an update as often, and return all processes' answers."""
        algorithm = self.algorithm
        reference = algorithm.lm.reference
        assert reference is not None
        prompts = [sample.prompt for draw in draws for sample in draw.group]
        mine = range(algorithm.global_rank, len(prompts), algorithm.trainer.world_size)
        key = algorithm.seed, "control", algorithm.global_step
        requests = [Request(prompts[index], derive_seed(*key, index)) for index in mine]
        with self._timed("sampling"), reference.active(in_place=True), algorithm.lm.whole():
            return self._from_all_processes(lambda: algorithm.sample(requests))

    # Evaluation

    def evaluate(self, split: str, generations: int, pass_reward: float | None) -> Metrics:
        """Answer each held-out prompt greedily, and `generations` times with the same draws at every evaluation."""
        algorithm = self.algorithm
        data = algorithm.data
        count = algorithm.evaluated_rows(split)
        mine = range(algorithm.global_rank, count, algorithm.trainer.world_size)
        if not count:
            return {}
        with algorithm.lm.whole():
            by_row = dict(self._from_all_processes(lambda: self._answer_rows(split, mine, generations)))
        groups = [by_row[row] for row in range(count)]
        for reward in self.runner.rewards:
            self._find_withheld(reward, groups)
        failures = self.count_failures(groups)
        groups = self.scored(groups)
        examples = [example for example in data.examples(split, range(count)) if example]
        greedy = [group[0].answer for group in groups]
        algorithm.show_answers(split, examples, greedy)
        scores = dict(self._from_all_processes(lambda: [(row, data.score(examples[row], greedy[row])) for row in mine]))
        review = data.review(split, [sample.answer for group in groups for sample in group[1:] or group])
        passing = self.passing_total(pass_reward)
        rows = [ScoredRow(held_out_metrics(groups[row], passing) | scores[row], greedy[row]) for row in range(count)]
        metrics = mean_by_name(row.metrics for row in rows) | review | failures
        return metrics | algorithm.take_scores(split, rows)

    def _answer_rows(self, split: str, numbers: range, generations: int) -> list[tuple[int, Group]]:
        seed = self.algorithm.seed
        groups = []
        for part in in_batches(numbers, PROMPTS_AT_ONCE, f"Answering {split}"):
            seeds = [[None, *(derive_seed(seed, split, row, index) for index in range(generations))] for row in part]
            groups += self.sample_groups(split, self.algorithm.data.token_rows(split, part), seeds)
        return list(zip(numbers, groups, strict=True))

    # Processes and time

    def _from_all_processes(self, work: Callable[[], list[T]]) -> list[T]:
        """Join the results of all processes. If one fails, all stop here, with the weights still fit to save."""
        results: list[T] = []
        error = None
        account = None
        try:
            results = work()
        except BaseException as caught:  # a task's own code may call sys.exit, as a reward may
            error = as_failure(caught)
            status = 2 if isinstance(error, UsageError) else 1
            account = summary_of(error) or f"{type(error).__name__}: {brief(redacted_message(error), 400)}", status
        shares = all_gather((results, account), self.algorithm.trainer.world_size)
        for rank, (_, failure) in enumerate(shares):
            if failure:
                self.algorithm.stopped_between_updates = True
                raise error or RunError(f"Process {rank} failed: {failure[0]}", failure[1])
        return [result for share, _ in shares for result in share]

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - start


def _sample(completion: Completion, reward: RewardResult) -> Sample:
    answer = completion.answer
    sequences = [Tokens.of(completion.prompt_ids, answer.ids)] if answer.episode is None else answer.episode.sequences
    return Sample(sequences, answer.log_probs, answer, reward, completion.example)

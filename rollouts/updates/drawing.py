"""Draw the groups of an update or of a held-out split, with the same result on any number of processes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import TypeVar

from litpolicy.data.text.splits.text_splits import TextSplits
from litpolicy.errors import RunError, UsageError, brief, mark_as_between_updates, summary_of
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.collector import Collector
from litpolicy.rollouts.rewards.failures import applying_rewards
from litpolicy.rollouts.rewards.signature import NamedReward
from litpolicy.rollouts.samples import Draw, Group, as_ranked, has_signal
from litpolicy.runtime.machine.distributed import ONE_PROCESS, Processes, all_gather
from litpolicy.runtime.messages import in_batches
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.storage.redaction import redacted_message
from litpolicy.runtime.time_limits import as_failure

T = TypeVar("T")
PROMPTS_AT_ONCE = 64  # in evaluation, whatever data.batch_size is


@dataclass(frozen=True)
class UpdateRequest:
    """What one process is to sample for an update.

    Attributes:
        rows: The training row of each of its slots.
        resamples: How often a group whose rewards are all equal is followed by a new prompt's.
        trainer_state: Goes to the rewards that ask for it.
    """

    update: int
    rows: Mapping[int, int]
    generations: int
    resamples: int = 0
    trainer_state: object = field(default=None, compare=False)


@dataclass(frozen=True)
class GroupDrawer:
    """Gives a collector rows and their seeds. But for `own_draws`, all processes call each method together.

    Attributes:
        seed: The run's. Every draw depends on it, on its place and on nothing else.
        trainer_state: Goes to the rewards that ask for it.
    """

    collector: Collector
    splits: TextSplits
    seed: int
    processes: Processes = ONE_PROCESS
    trainer_state: object = None

    def for_update(self, request: UpdateRequest) -> list[Draw]:
        """Draw a group for each slot of an update, and return those of all processes."""
        return self.joined(lambda: self.own_draws(request))

    def own_draws(self, request: UpdateRequest, before_rewards: Callable[[], None] | None = None) -> list[Draw]:
        """Draw this process's groups. That needs no other process, so any thread may do it."""
        key = self.seed, "train", request.update
        file_rows = self.splits.file_rows("train")
        weights = self.collector.rewards.weights
        rows = request.rows
        draws = []
        for retry in range(request.resamples + 1):
            seeds = [[derive_seed(*key, slot, retry, index) for index in range(request.generations)] for slot in rows]
            examples = self._examples("train", list(rows.values()))
            collected = self.collector.collect(examples, seeds, request.trainer_state, before_rewards)
            groups = dict(zip(rows, collected, strict=True))
            draws += [Draw(slot, retry, int(file_rows[rows[slot]]), group) for slot, group in groups.items()]
            tied = [slot for slot, group in groups.items() if not has_signal(*as_ranked([group], weights))]
            if not tied:
                break
            rows = {slot: self.splits.random_row(derive_seed(*key, slot, retry)) for slot in tied}
        return draws

    def joined(self, own_draws: Callable[[], list[Draw]]) -> list[Draw]:
        """Get this process's draws, and join them with those of the others."""
        draws = from_all_processes(self.processes, own_draws)
        draws.sort(key=lambda draw: (draw.slot, draw.retry))
        self._find_withheld([draw.group for draw in draws])
        return draws

    def held_out(self, split: str, count: int, generations: int) -> list[Group]:
        """Answer the first rows of a split greedily, and then `generations` times, with the same draws every time."""

        def draw() -> list[tuple[int, Group]]:
            mine = self.processes.share(count)
            groups = []
            for rows in in_batches(mine, PROMPTS_AT_ONCE, f"Answering {split}"):
                seeds = [[None, *(derive_seed(self.seed, split, row, n) for n in range(generations))] for row in rows]
                groups += self.collector.collect(self._examples(split, rows), seeds, self.trainer_state)
            return list(zip(mine, groups, strict=True))

        by_row = dict(from_all_processes(self.processes, draw))
        groups = [by_row[row] for row in range(count)]
        self._find_withheld(groups)
        return groups

    def control(self, update: int, draws: Sequence[Draw]) -> list[Answer]:
        """Answer the prompts of an update as often again, with other draws and without rewards."""
        examples = [sample.example for draw in draws for sample in draw.group if sample.example]
        mine = self.processes.share(len(examples))
        seeds = [[derive_seed(self.seed, "control", update, index)] for index in mine]
        asked = [examples[index] for index in mine]
        return [answer for (answer,) in from_all_processes(self.processes, lambda: self.collector.answer(asked, seeds))]

    def _examples(self, split: str, rows: Sequence[int]) -> list[Example]:
        return [example for example in self.splits.examples(split, rows) if example]

    def _find_withheld(self, groups: Sequence[Group]) -> None:
        for reward in self.collector.rewards.rewards:
            for group in self._withheld_by(reward, groups):
                for sample in group:
                    sample.reward.missing.add(reward.name)

    def _withheld_by(self, reward: NamedReward, groups: Sequence[Group]) -> list[Group]:
        """Find the groups that got only None from a reward because of their answers, and not because of their row.

        The reward is asked about each such row with an answer that it did give a number.
        """
        accepted = next((one.answer for group in groups for one in group if reward.name in one.reward.parts), None)
        unsure = [group for group in groups if reward.name not in applying_rewards(group) and group[0].length]
        if accepted is None or not unsure or "environments" in reward.needs:  # those have been reset or closed
            return []

        def ask() -> list[int]:
            mine = self.processes.share(len(unsure))
            firsts = [unsure[index][0] for index in mine]
            return list(
                compress(mine, self.collector.rewards_in_place_of(reward, firsts, accepted, self.trainer_state))
            )

        return [unsure[index] for index in from_all_processes(self.processes, ask)]


def from_all_processes(processes: Processes, work: Callable[[], list[T]]) -> list[T]:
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
    shares = all_gather((results, account), processes.count)
    for rank, (_, failure) in enumerate(shares):
        if failure:
            raise mark_as_between_updates(error or RunError(f"Process {rank} failed: {failure[0]}", failure[1]))
    return [result for share, _ in shares for result in share]

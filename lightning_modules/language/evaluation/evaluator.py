"""The one evaluation of every language algorithm. Only what is measured on each row differs between them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from litpolicy.data.text.splits.text_splits import TextSplits
from litpolicy.datamodules.text_rows import TextRows
from litpolicy.errors import require
from litpolicy.lightning_modules.core.record import Record
from litpolicy.lm.model import LanguageModel
from litpolicy.lm.pictures.messages import prompt_for_users
from litpolicy.lm.pictures.picture import without_marks
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.collector import Collector
from litpolicy.rollouts.monitoring.failures import warn_of_faults
from litpolicy.rollouts.updates.drawing import from_all_processes
from litpolicy.runtime.machine.distributed import ONE_PROCESS, Processes
from litpolicy.runtime.messages import in_batches, log
from litpolicy.runtime.metrics import mean_by_name
from litpolicy.runtime.types import Json, Metrics

from . import display
from .scores import RowScores, ScoredRow, Weighing

ANSWERS_AT_ONCE = 256
BRIEF_TOKENS = 32  # of an answer that only TensorBoard shows


@dataclass(frozen=True)
class HeldOut:
    """The first rows of a held-out split, and the occasion on which they are scored.

    Attributes:
        count: How many rows.
        training_update: The updates done so far, during `fit`. None in `validate` and `test`.
        is_reported: Whether this is the split whose examples the report shows.
        needs_every_answer: Whether the rows are to be written out, each with its answer.
    """

    splits: TextSplits
    split: str
    count: int
    processes: Processes = ONE_PROCESS
    training_update: int | None = None
    is_reported: bool = True
    needs_every_answer: bool = False

    @property
    def is_before_training(self) -> bool:
        """Whether the weights are those that `fit` starts from."""
        return self.training_update == 0


@dataclass(frozen=True)
class Measurement:
    """What an algorithm has measured on the held-out rows of all processes.

    Attributes:
        rows: Each row's own metrics, in order, and its greedy answer if measuring wrote one.
        sampled: Any further answers that measuring wrote.
    """

    means: Metrics
    rows: list[ScoredRow]
    weighing: Weighing = field(default_factory=Weighing)
    sampled: Sequence[Answer] = ()


@dataclass(frozen=True)
class AnswerCounts:
    """How many rows are answered, for an algorithm that writes no answers while it measures.

    Attributes:
        scored_before_training: Otherwise the starting model writes only the answers that the report shows.
    """

    val: int
    test: int
    scored_before_training: bool = True

    def __post_init__(self) -> None:
        require(min(self.val, self.test) >= 0, "model.val_answers and model.test_answers must be at least 0.")


@dataclass(frozen=True)
class SplitResult:
    """All that an evaluation has found."""

    metrics: Metrics
    scores: RowScores
    examples: list[Example]  # the first few that were answered
    answers: list[Answer]  # to those


@dataclass(frozen=True)
class Evaluator:
    """Completes a measurement with greedy answers and the task's metrics. All processes call it together.

    Attributes:
        counts: None where measuring has answered every row, or the model writes no text.
    """

    task: TextRows
    lm: LanguageModel
    collector: Collector
    counts: AnswerCounts | None = None

    def evaluate(self, held_out: HeldOut, measurement: Measurement) -> SplitResult:
        """Answer the rows that still need it, have the task score the answers, and average everything."""
        rows = list(measurement.rows)
        metrics = dict(measurement.means)
        answers = {number: row.answer for number, row in enumerate(rows) if row.answer} or self._answer(held_out)

        def renamed(scores: Metrics) -> Metrics:
            taken = measurement.weighing.names
            return {f"answer_{name}" if name in taken else name: value for name, value in scores.items()}

        if answers and not self._only_shows(held_out):
            task_scores = self._task_scores(held_out, answers)
            for number, answer in answers.items():
                rows[number] = replace(
                    rows[number], metrics=rows[number].metrics | renamed(task_scores[number]), answer=answer
                )
            metrics |= renamed(mean_by_name(task_scores.values()))
            search = self.task.search_task()
            if search is not None:
                metrics |= renamed(search.observe(held_out.split, measurement.sampled or list(answers.values())))

        scores = RowScores(held_out.split, rows, held_out.splits, measurement.weighing)
        shown = list(answers)[: display.SHOWN_ANSWERS]
        examples = [example for example in held_out.splits.examples(held_out.split, shown) if example]
        return SplitResult(metrics | scores.by_source(), scores, examples, [answers[number] for number in shown])

    def write_down(self, held_out: HeldOut, result: SplitResult, record: Record, update: int) -> None:
        """Keep for the report what the rows show beyond their means: examples, errors, and the change in training."""
        split = held_out.split
        scores = result.scores
        if result.answers:
            stage = "After training" if split == "test" else f"After update {update:,}"
            stage = display.BEFORE if held_out.is_before_training else stage
            earlier = record.examples.get(split, [])
            record.examples[split] = display.report_rows(earlier, result.examples, result.answers, stage)
        details: Json = {"standard_errors": scores.standard_errors(), "rows": held_out.count}
        if held_out.is_before_training:
            record.details[f"{split}_before"] = details
            record.rows_before[split] = scores.stored()
        elif split in record.rows_before:
            before = record.rows_before[split]
            details["changes"] = scores.changes(before)
            details["moved"] = {}
            if held_out.is_reported:
                details["moved"] = scores.moved_rows(before, self.task.headline_metric, self.task.lower_is_better)
        record.keep_details(split, update, details)

    def _task_scores(self, held_out: HeldOut, answers: dict[int, Answer]) -> dict[int, Metrics]:
        def score() -> list[tuple[int, Metrics]]:
            mine = [number for number in held_out.processes.share(held_out.count) if number in answers]
            examples = zip(mine, held_out.splits.examples(held_out.split, mine), strict=True)
            return [(number, self.task.score(_for_users(one), answers[number])) for number, one in examples if one]

        by_row = dict(from_all_processes(held_out.processes, score))
        return {number: by_row[number] for number in answers}

    def _answer(self, held_out: HeldOut) -> dict[int, Answer]:
        """Answer the first rows greedily, on all processes. A row of plain text has no prompt, and is left out."""
        count = min(self._answers_wanted(held_out), held_out.count)
        if not count:
            return {}
        # Writing a few long answers can take longer than scoring a whole split.
        is_glance = held_out.training_update is not None and not held_out.is_reported and not self.task.metric_names

        def answer() -> list[tuple[int, Answer]]:
            answered = []
            for numbers in in_batches(held_out.processes.share(count), ANSWERS_AT_ONCE, f"Answering {held_out.split}"):
                numbered = zip(numbers, held_out.splits.examples(held_out.split, numbers), strict=True)
                examples = {number: example for number, example in numbered if example and example.prompt is not None}
                answers = self.collector.answer_greedily([*examples.values()], BRIEF_TOKENS if is_glance else None)
                warn_of_faults(answers, self.lm.warnings)
                answered += list(zip(examples, (one or Answer("", "", stopped=False) for one in answers), strict=True))
            return answered

        with self.lm.whole():
            by_row = dict(from_all_processes(held_out.processes, answer))
        return {number: by_row[number] for number in sorted(by_row)}

    def _answers_wanted(self, held_out: HeldOut) -> int:
        if self.counts is None:
            return 0
        task = self.task
        wanted = self.counts.val if held_out.split == "val" else self.counts.test
        if self._only_shows(held_out):
            return min(wanted, display.SHOWN_ANSWERS) if held_out.is_reported else 0
        if held_out.needs_every_answer or (task.metric_names and task.scores_all_rows):
            return held_out.count
        if not task.metric_names:
            return min(wanted, display.SHOWN_ANSWERS)
        if wanted < held_out.count and held_out.training_update is None:
            log.info(
                f"The task's metrics are from the first {wanted:,} of {held_out.count:,} rows: see "
                f"model.{held_out.split}_answers."
            )
        return wanted

    def _only_shows(self, held_out: HeldOut) -> bool:
        return held_out.is_before_training and self.counts is not None and not self.counts.scored_before_training


def _for_users(example: Example) -> Example:
    """Take the marks out of a row's texts, since a task may be a user's own. Its `pictures` stay."""
    if not example.pictures:
        return example
    plain = example.plain_prompt and without_marks(example.plain_prompt)
    return replace(example, prompt=prompt_for_users(example.prompt), plain_prompt=plain)

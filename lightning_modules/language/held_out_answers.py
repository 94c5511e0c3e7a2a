"""Greedy answers to held-out prompts, for an algorithm that does not sample in training."""

from contextlib import nullcontext

from litpolicy.errors import require
from litpolicy.lightning_modules.core.means import mean_by_name
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.machine.distributed import all_gather
from litpolicy.runtime.messages import in_batches, log
from litpolicy.runtime.types import Metrics

from .algorithm import LanguageAlgorithm
from .display import SHOWN_ANSWERS

ANSWERS_AT_ONCE = 256
Answered = dict[int, tuple[Example, Answer]]  # by the row's number
Scored = dict[int, tuple[Answer, Metrics]]


class HeldOutAnswers:
    """Answers the first rows of a split, for the task's metrics and to show."""

    def __init__(self, algorithm: LanguageAlgorithm, val_answers: int, test_answers: int) -> None:
        require(min(val_answers, test_answers) >= 0, "model.val_answers and model.test_answers must be at least 0.")
        self.algorithm = algorithm
        algorithm.writes_answers = bool(val_answers or test_answers)
        self._wanted = {"val": val_answers, "test": test_answers}

    def show(self, split: str) -> None:
        """Write only the answers that the report shows."""
        if self._is_in_the_report(split):
            self._answer(split, min(self._wanted[split], SHOWN_ANSWERS))

    def score(self, split: str) -> tuple[Scored, Metrics]:
        """Answer, and return each row's scores and the task's metrics, from all processes."""
        data = self.algorithm.data
        answered = self._answer(split, self._count(split))
        mine = {row: (answer, data.score(example, answer)) for row, (example, answer) in answered.items()}
        shares = all_gather(mine, self.algorithm.trainer.world_size)
        scored = {row: pair for share in shares for row, pair in share.items()}
        if not scored:
            return {}, {}
        metrics = mean_by_name(scores for _, scores in scored.values())
        return scored, metrics | data.review(split, [answer for answer, _ in scored.values()])

    def _count(self, split: str) -> int:
        algorithm = self.algorithm
        data = algorithm.data
        rows = algorithm.evaluated_rows(split)
        wanted = 0 if algorithm.trainer.sanity_checking else self._wanted[split]
        if algorithm.answers_every_row or (data.metric_names and data.scores_all_rows):
            return rows
        if not data.metric_names:
            return min(wanted, SHOWN_ANSWERS)
        if wanted < rows and algorithm.trainer.state.fn != "fit":
            log.info(f"The task's metrics are from the first {wanted:,} of {rows:,} rows: see model.{split}_answers.")
        return wanted

    def _answer(self, split: str, count: int) -> Answered:
        """Answer this process's share of the first rows of a held-out split, and show a few."""
        algorithm = self.algorithm
        mine = range(algorithm.global_rank, min(count, algorithm.evaluated_rows(split)), algorithm.trainer.world_size)
        with algorithm.lm.whole() if mine.stop else nullcontext():
            return self._answer_rows(split, mine)

    def _answer_rows(self, split: str, mine: range) -> Answered:
        algorithm = self.algorithm
        answered: Answered = {}
        for rows in in_batches(mine, ANSWERS_AT_ONCE, f"Answering {split}"):
            numbered = zip(rows, algorithm.data.examples(split, rows), strict=True)
            examples = {row: example for row, example in numbered if example and example.prompt is not None}
            with algorithm.answering_briefly() if self._only_glances_at(split) else nullcontext():
                answers = algorithm.greedy_answers([*examples.values()])
            for (row, example), answer in zip(examples.items(), answers, strict=True):
                answered[row] = example, answer or Answer("", "", stopped=False)
        algorithm.show_answers(split, [pair[0] for pair in answered.values()], [pair[1] for pair in answered.values()])
        return answered

    def _is_in_the_report(self, split: str) -> bool:
        return split == "test" or not self.algorithm.evaluated_rows("test")

    def _only_glances_at(self, split: str) -> bool:
        """Whether a split's answers serve nothing but TensorBoard, during training."""
        algorithm = self.algorithm
        is_training = algorithm.trainer.state.fn == "fit"
        return is_training and not self._is_in_the_report(split) and not algorithm.data.metric_names

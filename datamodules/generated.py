"""`PairData` and `ShapeData`: the user's own rows as `TextData` reads them, or without a path generated ones."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from litpolicy.data.text.paths import Source
from litpolicy.data.text.splits.text_splits import TextSplits
from litpolicy.data.text.stored import Converted, Reading, SourceRows
from litpolicy.errors import require
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.rewards.signature import Reward
from litpolicy.runtime.messages import number
from litpolicy.runtime.types import Json, Metrics
from litpolicy.tasks.outcome import Outcome
from litpolicy.tasks.preferences import complaints
from litpolicy.tasks.shapes import drawing, scoring

from .text import TextData


class PairData(TextData):
    """With a path, the same as TextData. Without one, generated complaints with a better and a worse reply.

    Args:
        generated_pairs: The size of the generated data.
    """

    headline_metric = "quality"

    def __init__(self, generated_pairs: int = 2000, **settings: Any) -> None:
        super().__init__(**settings)
        require(generated_pairs >= 1, "data.generated_pairs must be at least 1.")
        self.generated_pairs = generated_pairs
        self.metric_names = () if self.sources else ("quality",)

    def generate(self) -> Iterable[Json]:
        """Yield the generated pairs."""
        return complaints.pairs(self.generated_pairs, self.seed)

    def score(self, example: Example, answer: Answer) -> Metrics:
        """Measure the true quality of a reply to a generated complaint."""
        return {} if self.sources else {"quality": complaints.quality(answer.final_answer)}

    @property
    def _reads_only_known_columns(self) -> bool:
        return bool(self.sources) and type(self) is PairData


class ShapeData(TextData):
    """With a path, the same as TextData. Without one, drawn pictures of coloured shapes that are to be counted.

    Args:
        generated_pictures: The size of the generated data. Each picture has three questions.
    """

    headline_metric = "accuracy"

    def __init__(self, generated_pictures: int = 400, **settings: Any) -> None:
        super().__init__(**settings)
        require(generated_pictures >= 1, "data.generated_pictures must be at least 1.")
        self.generated_pictures = generated_pictures
        self.metric_names = () if self.sources else scoring.METRICS

    def generate(self) -> Iterable[Json]:
        """Yield the questions about the drawn pictures."""
        return drawing.questions(self.generated_pictures, self.seed)

    def source_rows(self, source: Source | None, reading: Reading) -> SourceRows:
        """Keep the questions about one drawn picture in one split."""
        rows, convert, advise = super().source_rows(source, reading)
        return SourceRows(rows, convert if self.sources else partial(_by_scene, convert), advise)

    def rewards(self) -> list[Reward]:
        """Reward the right count."""
        return [] if self.sources else [scoring.right_count]

    def score(self, example: Example, answer: Answer) -> Metrics:
        """Check a count, and the commonest one of the training rows in its place."""
        if self.sources:
            return {}
        answers = scoring.stated_count(answer.final_answer), _commonest_count(self.text_splits)
        return {
            name: float(one == example.columns["count"]) for name, one in zip(scoring.METRICS, answers, strict=True)
        }

    def headline(self, outcome: Outcome) -> str:
        """Put the accuracy beside that of the commonest answer."""
        blind = outcome.scores.get("majority_accuracy")
        beside = "" if blind is None else f". Always giving the commonest answer has {number(blind)}"
        return super().headline(outcome) + beside

    @property
    def _reads_only_known_columns(self) -> bool:
        return bool(self.sources) and type(self) is ShapeData


def _by_scene(convert: Callable[[Json], Converted], row: Json) -> Converted:
    return replace(convert(row), group=str(row["scene"]))


@lru_cache(1)
def _commonest_count(splits: TextSplits) -> int | None:
    return scoring.commonest_count(splits.all_examples("train"))

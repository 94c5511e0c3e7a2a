"""`PairData`: the user's own preferences, or generated ones."""

from collections.abc import Iterable
from typing import Any

from litpolicy.errors import require
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.types import Json, Metrics
from litpolicy.tasks.preferences import complaints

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

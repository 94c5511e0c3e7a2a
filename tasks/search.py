"""The hook of a task whose result is the best answer that was ever sampled, rather than a policy."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import pandas as pd

from litpolicy.lm.sampling.requests import Answer
from litpolicy.runtime.types import Metrics


class SearchTask(Protocol):
    """Observes a run's finished answers. All its rows have one prompt, so it holds out something other than prompts.

    Attributes:
        symbols: The tokens of the model `scratch`, which starts from nothing, each with its starting odds.
        has_control: Whether the starting weights are to answer as often as the trained ones.
        predicts_alone: Whether `predict` writes `predictions`, in place of the model's answers.
    """

    symbols: Mapping[str, float]
    has_control: bool
    predicts_alone: bool

    def observe(self, split: str, answers: Sequence[Answer]) -> Metrics:
        """Take in the answers of all processes, and return metrics. Those of the starting weights are of `control`."""

    def is_solved(self) -> bool:
        """Whether training has nothing left to find, and is to stop."""

    def baselines(self) -> dict[str, Metrics]:
        """Score the task's baselines on the test split."""

    def predictions(self) -> pd.DataFrame:
        """Make all of `predict`'s table, whose column `row` counts the input's rows from 0."""

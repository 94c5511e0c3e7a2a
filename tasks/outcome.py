"""A run's held-out results, as a task is given them to put into words."""

from dataclasses import dataclass

from litpolicy.runtime.messages import number
from litpolicy.runtime.types import Json, Metrics


@dataclass(frozen=True)
class Outcome:
    """The results on one held-out split.

    Attributes:
        split: `test`, or `val` where the run has no test results.
        scores: The trained policy's metrics.
        before: The same before training. Empty where they were not measured.
        baselines: The metrics of each baseline, by its name.
        results: All of the report's `results`, with whatever else the task found.
    """

    split: str
    scores: Metrics
    before: Metrics
    baselines: dict[str, Metrics]
    results: Json

    @classmethod
    def of(cls, results: Json) -> "Outcome":
        """Take the test results of a report, or else those of validation."""
        split = "test" if results["test"] else "val"
        return cls(split, results[split], results.get(f"{split}_before", {}), results.get("baselines", {}), results)

    def change(self, metric: str, label: str | None = None) -> str:
        """Say how a metric moved, as in `accuracy went from 0.1 before training to 0.8`."""
        label = label or metric.replace("_", " ")
        if metric in self.before:
            return f"{label} went from {number(self.before[metric])} before training to {number(self.scores[metric])}"
        return f"{label} is {number(self.scores[metric])}"

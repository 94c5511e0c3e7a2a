"""A run's held-out results, as a task is given them to put into words."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from litpolicy.runtime.messages import number
from litpolicy.runtime.types import Json, Metrics

SPLIT_NAMES = {"test": "test", "val": "validation"}
ROUNDING = 1e-3  # a relative change that other hardware can explain
CLEAR = 2.0  # standard errors
NOISE_OF_ONE_ROW = 0.3  # as a share of its score, since one row has no standard error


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
        return cls.on("test" if results["test"] else "val", results)

    @classmethod
    def on(cls, split: str, results: Json) -> "Outcome":
        """Take a report's results on one split."""
        return cls(split, results[split], results.get(f"{split}_before", {}), results.get("baselines", {}), results)

    def change(self, metric: str, label: str | None = None) -> str:
        """Say how a metric moved, as in `accuracy went from 0.1 before training to 0.8`."""
        label = label or metric.replace("_", " ")
        if metric in self.before:
            return f"{label} went from {number(self.before[metric])} before training to {number(self.scores[metric])}"
        return f"{label} is {number(self.scores[metric])}"

    def rise(self, metric: str) -> float:
        """Measure how far a metric rose, as a z-score. It is infinite for a change that does not vary over the rows."""
        before, after = self.before[metric], self.scores[metric]
        if math.isclose(before, after, rel_tol=ROUNDING, abs_tol=1e-9):
            return 0.0
        if self.results.get("rows", {}).get(self.split) == 1:
            return (after - before) / (NOISE_OF_ONE_ROW * max(abs(before), abs(after)))
        change = self.results.get("changes", {}).get(self.split, {}).get(metric, {})
        if not change.get("standard_error"):
            return (after - before) * math.inf
        t = (after - before) / change["standard_error"]
        # Few rows give an unsure standard error. This is Wallace's approximation of the z that goes with Student's t.
        freedom = change["rows"] - 1
        return math.copysign(
            (8 * freedom + 1) / (8 * freedom + 3) * math.sqrt(freedom * math.log1p(t * t / freedom)), t
        )

    def has_both(self, metric: str) -> bool:
        """Whether a metric was measured both before and after training."""
        return all(scores.get(metric) is not None for scores in (self.before, self.scores))

    def winning_baseline(self, metric: str, describe: Callable[[Metrics], str]) -> list[str]:
        """Name the `strongest_baseline` if it beat the policy, and then say whether luck can explain that."""
        best = self.strongest_baseline(metric)
        if best is None or self.baselines[best][metric] <= self.scores[metric]:
            return []
        return [
            f"The {best} baseline did better, with {describe(self.baselines[best])}",
            luck(is_clear=self._clearly_wins(best, metric)),
        ]

    def strongest_baseline(self, metric: str) -> str | None:
        """Find the baseline with the highest test score. One that clearly beat the policy goes before a lucky one.

        `results.gains` has the policy's gain over each baseline that counts, with its 95% interval.
        """
        names = self.results.get("gains", {}) if self.split == "test" else {}
        return max(
            names, key=lambda name: (self._clearly_wins(name, metric), self.baselines[name][metric]), default=None
        )

    def _clearly_wins(self, baseline: str, metric: str) -> bool:
        return is_clear_loss(self.results["gains"][baseline]) and self.baselines[baseline][metric] > self.scores[metric]


def is_clear_loss(gain: Json) -> bool:
    """Whether all of the interval of a gain over a baseline is below 0. A stored report has null for no bound."""
    return gain["gain_high"] is not None and gain["gain_high"] < 0


def luck(*, is_clear: bool) -> str:
    """Say whether luck can explain a baseline's lead."""
    return "That gap is more than luck explains" if is_clear else "That gap could be luck"


def decline(results: Json, metrics: Sequence[str], minimised: Collection[str]) -> str | None:
    """Say how the held-out scores fell over training, if they fell by more than chance explains.

    The first of the metrics that has moved decides. It has moved if the splits agree on the direction and one of them
    is a standard error away, or if one split is clearly away and the other not clearly on the other side.
    """
    for metric in metrics:
        outcomes = [Outcome.on(split, results) for split in SPLIT_NAMES]
        outcomes = [outcome for outcome in outcomes if outcome.has_both(metric)]
        gains = [outcome.rise(metric) * (-1 if metric in minimised else 1) for outcome in outcomes]
        gains = [-math.inf if math.isnan(gain) else gain for gain in gains]  # the weights have blown up
        if _shows_a_rise(gains):
            return None
        if _shows_a_rise([-gain for gain in gains]):
            shown = next(outcome for outcome, gain in zip(outcomes, gains, strict=True) if gain < 0)
            return f"on the {SPLIT_NAMES[shown.split]} split, {shown.change(metric)}"
    return None


def _shows_a_rise(gains: list[float]) -> bool:
    lowest, highest = min(gains, default=0), max(gains, default=0)
    return (lowest > 0 and highest > 1) or (lowest > -CLEAR and highest > CLEAR)

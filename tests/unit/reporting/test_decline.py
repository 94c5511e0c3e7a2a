"""Whether a run ended worse than it began."""

import math
import random

import pytest

from litpolicy.tasks.outcome import decline


def results(rows=100, **metrics):
    """Results in which each metric moved by so many standard errors in validation and in the test."""
    found = {"changes": {}}
    for index, split in enumerate(("val", "test")):
        found[f"{split}_before"] = dict.fromkeys(metrics, 1.0)
        found[split] = {name: 1 + moves[index] / 10 for name, moves in metrics.items()}
        found["changes"][split] = {name: {"standard_error": 0.1, "rows": rows} for name in metrics}
    return found


@pytest.mark.parametrize(
    ("accuracy", "loss", "named"),
    [
        ((-3, -3), (-5, -5), "accuracy"),
        ((0, -3), (0, 0), "accuracy"),
        ((-1.5, -0.5), (0, 0), "accuracy"),
        ((0, 0), (9, 9), "loss"),
        ((0, 0), (math.nan, math.nan), "loss"),
        ((3, 3), (3, 3), None),
        ((1, -1.5), (-1, -1), None),
        ((0, 0), (0.001, 0.001), None),
    ],
)
def test_the_first_metric_that_has_moved_decides(accuracy, loss, named):
    said = decline(results(accuracy=accuracy, loss=loss), ["accuracy", "loss"], ["loss"])
    assert (said and said.split()[4]) == named


@pytest.mark.parametrize("rows", [3, 100])
def test_noise_is_seldom_taken_for_a_decline(rows):
    rng = random.Random(0)

    def t():
        return rng.gauss() / (rng.gammavariate((rows - 1) / 2, 2) / (rows - 1)) ** 0.5

    runs = [results(rows, reward=(max(t(), t(), t()), t())) for _ in range(1000)]
    assert sum(decline(run, ["reward"], []) is not None for run in runs) < 70

"""Score held-out preferences beside the rule that the longer answer wins."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from litpolicy.data.text.tokens import Pair
from litpolicy.lightning_modules.language.evaluation.evaluator import Measurement
from litpolicy.lightning_modules.language.evaluation.scores import ScoredRow, Weighing
from litpolicy.runtime.metrics import mean_by_name
from litpolicy.runtime.types import Array, Metrics

MOST_OPPONENTS = 2000  # of a labelled answer. Held-out rows are shuffled, so the first are a sample.
_OF_TWO_ANSWERS = ("accuracy", "margin", "longer_wins", "gain_over_length", "prefers_longer")


class Compared(NamedTuple):
    """One held-out pair, with what `compare` gave for it."""

    pair: Pair
    metrics: Metrics
    targets: int  # of its answers together


def pair_scores(rows: Iterable[list[Compared]]) -> Measurement:
    """Average over the pairs of some rows."""
    by_row = [
        [one.metrics | _beside_length(*np.array([[one.metrics["accuracy"]], [one.pair.longer_wins]])) for one in row]
        for row in rows
    ]
    means = mean_by_name(pair for pairs in by_row for pair in pairs)
    scored = [ScoredRow(mean_by_name(pairs), weight=len(pairs)) for pairs in by_row]
    return Measurement(means, scored, Weighing(tuple(means), by_prompt=True))


def labelled_scores(rows: Iterable[list[Compared]]) -> Measurement:
    """Average over labelled answers, so that each label counts for half however rare it is.

    Each answer is compared with those of the other label, so the accuracy is the area under the ROC curve.
    """
    rows = list(rows)
    answers = [one for row in rows for one in row]
    is_good = np.array([bool(one.pair.chosen) for one in answers])
    rewards = np.array([one.metrics["chosen_reward" if one.pair.chosen else "rejected_reward"] for one in answers])
    lengths = np.array([one.targets for one in answers])
    metrics = [dict(one.metrics) for one in answers]
    for own, sign in ((is_good, 1), (~is_good, -1)):
        others = np.flatnonzero(~own)[:MOST_OPPONENTS]
        for index in np.flatnonzero(own) if len(others) else ():
            margins = sign * (rewards[index] - rewards[others])
            accuracy = (np.sign(margins) + 1) / 2
            longer_wins = (np.sign(sign * (lengths[index] - lengths[others])) + 1) / 2
            metrics[index] |= {"accuracy": float(accuracy.mean()), "margin": float(margins.mean())}
            metrics[index] |= _beside_length(accuracy, longer_wins)

    weights = 1 / np.where(is_good, is_good.sum(), (~is_good).sum())
    table = pd.DataFrame(metrics)
    means = table.mul(weights, axis=0).sum() / table.notna().mul(weights, axis=0).sum()
    if not np.isfinite(rewards).all():  # pandas skips NaN, which would hide weights that have blown up
        means[:] = np.nan
    for own_metrics in metrics:  # the whole split has one, so the rows cannot tell its standard error
        del own_metrics["kl"]
    ends = np.cumsum([len(row) for row in rows])
    spans = [slice(end - len(row), end) for row, end in zip(rows, ends, strict=True)]
    scored = [ScoredRow(mean_by_name(metrics[span]), weight=float(weights[span].sum())) for span in spans]
    weighing = Weighing(tuple(means.index), by_prompt=True, of_two_rows=_OF_TWO_ANSWERS)
    return Measurement({str(name): float(mean) for name, mean in means.items()}, scored, weighing)


def _beside_length(accuracy: Array, longer_wins: Array) -> Metrics:
    """Compare the verdicts on some pairs with the rule that the longer answer wins. Equal lengths have no longer."""
    metrics = {"longer_wins": float(longer_wins.mean()), "gain_over_length": float((accuracy - longer_wins).mean())}
    differ = longer_wins != 0.5
    if differ.any():
        metrics["prefers_longer"] = float(np.where(longer_wins == 1, accuracy, 1 - accuracy)[differ].mean())
    return metrics

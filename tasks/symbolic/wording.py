"""Put the fit of the best expression into words."""

import math

from litpolicy.runtime.types import Json
from litpolicy.tasks.outcome import Outcome

from .fitting import EXACT

HEADLINE_METRIC = "best_r2"
MAX_HEADLINE = 80  # characters of a formula
RIVALS = {"linear_fit": "for a linear fit", "no_training": "for as many samples without training"}


def headline(outcome: Outcome) -> str | None:
    """Say how well the best expression fits. Return None if the results hold no R²."""
    if HEADLINE_METRIC not in outcome.scores:
        return None
    return outcome.change(HEADLINE_METRIC, "the best expression's R²")


def search_headline(outcome: Outcome, target: str, best: Json) -> str:
    """State a search's most accurate formula, and how it stands beside the baselines."""
    formula = f"{target} = {best['formula']}" if len(best["formula"]) <= MAX_HEADLINE else "the most accurate formula"
    rivals = [f"{_r2(scores[HEADLINE_METRIC])} {RIVALS[name]}" for name, scores in outcome.baselines.items()]
    against = f", against {' and '.join(rivals)}" if rivals else ""
    return f"{formula} has an R² of {_r2(outcome.scores[HEADLINE_METRIC])}{against}"


def front_lines(entries: list[Json], target: str, samples: int, split: str) -> list[str]:
    """List the front, smallest first, with each formula's R² on a held-out split."""
    lines = [f"The front of {samples:,} samples, with each formula's size and {split} R²:"]
    for entry in reversed(entries):
        lines.append(f"Size {entry['size']}, R² {_r2(entry.get(f'{split}_r2'))}: {target} = {entry['formula']}")
    return lines


def _r2(value: float | None) -> str:
    """Write an R² with two digits of what it lacks, so that 0.99999 does not pass for 1."""
    if value is None:
        return "undefined"
    if value >= EXACT:
        return "1"
    return f"{value:.{max(3, 1 - math.floor(math.log10(1 - value)))}f}"

"""Put the fit of the best expression into words."""

from litpolicy.tasks.outcome import Outcome

HEADLINE_METRIC = "best_r2"


def headline(outcome: Outcome) -> str | None:
    """Say how well the best expression fits. Return None if the results hold no R²."""
    if HEADLINE_METRIC not in outcome.scores:
        return None
    return outcome.change(HEADLINE_METRIC, "the best expression's R²")

"""A result on held-out pairs, in words."""

from litpolicy.tasks.outcome import Outcome

CLEAR_LEANING = 0.75  # of the pairs, in which a model must side with length before that says anything


def pair_headline(outcome: Outcome) -> str | None:
    """Finish "On the test split, …", if the result is one on pairs."""
    scores = outcome.scores
    if "longer_wins" not in scores:
        return None
    error = _error(outcome, "accuracy")
    spread = "" if error is None else f" ± {100 * error:.1f}"
    return (
        f"the better answer is preferred in {scores['accuracy']:.1%}{spread} of the pairs, and the rule that the "
        f"longer answer wins is right in {scores['longer_wins']:.1%}"
    )


def pair_remarks(outcome: Outcome) -> list[str]:
    """Say how to read the metrics of pairs, if there are any."""
    if "longer_wins" not in outcome.scores:
        return []
    unpaired = (
        "Each desirable answer makes a pair with each undesirable one, whatever their prompts, so accuracy is the area "
        "under the ROC curve. In the loss, each label counts for half."
    )
    return [
        *([unpaired] if "kl" in outcome.scores else []),
        "longer_wins is the accuracy of always taking the longer answer, and gain_over_length is the model's lead over "
        "that. Pairs with the same prompt count as one draw in each standard error.",
    ]


def length_warning(outcome: Outcome) -> str | None:
    """Warn of a model that mostly sides with the longer or the shorter answer, and is not clearly better than that."""
    scores = outcome.scores
    if "prefers_longer" not in scores:
        return None
    is_longer = scores["prefers_longer"] >= 0.5
    leaning = scores["prefers_longer"] if is_longer else 1 - scores["prefers_longer"]
    rule = scores["longer_wins"] if is_longer else 1 - scores["longer_wins"]
    error = _error(outcome, "gain_over_length" if is_longer else "accuracy") or 0.0
    if leaning < CLEAR_LEANING or scores["accuracy"] - rule > 2 * error:
        return None
    return (
        f"The model may have learnt little but length: it prefers the {'longer' if is_longer else 'shorter'} answer in "
        f"{leaning:.0%} of the {outcome.split} pairs, and its accuracy of {scores['accuracy']:.1%} is not clearly "
        f"above that rule's {rule:.1%}. Add pairs whose answers are of like length."
    )


def _error(outcome: Outcome, name: str) -> float | None:
    error: float | None = outcome.results.get("standard_errors", {}).get(outcome.split, {}).get(name)
    return error

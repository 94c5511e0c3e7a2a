"""A run's result in one sentence."""

from typing import Any

# The first of these that a run has is what it was for.
MEASURES = ("execution_accuracy", "best_r2", "direction_accuracy", "reward", "loss")


def number(value: float | None) -> str:
    """Four significant digits, without an exponent for ordinary sizes."""
    if value is None:
        return ""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def headline(results: dict[str, Any]) -> str:
    """Of the test split, or else of validation, which also chose the weights."""
    split = "test" if results["test"] else "val"
    scores = results[split]
    before = results.get(f"{split}_before", {})
    baselines = results.get("baselines", {})
    where = "On the test split" if split == "test" else "On the validation split, which also chose the weights"
    if not scores:
        return "Nothing was held out, so this run does not show whether the policy is any good."
    if "total_return" in scores:
        sentence = (
            f"{where}, the policy returned {scores['total_return']:+,.1%} after fees in {scores['trades']:,.0f} trades"
        )
        if scores["total_return"] > 100:
            sentence = f"{where}, the policy's log return was {number(scores['log_return'])} after fees"
        verdicts = {"edge": ": more than luck explains.", "no edge": ": no edge is shown, so do not trade on it."}
        return sentence + verdicts.get(results.get("verdict", ""), ".")
    for name, what in (("return", "mean return is"), ("estimated_return", "discounted return is estimated at")):
        if name in scores:
            log = f", against {number(baselines['behaviour'][name])} for the log's own" if baselines else ""
            return f"{where}, the policy's {what} {number(scores[name])}{log}."
    name = next((name for name in MEASURES if name in scores), next(iter(scores)))
    change = f"went from {number(before[name])} before training to" if name in before else "is"
    what = "the best expression's R²" if name == "best_r2" else name.replace("_", " ")
    return f"{where}, {what} {change} {number(scores[name])}."

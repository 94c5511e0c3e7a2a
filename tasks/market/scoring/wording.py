"""Put a backtest's results into words."""

from litpolicy.errors import listing
from litpolicy.runtime.messages import counted, number
from litpolicy.runtime.types import Metrics
from litpolicy.tasks.outcome import Outcome

LOWER_IS_BETTER = ("max_drawdown", "fees")
COMPARED_METRICS = ("total_return", "log_return", "sharpe", "sortino", "max_drawdown", "trades", "hit_rate", "fees")
LARGEST_PERCENTAGE = 100  # a return of more than 10,000% is easier to read as a logarithm
SHOWN_INPUTS = 8
_DOUBTS = {
    "luck": "",
    "few trades": " There are too few trades to tell.",
    "flat bars": " The return rests on flat bars, which count as Up.",
    "one side": " Taking the same sides at other moments would have done as well, as it does when the price drifts.",
}
_VERDICTS = {"edge": ": more than luck explains", "no edge": ": no edge is shown, so do not trade on it"}


def headline(outcome: Outcome, assumed_ask: float | None) -> str | None:
    """Say what the policy returned, and whether that is more than luck. Return None without a backtest."""
    scores = outcome.scores
    if "total_return" not in scores:
        return None
    result = f"the policy {_returned(scores)}"
    if outcome.results.get("takes_default_action") and not scores["trades"]:
        result = "the policy stayed out, since validation showed no gain"
    if outcome.split == "test":
        result += _verdict(outcome)
        logistic = outcome.baselines.get("logistic")
        if logistic and logistic["trades"] and logistic["log_return"] > scores["log_return"]:
            result = f"the logistic baseline did better, and {_returned(logistic)}; {result}"
    if assumed_ask is None:
        return result
    return f"with bets on up or down at an assumed ask of {assumed_ask:g} (not by holding the asset), {result}"


def _verdict(outcome: Outcome) -> str:
    suspects = outcome.results.get("suspects")
    if suspects:
        return f": check for leaks, because {listing(suspects, 4)} may know the future"
    return _VERDICTS.get(outcome.results.get("verdict", ""), "")


def _returned(scores: Metrics) -> str:
    result = f"returned {scores['total_return']:+,.1%} after fees in {scores['trades']:,.0f} trades"
    if scores["total_return"] > LARGEST_PERCENTAGE:
        result = f"had a log return of {number(scores['log_return'])} after fees"
    if scores["log_return"] > 0 and "break_even_ask" in scores:
        result += f" (the gain is gone at an ask of {scores['break_even_ask']:.3f})"
    return result


def remarks(outcome: Outcome) -> list[str]:
    """State the test's verdict with the interval that it rests on, and the inputs that the policy uses."""
    results = outcome.results
    if outcome.split != "test" or "verdict" not in results:
        return []
    low = outcome.scores["log_return_low"]
    high = outcome.scores["log_return_high"]
    interval = f"95% interval of the test log return: {low:.3g} to {high:.3g}"
    lines = [f"Verdict: {results['verdict']} ({interval}).{_DOUBTS.get(results.get('doubt') or 'luck', '')}"]
    lines += [
        f"'{name}' may know the future: {reason}. If it is known in time, add it to data.trusted_columns."
        for name, reason in results.get("suspects", {}).items()
    ]
    if results.get("is_withheld") and not results.get("takes_default_action"):
        lines.append("The export stays out. With data.evidence_level set to null, it would trade as tested.")
    return [*lines, _inputs(results.get("inputs", {}))]


def _inputs(shares: Metrics) -> str:
    if not shares:
        return "The policy uses no input."
    largest = ", ".join(f"{name} {share:.0%}" for name, share in list(shares.items())[:SHOWN_INPUTS])
    return f"The policy uses {counted(len(shares), 'input')}. The largest shares of its first layer: {largest}."

"""Put a backtest's results into words."""

import math
from collections.abc import Callable

from litpolicy.errors import listing
from litpolicy.runtime.messages import counted, number, percentage
from litpolicy.runtime.types import Metrics
from litpolicy.tasks.outcome import Outcome

LOWER_IS_BETTER = ("max_drawdown", "fees")
COMPARED_METRICS = ("total_return", "log_return", "sharpe", "sortino", "max_drawdown", "trades", "hit_rate", "fees")
PERCENT_METRICS = ("total_return", "max_drawdown", "hit_rate", "fees")
LARGEST_PERCENTAGE = 100  # a return of more than 10,000% is easier to read as a logarithm
SHOWN_INPUTS = 8
_DOUBTS = {
    "luck": "",
    "few trades": " There are too few trades to tell.",
    "flat bars": " The return rests on flat bars, which count as Up.",
    "one side": " Taking the same sides at other moments would have done as well, as it does when the price drifts.",
}
_VERDICTS = {"edge": "That return is more than luck explains", "no edge": "No edge is shown, so do not trade on it"}


def headline(outcome: Outcome, assumed_ask: float | None) -> str | None:
    """Say what the policy made, whether that is an edge, and whether a baseline beat it. None without a backtest."""
    if "total_return" not in outcome.scores:
        return None
    sentences = backtest_sentences(outcome, _result)
    if assumed_ask is not None:
        sentences.append(
            f"Returns are those of bets on up or down at an assumed ask of {assumed_ask:g}, not of holding the asset"
        )
    return ". ".join(sentences)


def backtest_sentences(outcome: Outcome, describe: Callable[[Metrics], str]) -> list[str]:
    """Write a headline's sentences on the policy's result, its verdict, and any baseline that beat it."""
    sentences = [f"the policy made {describe(outcome.scores)}"]
    if outcome.results.get("takes_default_action") and not outcome.scores["trades"]:
        sentences = ["the policy stayed out, since validation showed no gain"]
    if outcome.split == "test":
        sentences += [*_verdict(outcome), *outcome.winning_baseline("log_return", describe)]
    return sentences


def _verdict(outcome: Outcome) -> list[str]:
    results = outcome.results
    if results.get("suspects"):
        return [
            f"Before you trust that, check for leaks, because {listing(results['suspects'], 4)} may know the future"
        ]
    return [_VERDICTS[results["verdict"]]] if results.get("verdict") in _VERDICTS else []


def _result(scores: Metrics) -> str:
    """Describe a backtest, as in `+4.2% after fees in 310 trades`."""
    result = net_result(scores, "fees")
    if scores["log_return"] > 0 and "break_even_ask" in scores:
        result += f" (the gain is gone at an ask of {scores['break_even_ask']:.3f})"
    return result


def net_result(scores: Metrics, costs: str) -> str:
    """Give a backtest's return after its `costs`, which is the task's word for them, and its trades."""
    if not scores["trades"]:
        return "no trades"
    if scores["total_return"] > LARGEST_PERCENTAGE:
        return f"a log return of {number(scores['log_return'])} after {costs}"
    return f"{_signed(scores['total_return'])} after {costs} in {counted(round(scores['trades']), 'trade')}"


def _signed(share: float) -> str:
    return f"+{percentage(share)}" if share > 0 else percentage(share)


def as_returns(*log_returns: float) -> list[str]:
    """Format log returns as percentages, unless one of them is too large for that."""
    if max(log_returns) > math.log1p(LARGEST_PERCENTAGE):
        return [f"{value:.3g} in log return" for value in log_returns]
    return [_signed(math.expm1(value)) for value in log_returns]


def remarks(outcome: Outcome) -> list[str]:
    """State the test's verdict and the gap to the strongest baseline, with their intervals, and the inputs in use."""
    results = outcome.results
    if outcome.split != "test" or "verdict" not in results:
        return []
    low, high = as_returns(outcome.scores["log_return_low"], outcome.scores["log_return_high"])
    interval = f"95% interval of the test return: {low} to {high}"
    lines = [f"Verdict: {results['verdict']} ({interval}).{_DOUBTS.get(results.get('doubt') or 'luck', '')}"]
    rival = outcome.strongest_baseline("log_return")
    if rival is not None:
        gain, low, high = as_returns(*(results["gains"][rival][name] for name in ("gain", "gain_low", "gain_high")))
        lines.append(
            f"The policy's final equity differs from that of {rival} by {gain} (95% interval {low} to {high})."
        )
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
    return f"The first layer's weights rest on {counted(len(shares), 'input')}. The largest shares: {largest}."

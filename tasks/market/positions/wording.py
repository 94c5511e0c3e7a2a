"""Put a backtest of positions into words."""

import math

from litpolicy.runtime.messages import number
from litpolicy.runtime.types import Metrics
from litpolicy.tasks.market.scoring import wording
from litpolicy.tasks.outcome import Outcome

LOWER_IS_BETTER = (*wording.LOWER_IS_BETTER, "turnover")
COMPARED_METRICS = ("total_return", "gross_return", "sharpe", "max_drawdown", "trades", "turnover", "break_even_bps")
PERCENT_METRICS = (*wording.PERCENT_METRICS, "gross_return")


def headline(outcome: Outcome, cost_bps: float) -> str | None:
    """Say what the policy made, whether that is an edge, and whether a baseline beat it. None without a backtest."""
    scores = outcome.scores
    if "total_return" not in scores:
        return None
    sentences = wording.backtest_sentences(outcome, _result)
    if scores["break_even_bps"] > 0:
        sentences.append(
            f"What the policy gained before costs is gone at a cost of {scores['break_even_bps']:,.1f} basis points, "
            f"where {cost_bps:g} were charged"
        )
    return ". ".join(sentences)


def _result(scores: Metrics) -> str:
    return wording.net_result(scores, "costs")


def remarks(outcome: Outcome) -> list[str]:
    """Say what the costs did, and then all that is said of a market's test."""
    scores = outcome.scores
    if not scores.get("trades") or not math.isfinite(scores["gross_return"]):
        return wording.remarks(outcome)
    gross, net = wording.as_returns(math.log1p(max(scores["gross_return"], -1 + 1e-9)), scores["log_return"])
    costs = (
        f"The policy made {gross} before costs, and {net} after them. It bought and sold "
        f"{number(scores['turnover'])} times its equity, which is its turnover."
    )
    return [costs, *wording.remarks(outcome)]

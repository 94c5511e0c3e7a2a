"""Put a market's calendar and a backtest's results into words."""

from litpolicy.runtime.messages import counted, number
from litpolicy.tasks.outcome import Outcome

from .market import Market

LOWER_IS_BETTER = ("max_drawdown", "fees")
COMPARED_METRICS = ("total_return", "log_return", "sharpe", "sortino", "max_drawdown", "trades", "hit_rate", "fees")
LARGEST_PERCENTAGE = 100  # a return of more than 10,000% is easier to read as a logarithm
_VERDICTS = {"edge": ": more than luck explains", "no edge": ": no edge is shown, so do not trade on it"}


def calendar(market: Market) -> str:
    """Say whether the market closes, how many gaps its table has, and what its ratios are annualised by."""
    hours = "closes regularly" if market.closures else "no regular closures"
    gaps = counted(int(market.after_gap.sum()), "gap")
    return f"{hours}; {gaps}; {market.periods_per_year:,.0f} markets a year"


def headline(outcome: Outcome) -> str | None:
    """Say what the policy returned, and whether that is more than luck. Return None without a backtest."""
    scores = outcome.scores
    if "total_return" not in scores:
        return None
    if scores["total_return"] > LARGEST_PERCENTAGE:
        result = f"the policy's log return was {number(scores['log_return'])} after fees"
    else:
        result = f"the policy returned {scores['total_return']:+,.1%} after fees in {scores['trades']:,.0f} trades"
    return result + _VERDICTS.get(outcome.results.get("verdict", ""), "")


def remarks(outcome: Outcome) -> list[str]:
    """State the test's verdict, with the interval that it rests on."""
    if outcome.split != "test" or "verdict" not in outcome.results:
        return []
    low = outcome.scores["log_return_low"]
    high = outcome.scores["log_return_high"]
    return [f"Verdict: {outcome.results['verdict']} (95% interval of the test log return: {low:.3g} to {high:.3g})"]

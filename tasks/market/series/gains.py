"""Test the gap between a policy's backtest and those of its baselines."""

from litpolicy.runtime.types import Metrics

from .backtest import Backtest
from .verdict import bootstrap_interval


def gains(backtests: dict[str, Backtest], seed: int) -> dict[str, Metrics]:
    """Give the log return of `policy` less that of each other trader, with its 95% interval.

    All must cover the same periods. Their differences are resampled, so that luck which both had cancels out.
    """
    policy = backtests["policy"]
    found = {}
    for name, baseline in backtests.items():
        if name != "policy":
            gaps = policy.log_returns - baseline.log_returns
            low, high = bootstrap_interval(gaps, seed)
            found[name] = {"gain": float(gaps.sum()), "gain_low": low, "gain_high": high}
    return found

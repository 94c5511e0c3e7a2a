"""Judge whether a backtest shows more than luck, flat bars or a drifting price."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Array

from .backtest import Backtest

MIN_TRADES = 30  # a bootstrap of fewer trades cannot show the losses that did not happen to occur
RESAMPLES = 2000
FEW_ROWS = 1000  # with fewer, even a hit rate of 56% usually goes unnoticed


@dataclass(frozen=True)
class Verdict:
    """Whether a policy has an edge.

    Attributes:
        doubt: The first test that it fails: `luck`, `leak`, `few trades`, `flat bars` or `one side`. None for an edge.
        interval: The 95% interval of its log return.
    """

    doubt: str | None
    interval: tuple[float, float]

    @property
    def word(self) -> str:
        """`edge`, `no edge` or `check for leaks`."""
        return {None: "edge", "leak": "check for leaks"}.get(self.doubt, "no edge")


def verdict(result: Backtest, seed: int, *, may_leak: bool = False) -> Verdict:
    """Require a return above zero that no leak explains, also without flat bars and beyond a constant side's."""
    interval = bootstrap_interval(result.log_returns, seed)
    doubt = None
    if interval[0] <= 0:
        doubt = "luck"
    elif may_leak:
        doubt = "leak"
    elif result.bets < MIN_TRADES:
        doubt = "few trades"
    elif bootstrap_interval(result.decided_returns, seed)[0] <= 0:
        doubt = "flat bars"
    elif bootstrap_interval(result.timing, seed)[0] <= 1e-9:
        doubt = "one side"
    return Verdict(doubt, interval)


def bootstrap_interval(log_returns: Array, seed: int) -> tuple[float, float]:
    """Estimate a 95% interval of the total log return, by the circular block bootstrap with blocks of √n periods."""
    count = len(log_returns)
    length = max(1, round(math.sqrt(count)))
    blocks = math.ceil(count / length)
    wrapped = np.concatenate([log_returns, log_returns[:length]])
    running = np.concatenate([[0.0], np.cumsum(wrapped)])
    block_sums = running[length : length + count] - running[:count]
    draws = np.random.default_rng(seed).integers(count, size=(RESAMPLES, blocks))
    totals = block_sums[draws].sum(axis=1) * count / (blocks * length)
    low, high = np.quantile(totals, [0.025, 0.975])
    return float(low), float(high)


def t_statistic(result: Backtest) -> float:
    """Measure in standard errors how far the return lies above that of staying out, flat bars aside."""
    returns = result.decided_returns
    if result.bets < MIN_TRADES or not returns.any():
        return 0.0
    return float(returns.sum() / math.sqrt(np.square(returns).sum()))


def is_convincing(t: float, level: float, settings_tried: int, rows: int, warnings: Warnings) -> bool:
    """Whether a validation's t statistic is more than luck would give the best of some settings."""
    if rows < FEW_ROWS:
        warnings.add(
            f"{rows:,} validation rows are too few to show any but a very large edge, so the policy will probably stay "
            "out. Add rows, or set data.evidence_level to null."
        )
    return t >= required_t(level, settings_tried)


def required_t(level: float, settings_tried: int) -> float:
    """Return the t that luck gives any of several settings with a chance of at most `level` (Bonferroni)."""
    return NormalDist().inv_cdf(1 - level / settings_tried)

"""The gap between a policy and its baselines, and the headline's words for it."""

import numpy as np
import pandas as pd
import pytest

from litpolicy.runtime.messages import percentage
from litpolicy.tasks.market.scoring import wording
from litpolicy.tasks.market.series.backtest import Backtest
from litpolicy.tasks.market.series.gains import gains
from litpolicy.tasks.market.series.verdict import verdict
from litpolicy.tasks.outcome import Outcome


def backtest(returns):
    trades = pd.DataFrame({"won": returns > 0, "fee": 0.0})[returns != 0]
    return Backtest(np.arange(len(returns)), returns, returns, returns, trades, 365.0)


def outcome(**returns):
    backtests = {name: backtest(values) for name, values in returns.items()}
    scores = {name: result.metrics for name, result in backtests.items()}
    found = verdict(backtests["policy"], 0)
    test = scores.pop("policy") | dict(zip(("log_return_low", "log_return_high"), found.interval, strict=True))
    return Outcome.of({"test": test, "baselines": scores, "gains": gains(backtests, 0), "verdict": found.word})


def noise(seed, mean=0.0):
    values = np.random.default_rng(seed).normal(0, 0.01, 900)
    return values - values.mean() + mean


def test_luck_that_both_traders_had_cancels_out():
    found = gains({"policy": backtest(noise(0)), "same": backtest(noise(0) + noise(1, 0.001) / 20)}, 0)["same"]
    assert found["gain_low"] < found["gain"] == pytest.approx(-0.045)
    assert found["gain_high"] < 0


def test_traders_of_equal_worth_are_seldom_told_apart():
    rng = np.random.default_rng(0)
    pairs = [{name: backtest(rng.normal(0.001, 0.01, 400)) for name in ("policy", "rival")} for _ in range(200)]
    assert 1 <= sum(gains(pair, 0)["rival"]["gain_high"] < 0 for pair in pairs) <= 14


def test_an_edge_and_a_gap_that_could_be_luck_get_a_sentence_each():
    result = outcome(policy=noise(0, 0.001), logistic=noise(1, 0.0011))
    assert wording.headline(result, None).split(". ") == [
        "the policy made +146.0% after fees in 900 trades",
        "That return is more than luck explains",
        "The logistic baseline did better, with +169.1% after fees in 900 trades",
        "That gap could be luck",
    ]
    assert "differs from that of logistic by -8.6% (95% interval -" in wording.remarks(result)[1]


def test_a_baseline_that_clearly_won_is_named_before_a_lucky_one():
    result = outcome(policy=noise(0, -0.001), stay_out=np.zeros(900), random=10 * noise(1, 0.00001))
    assert result.baselines["random"]["log_return"] > 0
    assert wording.headline(result, None).endswith(
        "The stay_out baseline did better, with no trades. That gap is more than luck explains"
    )


def test_a_tie_names_no_baseline_and_a_huge_return_is_a_logarithm():
    assert "baseline" not in wording.headline(outcome(policy=np.zeros(900), stay_out=np.zeros(900)), None)
    huge = outcome(policy=noise(0, 1.0), stay_out=np.zeros(900))
    assert "a log return of 900" in wording.headline(huge, None)
    assert "by 900 in log return" in wording.remarks(huge)[1]


def test_a_percentage_keeps_the_digits_of_a_small_share():
    shares = (0.1234, -0.00042, -0.0, 12.5, None)
    assert [percentage(share) for share in shares] == ["12.3%", "-0.042%", "0%", "1,250%", ""]

"""The figures that a run of rollouts is watched by."""

import itertools

import numpy as np
import pytest

from litpolicy.lm.sampling.requests import Answer
from litpolicy.rollouts.monitoring import health
from litpolicy.rollouts.monitoring.metrics import pass_at
from litpolicy.rollouts.rewards.runner import RewardResult
from litpolicy.rollouts.samples import Sample


@pytest.mark.parametrize(("sampled", "passed"), [(6, 0), (6, 1), (6, 4), (5, 5)])
def test_pass_at_k_is_the_share_of_all_subsets_that_hold_a_pass(sampled, passed):
    for k in range(1, sampled + 1):
        subsets = list(itertools.combinations(range(sampled), k))
        assert pass_at(k, sampled, passed) == pytest.approx(np.mean([min(subset) < passed for subset in subsets]))


@pytest.mark.parametrize(("nats", "has_collapsed"), [(0.4, False), (0.1, True)])
def test_long_answers_that_vary_in_a_few_tokens_have_not_collapsed(nats, has_collapsed):
    answer = Answer("", "", stopped=True, entropy=nats)
    group = [Sample([], [0.0] * 70, answer, RewardResult(total)) for total in (0, 1)]
    watch = health.Health()
    for _ in range(health.WINDOW):
        found = watch.warnings([group], 1, can_stop=True)
    assert found == [health.COLLAPSED] * has_collapsed

"""Choosing among policies by held-out episodes, and the baseline that they are compared with."""

import numpy as np
import pytest

from litpolicy.data.decisions import Spaces
from litpolicy.tasks.transitions.estimation import fqe
from litpolicy.tasks.transitions.estimation.comparison import PolicyComparison, best_supported
from litpolicy.tasks.transitions.estimation.episodes import LoggedEpisodes
from litpolicy.tasks.transitions.estimation.estimates import Assessment, Interval
from litpolicy.tasks.transitions.estimation.q_iteration import FittedQIteration

GAMMA = 0.5
DISCRETE = Spaces(["saved", "idle"], ["spend", "save"])
CONTINUOUS = Spaces(["saved", "idle"], ["save"], [0.0], [1.0])


def savings(spaces, seed, rows=6000):
    """Saving costs 1 now, and pays 4 a step later. Always saving a share s is worth 2s from an empty start."""
    random = np.random.default_rng(seed)
    action = random.integers(2, size=rows) if spaces.discrete else random.random((rows, 1), np.float32)
    first = np.arange(rows) % 10 == 0
    saved = np.where(first, 0, np.roll(action.ravel(), 1))
    state, following = (np.c_[part, random.normal(size=rows)].astype(np.float32) for part in (saved, action.ravel()))
    reward = 4 * saved - action.ravel() + random.normal(size=rows) / 2
    return LoggedEpisodes(state, action, reward, following, np.zeros(rows, bool), first)


@pytest.mark.parametrize(("spaces", "shares"), [(DISCRETE, (0, 1)), (CONTINUOUS, (0.2, 0.9, 0.5))])
def test_policies_that_share_a_network_each_get_their_own_return(monkeypatch, spaces, shares):
    monkeypatch.setattr(fqe, "UPDATES", 600)
    shape = (-1,) if spaces.discrete else (-1, 1)
    policies = [lambda x, mask, share=share: np.full(len(x), share).reshape(shape) for share in shares]
    found = PolicyComparison(savings(spaces, 0), savings(spaces, 1), spaces, GAMMA, seed=0).assess(policies)
    assert [one.estimate.value for one in found] == pytest.approx([2 * share for share in shares], abs=0.15)
    assert found[0].logged == pytest.approx(1, abs=0.1)
    assert best_supported(found) == 1


def gains(*each):
    return [Assessment(None, 0, Interval(gain, gain - margin, gain + margin), rows, 0) for gain, margin, rows in each]


@pytest.mark.parametrize(
    ("found", "chosen"),
    [
        (gains((1.0, 0.2, 900), (1.2, 0.3, 500)), 1),
        (gains((1.0, 0.2, 900), (1.2, 1.0, 100)), 0),  # its lead is less than its error allows for
        (gains((1.0, 0.2, 900), (5.0, 0.2, 10)), 0),  # the log hardly ever does as it does
        (gains((0.1, 0.3, 900), (0.8, 1.5, 500)), 0),  # the log cannot tell
        (gains((-2.0, 0.3, 900), (0.2, 0.5, 500)), 1),
        (gains((-1.0, 9.0, 3), (4.0, 9.0, 5)), 0),
    ],
)
def test_the_choice_allows_for_the_error_of_each_gain(found, chosen):
    assert best_supported(found) == chosen


@pytest.mark.parametrize("spaces", [DISCRETE, CONTINUOUS])
def test_fitted_q_iteration_looks_ahead_and_without_a_discount_does_not(spaces):
    log = savings(spaces, 0, rows=2000)
    assert FittedQIteration(log, spaces, GAMMA, seed=0)(log.observation).mean() > 0.8
    assert FittedQIteration(log, spaces, 0, seed=0)(log.observation).mean() < 0.2


def test_fitted_q_iteration_takes_no_action_that_is_forbidden_or_was_never_logged():
    log = savings(DISCRETE, 0, rows=500)
    log.reward[:] -= 10
    policy = FittedQIteration(log, DISCRETE._replace(actions=["spend", "save", "borrow"]), GAMMA, seed=0)
    masks = np.array([[1, 1, 1], [1, 0, 1], [0, 0, 1]], bool)
    assert policy(log.observation[:3], masks).tolist() == [1, 0, 2]


def test_fitted_q_iteration_learns_from_a_large_observation_and_among_many_actions():
    random = np.random.default_rng(0)
    hidden, action = random.normal(size=(6000, 1)), random.integers(300, size=6000)
    reward, ends = hidden[:, 0] * (action - 150), np.ones(6000, bool)
    log = LoggedEpisodes(hidden, action, reward, hidden, ends, ends)
    many = FittedQIteration(log, Spaces(["x"], list(map(str, range(300)))), 0, seed=0)
    assert many(np.array([[-1.0], [1.0]])).tolist() == pytest.approx([0, 299], abs=10)
    wide = hidden[:2000] + random.normal(size=(2000, 300))
    log = LoggedEpisodes(
        wide, action[:2000] % 2, hidden[:2000, 0] * (action[:2000] % 2), wide, ends[:2000], ends[:2000]
    )
    assert (FittedQIteration(log, DISCRETE, 0, seed=0)(wide) == (hidden[:2000, 0] > 0)).mean() > 0.9

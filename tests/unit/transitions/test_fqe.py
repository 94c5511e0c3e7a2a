"""Fitted Q evaluation against returns that are known exactly."""

import numpy as np
import pytest
import torch
from scipy import stats

from litpolicy.data.decisions import Spaces
from litpolicy.datamodules import TransitionData
from litpolicy.tasks.transitions.estimation import fqe
from litpolicy.tasks.transitions.estimation.episodes import FittedQEvaluation, LoggedEpisodes
from litpolicy.tasks.transitions.estimation.fqe import FittedQ, FQEInputs
from support.tables.logs import episodes, table

STATES, GAMMA = 5, 0.9


def test_the_estimate_matches_the_exact_value_of_a_small_mdp(monkeypatch):
    monkeypatch.setattr(fqe, "UPDATES", 900)
    rng = np.random.default_rng(0)
    moves = rng.dirichlet(np.ones(STATES + 1), (STATES, 2))  # the last state is terminal
    moves[..., -1] *= 0.3
    moves /= moves.sum(-1, keepdims=True)
    rewards, rows, state, age = rng.uniform(0, 2, (STATES, 2)), [], 0, 0
    for _ in range(30_000):
        action, age = rng.integers(2), age + 1
        after = rng.choice(STATES + 1, p=moves[state, action])
        rows.append(
            (state, action, after, after == STATES, age == 8)
        )  # a timeout every 8 steps must not count as an end
        state, age = (0, 0) if any(rows[-1][3:]) else (after, age)
    state, action, after, terminal, timeout = np.array(rows).T
    one_hot = np.eye(STATES + 1)
    content = {"obs": one_hot[state], "next_obs": one_hot[after], "actions": action, "rewards": rewards[state, action]}
    np.savez("log.npz", **content, terminals=terminal, timeouts=timeout)

    def exact(policy):
        step = np.einsum("sa,sat->st", policy, moves)[:, :STATES]
        return np.linalg.solve(np.eye(STATES) - GAMMA * step, (policy * rewards).sum(1))[0]

    def acting(choice):
        return lambda observations, mask: np.append(choice, 0)[observations.argmax(1)]

    best, worst = rewards.argmax(1), rewards.argmin(1)
    data = TransitionData("log.npz", val_fraction=0, test_fraction=0.9, estimate_gamma=GAMMA)
    result = data.evaluate("test", acting(best), {"worst": acting(worst)})
    assert result.findings["baselines"].pop("fitted_q")["estimated_return"] > 0.97 * exact(np.eye(2)[best])
    found = [part["estimated_return"] for part in (result.metrics, *result.findings["baselines"].values())]
    truth = [exact(np.eye(2)[best]), exact(np.full((STATES, 2), 0.5)), exact(np.eye(2)[worst])]
    assert truth[0] > 1.2 * truth[1] > 1.44 * truth[2]
    assert found == pytest.approx(truth, rel=0.03)
    for scores, value in zip((result.metrics, *result.findings["baselines"].values()), truth, strict=True):
        assert 0.85 * value < scores["estimated_return_low"] < value < scores["estimated_return_high"] < 1.15 * value
    assert result.metrics["logged_return"] == found[1]
    assert (result.findings["verdict"], result.findings["overlap"]) == ("better", "good")


def test_with_one_step_the_interval_is_that_of_the_mean_reward_where_the_action_was_taken(monkeypatch):
    monkeypatch.setattr(fqe, "UPDATES", 300)
    rng = np.random.default_rng(0)
    action = (rng.random(4000) < 0.1).astype(int)
    reward, state, every = rng.normal(action), np.ones((4000, 1)), np.ones(4000, bool)
    log = LoggedEpisodes(state, action, reward, state, terminal=every, first=every)
    scorer = FittedQEvaluation(log, Spaces(["x"], ["rest", "work"]), gamma=0, seed=0)
    found = scorer.assess(lambda x, mask: np.ones(len(x), int))
    assert found.estimate[1:] == pytest.approx(
        stats.ttest_1samp(reward[action == 1], 0).confidence_interval(), abs=0.03
    )
    assert found.effective_rows == pytest.approx(action.sum(), abs=3)
    assert scorer.logged()[1:] == pytest.approx(stats.ttest_1samp(reward, 0).confidence_interval(), abs=0.03)


@pytest.mark.usefixtures("brief_estimates")
def test_a_policy_whose_action_is_never_logged_gets_no_verdict():
    frame = table(episodes(count=200))
    frame.assign(action=frame["action"] // 2 * 2).to_csv("log.csv")
    data = TransitionData("log.csv", test_fraction=0.5, estimate_gamma=0.5)
    result = data.evaluate("test", lambda x, mask: np.ones(len(x), int), {})
    assert (result.findings["verdict"], result.findings["overlap"]) == ("cannot tell", "poor")
    assert result.metrics["estimated_return_low"] < -3 < 3 < result.metrics["estimated_return_high"]


def test_the_estimate_matches_the_exact_value_of_a_continuous_action_over_a_long_horizon():
    torch.manual_seed(0)
    state, action, never = torch.randn(5000, 2), torch.rand(5000, 1) * 2 - 1, torch.zeros(5000, dtype=torch.bool)
    choice = torch.full_like(action, 0.5)
    log = FQEInputs(state, action, action[:, 0] - 2, never, state.roll(1, 0), choice, state, choice, torch.arange(5000))
    assert FittedQ(log, 0, 0.99, seed=0).first_values(log).mean().item() == pytest.approx(-150, rel=0.05)

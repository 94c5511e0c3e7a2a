"""The doubly robust estimate, its interval, and the models behind it."""

import numpy as np
import pytest
import torch
from scipy import stats

from litpolicy.datamodules import TransitionData
from litpolicy.tasks.transitions.estimation.estimates import overlap, verdict
from litpolicy.tasks.transitions.estimation.one_step import networks
from litpolicy.tasks.transitions.estimation.one_step.doubly_robust import DoublyRobust, mean_interval
from litpolicy.tasks.transitions.estimation.one_step.models import Decisions, Models
from support.tables.logs import offers


def always(action):
    return lambda observations, mask: np.full(len(observations), action)


def taking(actions):
    return lambda observations, mask: actions


def clicks(rng, rows, chances, rates, predicted):
    action = rng.choice(len(chances), rows, p=chances)
    reward = (rng.random(rows) < rates[action]).astype(float)
    log = Decisions(np.zeros((rows, 1)), action, reward, chances[action])
    return DoublyRobust(log, np.tile(predicted, (rows, 1)), log.propensity, (0.0, 1.0))


def test_the_estimate_is_the_plain_formula():
    rng = np.random.default_rng(0)
    scorer = clicks(rng, 500, np.array([0.7, 0.2, 0.1]), np.array([0.3, 0.5, 0.6]), [0.2, 0.6, 0.4])
    chosen = rng.integers(3, size=500)
    total, weights = 0, []
    for row, action in enumerate(chosen):
        total += scorer.predicted[row, action]
        if action == scorer.log.action[row]:
            weights.append(1 / scorer.propensity[row])
            total += weights[-1] * (scorer.log.reward[row] - scorer.predicted[row, action])
    scores = scorer.assess(taking(chosen)).metrics()
    assert scores["estimated_return"] == pytest.approx(total / 500)
    assert scores["estimated_gain"] == pytest.approx(total / 500 - scorer.log.reward.mean())
    assert scores["effective_rows"] == pytest.approx(sum(weights) ** 2 / np.square(weights).sum())


@pytest.mark.parametrize("ones", [0, 1, 5, 400])
def test_for_zeros_and_ones_the_interval_is_clopper_and_pearsons(ones):
    _, *ends = mean_interval((np.arange(1000) < ones).astype(float), (0, 1))
    assert ends == pytest.approx(stats.binomtest(ones, 1000).proportion_ci(), rel=0.02, abs=1e-5)


def test_the_interval_is_that_of_a_bayesian_bootstrap():
    rng = np.random.default_rng(0)
    scores = rng.lognormal(size=200)
    draws = rng.dirichlet(np.ones(201), 20_000)
    plain = np.quantile(draws @ np.append(scores, 0), 0.025), np.quantile(draws @ np.append(scores, 40), 0.975)
    assert mean_interval(scores, (0, 40))[1:] == pytest.approx(plain, rel=0.02)


def test_with_rare_clicks_and_heavy_weights_the_interval_covers_and_nothing_is_claimed():
    rng = np.random.default_rng(0)
    covered, claims = 0, 0
    for _ in range(200):
        scorer = clicks(rng, 2000, np.array([0.97, 0.03]), np.array([0.01, 0.01]), [0.01, 0.001])
        scores = scorer.assess(always(1)).metrics()
        covered += scores["estimated_return_low"] <= 0.01 <= scores["estimated_return_high"]
        claims += verdict(scores) != "cannot tell"
    assert covered >= 190  # in half of these logs the action has no click, and a normal interval misses
    assert claims <= 10


def test_a_clear_loss_is_called_worse():
    scorer = clicks(np.random.default_rng(0), 2000, np.array([0.5, 0.5]), np.array([0.5, 0.3]), [0.4, 0.4])
    verdicts = [verdict(scorer.assess(always(action)).metrics()) for action in (0, 1)]
    assert verdicts == ["better", "worse"]


def test_decisions_that_the_log_never_makes_may_earn_anything():
    scorer = clicks(np.random.default_rng(0), 4000, np.array([0.5, 0.5, 0]), np.full(3, 0.2), [0.2, 0.2, 0.9])
    scores = scorer.assess(taking(np.arange(4000) % 2 * 2)).metrics()
    assert (overlap(scores), verdict(scores)) == ("poor", "cannot tell")
    assert scores["estimated_return_low"] < 0.3 < 0.55 < scores["estimated_return_high"]


@pytest.mark.usefixtures("brief_estimates")
def test_a_policy_is_scored_from_plain_arrays():
    rng = np.random.default_rng(0)
    x, action = rng.normal(size=(800, 2)), rng.integers(2, size=800)
    log = Decisions(x, action, rng.normal(action * np.sign(x[:, 0]), 0.5), np.full(800, 0.5))
    scorer = DoublyRobust.cross_fitted(log, actions=2, seed=0)

    def rule(observations, mask):
        return (observations[:, 0] > 0).astype(int)

    for interval in (scorer.assess(rule).estimate, scorer.assess(rule).gain, scorer.difference(rule, always(0))):
        assert 0.3 < interval.low < 0.5 < interval.high < 0.7
    assert scorer.logged().low < 0 < scorer.logged().high


@pytest.mark.usefixtures("brief_estimates")
def test_logged_propensities_undo_a_hidden_cause_and_estimated_ones_do_not():
    frame, expected = offers(8000, hidden=2)
    frame.to_csv("log.csv")
    truth = expected[:, 1].mean()
    logged = TransitionData("log.csv", one_step=True, val_fraction=0, test_fraction=0.4)
    scores = logged.evaluate("test", always(1), {}).metrics
    assert truth - 0.5 < scores["estimated_return_low"] < truth < scores["estimated_return_high"] < truth + 0.5
    learned = logged.splits.fetch_all_actions("train", torch.arange(logged.size("train"))).reward.mean(0)
    assert learned.tolist() == pytest.approx(expected.mean(0), abs=0.25)
    blind = TransitionData("log.csv", one_step=True, val_fraction=0, test_fraction=0.4, columns={"propensity": None})
    result = blind.evaluate("test", always(1), {})
    assert result.metrics["estimated_return_low"] > truth + 1
    assert result.findings["propensities"] == "estimated"


@pytest.mark.usefixtures("brief_estimates")
@pytest.mark.parametrize("held_out", [200, 450])
def test_no_model_sees_the_row_that_it_scores(held_out, monkeypatch):
    frame, _ = offers(600)
    frame.assign(split=np.where(frame.index < held_out, "test", "train"), age=np.arange(600) ** 0.5).to_csv("a.csv")
    fit, predict, fitted, was_seen = Models.__init__, Models.rewards, {}, []

    def watched_fit(models, log, actions, seed):
        fitted[models] = {row.tobytes() for row in log.observation}
        fit(models, log, actions, seed)

    def watched_predict(models, observation):
        was_seen.extend(row.tobytes() in fitted[models] for row in observation if row.tobytes() not in train)
        return predict(models, observation)

    monkeypatch.setattr(Models, "__init__", watched_fit)
    monkeypatch.setattr(Models, "rewards", watched_predict)
    data = TransitionData("a.csv", one_step=True, val_fraction=0)
    train = {row.tobytes() for row in data.fetch("train", torch.arange(data.size("train"))).observation.numpy()}
    data.evaluate("test", always(1), {})
    assert len(was_seen) >= held_out
    assert not any(was_seen)


def test_the_models_find_a_threshold_and_a_product_and_avoid_what_is_not_logged(monkeypatch):
    monkeypatch.setattr(networks, "MAX_UPDATES", 200)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5000, 6)).astype(np.float32)
    expected = np.column_stack([0 * x[:, 0], np.sign(x[:, 0] - 0.5), x[:, 1] * x[:, 2], 3 + 0 * x[:, 0]]) + x[:, 3:4]
    action = np.where(np.arange(5000) < 5, 3, rng.integers(3, size=5000))
    log = Decisions(x, action, rng.normal(expected[np.arange(5000), action]))
    chosen = Models(log, 4, seed=0).supported_rewards(x).argmax(1)
    assert (chosen < 3).all()
    assert expected[np.arange(5000), chosen].mean() > expected[:, :3].max(1).mean() - 0.03

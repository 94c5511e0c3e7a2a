import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from litpolicy.tasks.market.scoring.logistic import LASSO, RIDGE, fit_logistic, logistic_trader
from support.tables.markets import prepare, table

ROWS = 4000


@pytest.fixture(scope="module")
def fitted():
    """The asks' log odds matter much, and two of ten other inputs a little."""
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(ROWS), rng.normal(size=(ROWS, 11))]).astype(np.float32)
    is_up = rng.random(ROWS) < 1 / (1 + np.exp(-design[:, :4] @ [0.2, 1.0, 0.35, -0.3]))
    return design, is_up, fit_logistic(design, is_up)


def test_the_penalised_models_are_near_the_minima_of_their_losses(fitted):
    design, is_up, models = fitted
    slopes = (1 / (1 + np.exp(-models @ design.T)) - is_up) @ design[:, 2:] / ROWS
    chance = 0.5 / np.sqrt(ROWS)
    for strength, weights, slope in zip(LASSO, models[:, 2:], slopes, strict=False):
        bound = strength * chance
        excess = np.where(weights == 0, (np.abs(slope) - bound).clip(0), slope + bound * np.sign(weights))
        assert np.abs(excess).max() < chance / 2
    for index, strength in enumerate(RIDGE, len(LASSO)):
        assert np.abs(slopes[index] + strength * models[index, 2:]).max() < chance / 2


def test_a_refitted_lasso_is_the_plain_model_of_the_inputs_that_matter(fitted):
    design, is_up, models = fitted
    plain = LogisticRegression(C=1e6).fit(design[:, 1:4], is_up)
    refitted = models[len(LASSO) + len(RIDGE) + LASSO.index(3.0)]
    assert refitted.tolist() == pytest.approx([*plain.intercept_, *plain.coef_[0]] + [0] * 8, abs=0.02)


def test_training_rows_that_all_end_alike_make_it_back_that_side():
    frame = table().assign(outcome=["down"] * 300 + ["up", "down", "down", "up"] * 25)
    prepared = prepare(frame, trusted_columns=["outcome"])
    trader = logistic_trader(prepared)
    assert {prepared.settings.rules.actions[trader(row, ())] for row in prepared.ready_rows("test")} == {
        ("down", 0.002)
    }

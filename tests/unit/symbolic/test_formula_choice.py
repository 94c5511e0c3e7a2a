"""Which formula a search reports from noisy points, and how sure it is of the constants."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import curve_fit

from litpolicy.errors import UsageError
from litpolicy.tasks.symbolic.mutation.candidates import CandidateFitter
from litpolicy.tasks.symbolic.mutation.evolving import EvolvingFront
from litpolicy.tasks.symbolic.problems import PointSource
from litpolicy.tasks.symbolic.selection.front import Front
from litpolicy.tasks.symbolic.task import FormulaSettings, FormulaTask

WILD = "x_1", "x_1**2", "sin(C*x_1)", "exp(C*x_1)", "1/(x_1 + C)", "x_1 + x_1**2 + x_1**3 + log(x_1)", "x_1**6"


def task_of(columns, **options):
    pd.DataFrame(columns).to_csv("table.csv", index=False)
    return FormulaTask(PointSource("table.csv", **options), FormulaSettings(constants=True, search=True))


def front_of(task, answers=WILD, mutations=0):
    front = EvolvingFront(task.scorer, CandidateFitter(task.problem.points["train"], task.language), mutations)
    front.advance([f'{answer}"' for answer in answers])
    return front


def test_a_short_table_with_wide_scatter_gives_its_power_law():
    found = 0
    for seed in range(10):
        rng = np.random.default_rng(seed)
        x = np.geomspace(60, 300, 18)
        best = front_of(task_of({"x": x, "y": 50 * x**2.5 * (1 + 0.15 * rng.normal(size=18))}), mutations=50).best()
        slopes = np.diff(np.log(best.expression({"x_1": np.array([1, 10, 100])}, best.constants))) / np.log(10)
        found += slopes[0] == pytest.approx(slopes[1]) and abs(slopes[0] - 2.5) < 0.3
    assert found >= 8


def test_wide_relative_scatter_does_not_lower_the_fit():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 30, 3000)
    best = front_of(task_of({"x": x, "y": 7 * x**2 * rng.lognormal(0, 0.3, 3000)}), mutations=30).best()
    assert best.expression({"x_1": np.array([10.0, 25.0])}, best.constants) == pytest.approx([700, 4375], rel=0.03)


@pytest.mark.parametrize("rows", [15, 15_000])
def test_a_line_is_found_and_no_more_on_few_points_as_on_many(rows):
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 5, rows)
    best = front_of(task_of({"x": x, "y": 3 * x - 8 + 0.3 * rng.normal(size=rows)})).best()
    assert best.expression.text() == "C * x_1 + C"


def test_an_idle_column_is_left_out_of_a_power_law():
    rng = np.random.default_rng(0)
    mass, idle, distance = rng.uniform(1, 9, (3, 200)) * np.array([[1e24], [1], [1e8]])
    force = -6.7e-11 * mass / distance**2 * (1 + 0.01 * rng.normal(size=200))
    best = front_of(task_of({"m": mass, "idle": idle, "r": distance, "y": force}), ["x_2"], 10).best()
    assert best.expression.text() == "C * x_1 / x_3 ** 2"
    assert best.constants == pytest.approx([-6.7e-11], rel=0.01)


@pytest.mark.parametrize("kind", ["normal", "uniform", "lognormal"])
def test_noise_has_no_formula(kind):
    for seed, rows in enumerate([15, 30, 100, 1000]):
        rng = np.random.default_rng(seed)
        front = front_of(task_of({"x": rng.uniform(1, 5, rows), "y": getattr(rng, kind)(size=rows)}), mutations=50)
        assert not front.has_found_a_formula


def test_a_pole_at_an_outlier_is_no_formula():
    rng = np.random.default_rng(0)
    x = np.linspace(1, 5, 200)
    splits = np.where(np.arange(200) % 4 == 3, "val", "train")
    for _ in range(8):
        y = rng.normal(size=200) + 40 * (np.arange(200) == 100)
        task = task_of({"x": x, "y": y, "split": splits}, test_fraction=0)
        assert not front_of(task, [f"1/(x_1 - {x[100] + 1e-4})"]).has_found_a_formula


def test_a_stored_front_opens_whole_even_where_today_s_rule_would_choose_another():
    rng = np.random.default_rng(0)
    front = Front(task_of({"x": rng.uniform(1, 5, 40), "y": rng.normal(size=40)}).scorer)
    formulas = [{"terms": ["C"], "constants": [[0.1]]}, {"terms": ["C * x_1"], "constants": [[0.5]]}]
    stored = {"formulas": formulas, "records": {}, "samples": 9, "best_since": 9}
    front.load_state_dict(stored, is_same_table=True)
    assert front.state_dict() == stored


def test_a_cosine_with_a_quarter_turn_becomes_a_sine():
    x = np.linspace(-1, 1, 40)
    assert front_of(task_of({"x": x, "y": 2 * np.sin(x)}), ["cos(x_1 - C)"]).best().expression.text() == "C * sin(x_1)"


def uneven_table(name="y_err"):
    rng = np.random.default_rng(0)
    x, errors = rng.uniform(0, 3, 120), rng.choice([0.01, 1.0], 120)
    return {"x": x, "y": 5 * np.exp(-1.3 * x) + errors * rng.normal(size=120), name: errors}


@pytest.mark.parametrize(("name", "options"), [("y_err", {}), ("Sigma Y", {}), ("bar", {"errors": "bar"})])
def test_measurement_errors_weight_the_fit_and_its_standard_errors(name, options):
    task = task_of(uneven_table(name), **options)
    assert (task.problem.names, task.problem.account.unread) == (["x", "y"], [])
    front = front_of(task, ["exp(C*x_1)"])
    train = task.problem.points["train"]
    model = lambda x, size, rate: size * np.exp(rate * x)  # noqa: E731
    expected, covariance = curve_fit(model, train.inputs["x_1"], train.target, [5, -1], sigma=1 / train.weights)
    assert front.entries[-1].fit.values == pytest.approx(expected, rel=1e-5)
    assert front.entries[-1].fit.values == pytest.approx([5, -1.3], abs=0.02)
    assert front.standard_errors()[0] == pytest.approx(np.sqrt(covariance.diagonal()), rel=1e-3)


@pytest.mark.parametrize("options", [{"errors": None}, {"inputs": ["x", "y_err"]}])
def test_a_column_named_like_an_error_can_be_an_input(options):
    problem = task_of(uneven_table(), **options).problem
    assert (problem.names, problem.points["train"].weights) == (["x", "y_err", "y"], None)


@pytest.mark.parametrize(
    ("changes", "options", "expected"),
    [
        ({"y_err": [1] * 7 + [0] * 113}, {}, "line 9: the error 'y_err' must be above 0"),
        ({"y_std": 1}, {}, "Set data.errors to one of them"),
        ({}, {"errors": "y"}, "neither an input nor the target"),
        ({}, {"errors": "bars"}, "lacks bars"),
        ({"note": [1] + [None] * 119}, {}, "'note' is blank in most rows"),
        ({"y_err": None}, {}, "Every row of table.csv has a blank"),
    ],
)
def test_errors_and_blanks_that_cannot_be_used_are_refused(changes, options, expected):
    with pytest.raises(UsageError, match=expected):
        _ = task_of(uneven_table() | changes, **options).problem


def test_rows_with_blanks_are_left_out_and_counted():
    table = pd.DataFrame(uneven_table())
    expected = task_of(table.drop([3, 5, 8, 9])).problem
    table.loc[[3, 5], "x"] = table.loc[[5, 8], "y"] = table.loc[9, "y_err"] = None
    found = task_of(table).problem
    assert found.fingerprint == expected.fingerprint
    assert (found.account.read, found.account.used) == (120, 116)
    assert [(entry.count, entry.reason, entry.first) for entry in found.account.dropped] == [
        (2, "'x' is blank", "table.csv, line 5"),
        (1, "'y' is blank", "table.csv, line 10"),
        (1, "'y_err' is blank", "table.csv, line 11"),
    ]

"""Trees, their relaxed fit, and the search that mutates them."""

import io
import random

import numpy as np
import pytest
import torch

from litpolicy.tasks.symbolic.expression import BINARY, FUNCTIONS, Language, parse, parse_stored
from litpolicy.tasks.symbolic.findings import SearchFindings
from litpolicy.tasks.symbolic.grammar import random_expression
from litpolicy.tasks.symbolic.mutation import evolving, population
from litpolicy.tasks.symbolic.mutation.log_table import LogTable
from litpolicy.tasks.symbolic.mutation.pieces import PieceDrawer, best_direction
from litpolicy.tasks.symbolic.mutation.relaxing import TreeModel
from litpolicy.tasks.symbolic.mutation.tidying import tidy
from litpolicy.tasks.symbolic.mutation.trees import Speller, tree_of
from litpolicy.tasks.symbolic.points import Formula, Points, variables_of
from litpolicy.tasks.symbolic.scoring import FormulaScorer
from litpolicy.tasks.symbolic.selection.noise import noise_models

OPERATORS = *BINARY, "sqrt", "exp", "log", "sin", "cos"
LANGUAGE = Language(("x_1", "x_2", "x_3"), (*BINARY, *FUNCTIONS), constants=True)


def draw(law, ranges, noise=0.01, rows=150, seed=0):
    rng = np.random.default_rng(seed)
    inputs = variables_of([rng.uniform(*ends, rows) for ends in ranges])
    return Points(inputs, parse_stored(law, inputs)(inputs) * (1 + noise * rng.normal(size=rows)))


def search_of(train, val, state=None, operators=OPERATORS, constants=True, mutations=200):
    language = Language(tuple(train.inputs), operators, constants)
    scorer = FormulaScorer(language, {"train": train, "val": val}, 0, search=True)
    return SearchFindings(scorer, [*train.inputs, "y"], 1, 0, state or {}, mutations)


def search_for(law, ranges, noise=0.01, **settings):
    return search_of(draw(law, ranges, noise), draw(law, ranges, noise, 50, seed=1), **settings)


def mixed_points():
    """A positive variable, a signed one, and one that is sometimes 0."""
    points = draw("x_1", [(0.2, 0.9), (-0.9, 0.9), (0.2, 0.9)], rows=30)
    points.inputs["x_3"][4] = 0
    return points


def random_trees(table, seed):
    rng = random.Random(seed)
    drawer = PieceDrawer(table, rng)
    for _ in range(60):
        tree = tuple(drawer.piece().times(drawer.piece()).scaled(rng.uniform(-2, 2)) for _ in range(rng.choice((1, 2))))
        if np.abs(table.values(tree)).max() < 1e4:
            yield tree


@pytest.fixture
def no_float_warnings():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.usefixtures("no_float_warnings")
@pytest.mark.parametrize("seed", range(4))
def test_tidying_spelling_and_reading_a_tree_keep_its_values(seed):
    points = mixed_points()
    table = LogTable(points)
    compared = 0
    for tree in random_trees(table, seed):
        spelt = [Speller(term, LANGUAGE.variables, has_sqrt=seed % 2) for term in tidy(tree)]
        expression = parse_stored(" + ".join(one.text for one in spelt), LANGUAGE.variables)
        formula = Formula(expression, tuple(value for one in spelt for value in one.constants))
        found = formula.predict(points)
        if np.isfinite(found).all():  # a power that is taken out of a root may need a positive variable
            assert found == pytest.approx(table.values(tree), rel=1e-7, abs=1e-9), expression.text()
            assert table.values(tree_of(formula, LANGUAGE.variables)) == pytest.approx(found, rel=1e-7, abs=1e-9)
            compared += 1
    assert compared > 25


@pytest.mark.usefixtures("no_float_warnings")
def test_any_answer_becomes_a_tree_with_its_values():
    rng, points = random.Random(0), draw("x_1", [(0.2, 0.9)] * 3, rows=10)
    compared = 0
    for text in ["x_1**x_2", "-x_1/(x_2 - 2)**3", *(random_expression(LANGUAGE, rng) for _ in range(150))]:
        expression = parse(text, LANGUAGE)
        formula = expression and Formula(expression, tuple(rng.uniform(0.2, 2) for _ in range(8)))
        if formula and np.isfinite(expected := formula.predict(points)).all():
            assert LogTable(points).values(tree_of(formula, LANGUAGE.variables)) == pytest.approx(expected, rel=1e-7)
            compared += 1
    assert compared > 80


@pytest.mark.usefixtures("no_float_warnings")
@pytest.mark.parametrize("relaxed", [[0], None])
def test_a_model_has_the_values_and_the_derivatives_of_the_trees_that_its_parameters_stand_for(relaxed):
    points = mixed_points()
    table, weights = LogTable(points), np.linspace(1, 2, 30)
    compared = 0
    for tree in random_trees(table, 0):
        model = TreeModel(tree, table, points.target, weights, relaxed)
        solution = model.fit(2)
        if solution is None or np.abs(solution.derivatives).max() > 30:
            continue

        def plain(parameters, model=model):
            return weights * table.values(model.tree(parameters, {}))

        if not np.isfinite(plain(solution.parameters)).all():  # the power of a 0 has turned negative
            continue
        assert weights * points.target - plain(solution.parameters) == pytest.approx(solution.residuals, abs=1e-8)
        for step, found in zip(1e-7 * np.eye(model.size), solution.derivatives, strict=True):
            slope = (plain(solution.parameters + step) - plain(solution.parameters - step)) / 2e-7
            assert found == pytest.approx(slope, rel=1e-3, abs=1e-4)
        compared += 1
    assert compared > 20


def test_the_best_piece_is_the_one_that_least_squares_would_choose():
    rng = np.random.default_rng(0)
    columns, others = rng.normal(size=(40, 25)), rng.normal(size=(25, 3))
    effect, residuals = rng.normal(size=(2, 25))
    fits = [np.linalg.lstsq(np.c_[column * effect, others], residuals) for column in columns]
    best = np.argmin([fit[1][0] for fit in fits])
    found = best_direction(columns, effect, np.linalg.qr(others)[0], residuals)
    assert found == (best, pytest.approx(fits[best][0][0]))


@pytest.mark.parametrize(
    ("law", "ranges"),
    [
        ("4e20*x_1*exp(-3e-4*x_2*x_3/x_4)", [(1e-21, 9e-21), (10, 90), (1e3, 9e3), (100, 400), (-1, 1)]),
        ("(x_1*x_3 + x_2*x_4)/(x_1 + x_2)", [(1, 9), (1, 9), (-5, 5), (-5, 5)]),
        ("x_1*(x_2 + x_3*x_4*sin(x_5))", [(1e-9, 9e-9), (1, 9), (1, 9), (1, 3), (0, 3)]),
        ("sqrt(x_1**2 + (x_2*x_3)**2)", [(10, 200), (100, 2000), (0.01, 0.2)]),
    ],
)
def test_a_noisy_law_is_found_and_holds_outside_the_table(law, ranges):
    search = search_for(law, ranges)
    beyond = draw(law, [(low, 2 * high) for low, high in ranges], noise=0)
    for _ in range(10):
        search.observe("train", ['x_1"'])
        if (search.front.best().r2(beyond) or 0) > 0.9999:
            return
    pytest.fail(search.front.best().expression.text())


def test_a_column_that_starts_at_zero_gets_any_positive_power():
    times = np.arange(60.0)
    points = Points({"x_1": times}, 3 * times**0.37)
    search = search_of(points[::2], points[1::2], mutations=50)
    search.observe("train", ['x_1"'])
    assert search.front.best().constants == pytest.approx([3, 0.37])


@pytest.mark.parametrize(("operators", "constants"), [(("+", "*", "/"), True), (("+", "-", "*", "**", "sin"), False)])
def test_mutations_keep_to_the_language(operators, constants):
    search = search_for("x_1**2*exp(0.7*x_2)/(x_1 + 3.3)", [(1, 5), (1, 5)], operators=operators, constants=constants)
    search.observe("train", ['x_1"'])
    assert search.front.entries[-1].fit.error < 0.5
    for entry in search.front.entries:
        assert parse(entry.fit.formula.expression.text(), Language(("x_1", "x_2"), operators, True), is_our_own=True)
        assert constants or not any(term.inner_constants for term in entry.fit.terms)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [1e-140, 1e140])
@pytest.mark.parametrize("rows", [4, 40])
def test_extreme_constant_and_many_columns_do_no_harm(scale, rows):
    ranges = [(-scale, scale), (0, 0), (3, 3), *[(scale, 2 * scale)] * 10]
    law = "x_1 + x_4*sin(x_5/x_6)"
    search = search_of(draw(law, ranges, rows=rows), draw(law, ranges, seed=1), mutations=100)
    search.observe("train", ['x_2"', 'exp(x_1/x_4)"'])
    assert rows == 4 or search.front.entries[-1].fit.error < 0.5


def test_a_stored_search_goes_on_as_if_it_had_not_stopped_through_new_rounds(monkeypatch):
    monkeypatch.setattr(population, "PATIENCE", 5)
    law, ranges = "x_1*x_2/(1 + x_2**2)", [(1, 3), (1, 3)]
    whole = search_for(law, ranges, mutations=20)
    states = []
    for _ in range(14):
        whole.observe("train", ['x_1 + x_2"', 'exp(C*x_2)"'])
        torch.save(whole.state_dict(), file := io.BytesIO())
        states.append(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert states[-1]["front"]["population"]["round"] >= population.LONG_ROUND
    resumed = search_for(law, ranges, mutations=20, state=states[1])
    for expected in states[2:]:
        resumed.observe("train", ['x_1 + x_2"', 'exp(C*x_2)"'])
        assert resumed.state_dict() == expected


@pytest.mark.parametrize(
    ("operators", "round_length", "stops"), [(OPERATORS, 20, True), (("*",), 20, False), (OPERATORS, 1000, False)]
)
def test_a_search_stops_once_only_noise_is_left_and_several_rounds_agree(monkeypatch, operators, round_length, stops):
    monkeypatch.setattr(evolving, "PATIENCE", 100)
    monkeypatch.setattr(evolving, "PATIENCE_PER_SQUARED_SYMBOL", 0)
    monkeypatch.setattr(evolving, "PATIENCE_IF_NOTHING_FITS", 0)
    monkeypatch.setattr(population, "PATIENCE", round_length)
    search = search_for("x_1/x_2", [(1, 3), (1, 3)], operators=operators, mutations=40)
    solved = []
    for _ in range(9):
        search.observe("train", ['x_1"'])
        solved.append(search.is_solved())
    assert (solved[0], solved[-1]) == (False, stops)


def test_relative_noise_is_told_from_noise_of_one_size_where_the_target_crosses_zero():
    formula = Formula(parse_stored("C*x_1**3", ["x_1"]), (1.0,))
    relative = draw("x_1**3", [(-3, 3)], noise=0.05)
    absolute = Points(relative.inputs, formula.predict(relative) + np.random.default_rng(0).normal(0, 0.3, 150))
    for likelier, points in enumerate((absolute, relative)):
        assert np.argmin([noise.description_length(formula) for noise in noise_models(points, None)]) == likelier

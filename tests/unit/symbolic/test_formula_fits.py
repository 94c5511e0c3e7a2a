import random

import numpy as np
import pytest
import sympy

from litpolicy.datamodules import SymbolicData
from litpolicy.lm.hub.source import find_source
from litpolicy.lm.hub.unsaved.scratch import new_model
from litpolicy.lm.sampling.grammar.masks import Grammar
from litpolicy.tasks.symbolic.constants import ConstantFitter
from litpolicy.tasks.symbolic.expression import BINARY, FUNCTIONS, Language, parse
from litpolicy.tasks.symbolic.findings import SampledFindings, SearchFindings
from litpolicy.tasks.symbolic.grammar import SYMBOLS, lark_grammar, random_expression
from litpolicy.tasks.symbolic.points import Formula, Points
from litpolicy.tasks.symbolic.reporting.wording import written
from litpolicy.tasks.symbolic.scoring import FormulaScorer
from litpolicy.tasks.symbolic.selection.front import Front

EVERYTHING = Language(("x_1", "x_2"), (*BINARY, *FUNCTIONS), constants=True)


def points_of(text, constants=(), ranges=((1, 3), (1, 3)), noise=0.0):
    rng, points = np.random.default_rng(0), {}
    for split in ("train", "val", "test"):
        inputs = {f"x_{number}": rng.uniform(*ends, 40) for number, ends in enumerate(ranges, 1)}
        target = parse(text, EVERYTHING)(inputs, constants)
        points[split] = Points(inputs, target + noise * rng.normal(size=40))
    return points


def searching(points, length_cost=0):
    return FormulaScorer(EVERYTHING, points, length_cost, search=True)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e12])
@pytest.mark.parametrize(
    ("text", "constants"),
    [
        ("C*x_1**C*x_2**C", lambda unit: (2.5, 0.4, -0.5)),
        ("C*exp(C*x_1)", lambda unit: (7, -2 / unit)),
        ("C - exp(-x_1/C)*C", lambda unit: (12, unit / 2, 11)),
        ("C*exp(C/x_1)", lambda unit: (1e11, -30 * unit)),
        ("C*x_1/(C + x_1)", lambda unit: (4e-6, 0.3 * unit)),
        ("C*exp(C*(x_1 - C)**2)", lambda unit: (3, -8 / unit**2, 1.7 * unit)),
        ("C*sin(C*x_1 + C) + C", lambda unit: (300, 9 / unit, 0.4, -20)),
        ("x_2/sqrt(1 - C*x_1**2)", lambda unit: (0.1 / unit**2,)),
        ("C*log(x_1 - C) - C*x_2", lambda unit: (2, 0.9 * unit, 1 / unit)),
    ],
)
def test_awkward_constants_are_found_on_columns_of_any_scale(text, constants, unit):
    scorer = FormulaScorer(EVERYTHING, points_of(text, constants(unit), [(unit, 3 * unit)] * 2), 0, search=False)
    assert scorer.reward(f'{text}"', "test") > 0.99999


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [1e-140, 1, 1e140])
def test_random_formulas_on_extreme_columns_get_a_finite_reward_that_their_own_values_bear_out(scale):
    rng = random.Random(0)
    points = points_of("x_1 + x_2", (), [(-scale, scale), (0, scale)])
    scorer = searching(points, 0.001)
    front = Front(scorer)
    answers = [random_expression(EVERYTHING, rng) + '"' for _ in range(60)]
    answers += ['exp(exp(exp(x_2)))"', '9**9**9"', 'x_1 - x_1"', '0*x_1"', '1/(x_1 - x_1)"', 'C"', '"', "x_1"]
    assert all(-1 <= scorer.reward(answer, split) < 12 for answer in answers for split in points)
    front.add(answers)
    for entry, formula in zip(reversed(front.entries), front.formulas(), strict=True):
        assert formula.error(points["train"]) == pytest.approx(entry.fit.error, rel=0.03, abs=1e-11)


def test_a_sum_is_fitted_once_whatever_its_order_and_spacing(monkeypatch):
    calls, fit = [], ConstantFitter.fit
    monkeypatch.setattr(ConstantFitter, "fit", lambda *arguments: calls.append(arguments) or fit(*arguments))
    scorer = searching(points_of("x_1"))
    answers = ['x_2 + sin(x_1 + 1)"', 'sin( x_1+1 )-x_2"}', 'x_2 + sin(x_1 + 1) + x_2 + log(x_1 - x_1)"']
    assert len({scorer.reward(answer, "train") for answer in answers}) == len(calls) == 1


def test_the_front_drops_needless_terms_and_digits():
    front = Front(searching(points_of("3*x_1**2 - x_2/2")))
    front.add(['x_1**C + sin(x_2) + x_2 + exp(x_1)"'])
    assert not front.is_solved
    front.add(["x_1"] * 3000)
    assert front.is_solved
    assert written(front.best(), {"x_1": "t", "x_2": "v"}, front.scorer.points["train"]).text == "3*t**2 - 0.5*v"


@pytest.mark.parametrize(
    ("truth", "answer", "expected"),
    [
        ("x_1**3 + x_1**2 + x_1", "(C*x_1 + C)**3 + x_1", "t**3 + t**2 + t"),
        ("3*x_1/x_2", "x_1*x_1*x_2/x_2**2/x_1", "3*t/v"),
        ("5*exp(x_1/2)", "exp(C*x_1 + C)", "5*exp(0.5*t)"),
        ("x_2*exp(-40*x_1)", "x_2*sin(exp(C*x_1))", "v*exp(-40*t)"),
        ("2/(x_1 + 4)", "1/(C*x_1 + C)", "2/(t + 4)"),
    ],
)
def test_the_best_formula_is_multiplied_out_and_loses_its_spare_constants(truth, answer, expected):
    front = Front(searching(points_of(truth)))
    front.add([f'{answer}"'])
    assert written(front.best(), {"x_1": "t", "x_2": "v"}, front.scorer.points["train"]).text == expected


def test_validation_points_choose_the_front_and_test_points_do_not():
    def chosen(**others):
        points = points_of("x_1 + x_2", noise=0.01) | {split: points_of(text)[split] for split, text in others.items()}
        front = Front(searching(points))
        front.add(['x_1 + x_2"', 'x_1"'])
        return front.best().expression.text()

    assert chosen() == chosen(test="2*x_1") == "C * x_1 + C * x_2"
    assert "x_2" not in chosen(val="x_1 + 2")


@pytest.mark.parametrize("seed", range(3))
def test_sympy_reads_a_written_formula_back_with_the_same_values(seed):
    rng, points = random.Random(seed), points_of("x_1", (), [(0.1, 0.9), (-1, 1)])["train"]
    names = [("T", "speed_m_s"), ("gamma", "lambda"), ("E", "2theta")][seed]
    compared = 0
    for _ in range(25):
        expression = parse(random_expression(EVERYTHING, rng), EVERYTHING)
        formula = expression and Formula(expression, tuple(rng.choice([2.0, 0.5, -1.3e-7]) for _ in range(8)))
        if formula and np.isfinite(formula.predict(points)).all():
            read = sympy.sympify(written(formula, dict(zip(points.inputs, names, strict=True)), points).text)
            value = read.subs({sympy.Symbol(name): x[0] for name, x in zip(names, points.inputs.values(), strict=True)})
            assert float(value) == pytest.approx(formula.predict(points)[0], rel=1e-6, abs=1e-9)
            compared += 1
    assert compared > 8


@pytest.mark.parametrize("seed", range(8))
def test_all_that_the_grammar_allows_is_in_the_language(seed):
    rng = random.Random(seed)
    operators = tuple(rng.sample(EVERYTHING.operators, rng.randrange(1, 13)))
    language = Language(tuple(f"x_{number}" for number in range(1, rng.choice([2, 3, 13]))), operators, seed % 4 < 2)
    tokenizer = find_source(str(new_model(tuple(SYMBOLS.items())))).tokenizer
    grammar = Grammar({"lark": lark_grammar(language, has_coefficients=seed % 2)}, "", tokenizer, [0])
    odds = np.array([SYMBOLS.get(symbol, 1) for symbol in tokenizer.convert_ids_to_tokens(range(len(tokenizer)))])
    for _ in range(30):
        cursor, ids = grammar.cursor(), []
        while ids[-1:] != [0]:
            allowed = np.unpackbits(np.frombuffer(cursor.mask(), np.uint8), bitorder="little")[: len(odds)]
            ids += rng.choices(range(len(odds)), allowed * odds)
            assert not cursor.is_dead_end
            cursor.advance(ids[-1])
        text = tokenizer.decode(ids[:-1])
        assert text.endswith('"')
        assert parse(text[:-1], language, is_our_own=True), text


@pytest.mark.parametrize(("name", "text"), [("power_law", "C*x_1**C*x_2**C"), ("decay", "C*exp(C*x_1)")])
def test_the_true_formula_of_a_rounded_table_scores_one(name, text):
    rng = np.random.default_rng(1)
    a, b = rng.uniform(1, 60, 60).round(2), rng.uniform(100, 1500, 60).round(1)
    columns = [a, b, 2.5 * a**0.4 / b**0.5] if name == "power_law" else [b, 7 * np.exp(-0.01 * b)]
    np.savetxt("table.csv", np.stack(columns, 1), "%.6g", ",")
    assert SymbolicData("table.csv", constants=True, length_cost=0).search.r2([f'{text}"'], ["test"])[0] > 0.99999


def test_a_repeated_sum_earns_less_in_training_alone_and_after_a_restart_too():
    scorer = searching(points_of("x_1*x_2"))
    first = SearchFindings(scorer, ["a", "b", "y"], 1, 0.2, {})
    fresh = {split: first.reward('x_1 + x_2"', split) for split in ("train", "val")}
    first.observe("train", ['x_1 + x_2"', 'x_2+x_1"', "broken"])
    first.observe("control", ['x_1 + x_2"'])
    second = SearchFindings(scorer, ["a", "b", "y"], 1, 0.2, first.state_dict())
    for search in (first, second):
        assert search.reward('x_1 + x_2"', "train") == pytest.approx(fresh["train"] - 0.2 * np.log(3))
        assert search.reward('x_1 + x_2"', "val") == fresh["val"]
    first.observe("train", ['x_1"'] * 1000)
    assert first.reward('x_1"', "train") == -0.5 > first.reward("broken", "train")


@pytest.mark.parametrize("search", [False, True])
def test_stored_formulas_are_fitted_again_on_another_table_and_need_its_variables(search):
    def findings(points, table, state):
        language = Language(tuple(points["train"].inputs), EVERYTHING.operators, constants=True)
        scorer, names = FormulaScorer(language, points, 0, search=search), [*language.variables, "y"]
        return SearchFindings(scorer, names, table, 0, state) if search else SampledFindings(scorer, names, state)

    first = findings(points_of("2*x_1*x_2"), 1, {})
    assert first.observe("train", ['C*x_1*x_2"', 'x_1"'])["best_r2"] == pytest.approx(1)
    state = first.state_dict()
    assert findings(points_of("2*x_1*x_2"), 1, state).state_dict() == state
    assert findings(points_of("-5*x_1*x_2"), 2, state).observe("test", ["broken"])["exact"] == 1
    assert findings(points_of("x_1", (), [(1, 3)]), 3, state).observe("test", ["broken"])["exact"] == 1

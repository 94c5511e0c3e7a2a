import math
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

from litpolicy.datamodules import SymbolicData
from litpolicy.errors import UsageError
from litpolicy.lm.sampling.requests import Answer
from litpolicy.tasks.symbolic.expression import BINARY, FUNCTIONS, Language, parse
from litpolicy.tasks.symbolic.grammar import random_expression
from litpolicy.tasks.symbolic.points import Points
from litpolicy.tasks.symbolic.problems import NGUYEN, PointSource
from litpolicy.tasks.symbolic.scoring import FormulaScorer
from litpolicy.tasks.symbolic.task import FormulaSearch, FormulaSettings, FormulaTask

EVERYTHING = Language(("x_1", "x_2"), (*BINARY, *FUNCTIONS), constants=False)
PYTHON = {"abs": abs, **{name: getattr(math, name) for name in FUNCTIONS if name != "abs"}}


def reward(answer, split="train", nguyen=1, **settings):
    return FormulaTask(PointSource(nguyen=nguyen), FormulaSettings(**settings)).scorer.reward(answer, split)


def test_the_prompt_and_the_reward():
    data = SymbolicData(operators=["+", "sin"])
    assert data.prompt_format().prompt == '{"vars": ["x_1"], "ops": ["+", "sin"], "cons": null, "expr": "'
    assert SymbolicData(system_prompt="Fit.").prompt_format().prompt.startswith('Fit.\n\n{"vars"')
    assert reward(' x_1**3+x_1*x_1 + x_1"} and more') == pytest.approx(1 - 9 * 0.001)
    points = data.task.problem.points["val"]
    x, y = points.inputs["x_1"], points.target
    assert reward('2*x_1"', "val", length_cost=0) == pytest.approx(1 - ((y - 2 * x) ** 2).mean() / y.var())
    assert reward('100*x_1"') == -1


@pytest.mark.parametrize(
    "text",
    [
        *(
            "",
            " ",
            "x_1 +",
            "(x_1",
            "x_1 x_1",
            "2(x_1)",
            "sin",
            "sin()",
            "sin(x_1, x_1)",
            "sin(*x_1)",
            "x_1(x_1)",
            "()",
        ),
        *("x_2", "C*x_1", "tan(x_1)", "x_1^2", "x_1//2", "x_1%2", "+x_1", "1j", "0x1", "1_0", "True", "...", "ｘ_1"),
        *("9**9**9", "1e999", "1/0", "log(x_1)", "1**log(-1)", "1/(1/(x_1 - x_1))", "x_1.real", "x_1\n+1", "x_1 # a"),
        *("__import__('os').getcwd()", "exit()", "[x_1][0]", "x_1 if 1 else 1", "1if 1else 1", "lambda: 1", "x_1\0"),
        *("(" * 10**5 + "x_1" + ")" * 10**5, "-" * 200 + "x_1", "sin(" * 30 + "x_1" + ")" * 30, "x_1+" * 10**6 + "1"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_anything_outside_the_language_scores_minus_one(text):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert reward(f'{text}"') == -1


def test_an_answer_must_close_its_quote():
    assert reward("x_1") == -1 < reward('x_1"')


@pytest.mark.parametrize("seed", range(3))
def test_fuzzed_text_runs_nothing_and_what_parses_equals_python(seed):
    rng, point, executed, accepted = random.Random(seed), {"x_1": 0.3, "x_2": 1.7}, [], 0
    words = [*EVERYTHING.variables * 4, *BINARY, *FUNCTIONS, *"(((())))  12.,[]'_eC:=\\\né", "print", "0.5", "1e2"]
    watching = [True]
    sys.addaudithook(lambda event, _: watching[0] and event in ("exec", "import", "open") and executed.append(event))
    try:
        for _ in range(4000):
            text = list(random_expression(EVERYTHING, rng)) if rng.random() < 0.7 else rng.choices(words, k=5)
            for _ in range(rng.randrange(3)):
                text[rng.randrange(len(text))] = rng.choice(words)
            watching[0], text = True, "".join(text)
            expression = parse(text, EVERYTHING)
            value = expression and float(expression(point))
            watching[0] = False
            if expression and math.isfinite(value):
                accepted += 1
                assert value == pytest.approx(eval(text.strip(), PYTHON, point), rel=1e-6, abs=1e-9), text
                assert parse(expression.text(), EVERYTHING).size == expression.size
    finally:
        watching[0] = False
    assert set(executed) <= {"open"}  # Python looks for the source line of a syntax error
    assert 500 < accepted < 3000


def test_the_nguyen_problems_are_the_published_ones():
    x, y = 0.3, 0.8
    powers = [sum(x**n for n in range(1, top + 1)) for top in (3, 4, 5, 6)]
    sin, cos, log = math.sin, math.cos, math.log
    others = [
        sin(x * x) * cos(x) - 1,
        sin(x) + sin(x + x * x),
        log(x + 1) + log(x * x + 1),
        x**0.5,
        sin(x) + sin(y * y),
    ]
    others += [2 * sin(x) * cos(y), x**y, x**4 - x**3 + y * y / 2 - y]
    found = [float(parse(problem.formula, EVERYTHING)({"x_1": x, "x_2": y})) for problem in NGUYEN.values()]
    assert found == pytest.approx(powers + others)
    for number, problem in NGUYEN.items():
        assert reward(f'{problem.formula}"', "test", nguyen=number, operators=list(EVERYTHING.operators)) > 0.97


@pytest.mark.parametrize("scale", [1, 1e4])
def test_constants_are_fitted_on_the_training_points_alone(scale):
    x = np.linspace(-1, 1, 30)
    points = {"train": Points({"x_1": x}, scale * (2.5 * np.sin(x) - 4)), "val": Points({"x_1": x}, scale * x)}
    scorer = FormulaScorer(Language(("x_1",), ("+", "*", "sin"), constants=True), points, 0, search=False)
    text = 'C*sin(x_1)+C"'
    assert scorer.fit(text).values == pytest.approx((2.5 * scale, -4 * scale), rel=1e-4)
    assert (scorer.reward(text, "train"), scorer.reward(text, "val")) == (pytest.approx(1), -1)
    assert scorer.fit("+".join("C" * 9) + '"') is None


def test_held_out_points_choose_no_expression():
    Path("t.csv").write_text("a,y,split\n" + "".join(f"{i},{i},train\n{i}.5,{2 * i + 1},test\n" for i in range(9)))
    search = FormulaSearch(FormulaTask(PointSource("t.csv", val_fraction=0), FormulaSettings()))
    answers = [Answer(text, text, True) for text in ('x_1"', '2*x_1"', 'x_1 + 0"', "x_")]
    assert search.observe("test", answers) == {
        "valid_fraction": 0.75,
        "best_r2": pytest.approx(-0.009, abs=0.01),
        "exact": 0,
    }
    assert search.state_dict() == {"found": []}
    search.observe("train", answers)
    assert search.state_dict() == {"found": ["x_1"]}


@pytest.mark.parametrize("search", [False, True])
def test_a_search_runs_alone_and_its_state_replaces_what_it_has_found(search):
    found = FormulaSearch(FormulaTask(PointSource(nguyen=11), FormulaSettings(search=search, control=True)))
    assert found.has_control == found.predicts_alone == search
    (reward,) = found.rewards()
    texts = ['x_1"', 'x_1**x_2"']
    poor, true = reward(texts, ["train"] * 2)
    assert (reward.__name__, poor < true) == ("merit" if search else "r2", True)
    found.observe("train", [Answer(texts[0], texts[0], True)])
    earlier = found.state_dict()
    assert found.observe("train", [Answer(texts[1], texts[1], True)])["best_r2"] == pytest.approx(1)
    assert list(found.baselines()) == ["linear_fit"] * search
    found.load_state_dict(earlier)
    assert found.observe("val", [Answer("", "", True)])["exact"] == 0
    assert not found.is_solved()


@pytest.mark.parametrize(("nguyen", "settings"), [(1, {}), (9, {"constants": True}), (1, {"operators": ("+", "sin")})])
def test_the_warm_starts_expressions_are_valid_and_varied(nguyen, settings):
    task = FormulaTask(PointSource(nguyen=nguyen), FormulaSettings(rows=60, system_prompt="Fit.", **settings))
    examples = [task.convert(row).example for _, row, split in task.raw_rows().rows() if split == "train"]
    assert {example.prompt for example in examples} == {task.prompt_format().prompt}
    texts = [example.completion for example in examples]
    assert len(texts) == 60
    assert all(text.endswith('"}') and parse(text[:-2], task.language) for text in texts)
    assert len(set(texts)) > 20


@pytest.mark.parametrize(
    ("name", "options", "target", "warned"),
    [
        ("t.txt", {"header": "a b y", "comments": ""}, None, False),
        ("t.txt", {"header": "a b y"}, None, False),
        ("t.txt", {}, None, True),
        ("t.dat", {"fmt": "%10.4f"}, "column_3", False),
        ("t.csv", {"delimiter": ","}, None, True),
        ("t.csv", {"delimiter": ",", "header": "a,b,y"}, None, False),
    ],
)
def test_tables_that_numpy_saves_give_every_point(name, options, target, warned):
    x = np.random.default_rng(0).uniform(-5, 5, (40, 2)).round(2)
    np.savetxt(name, np.c_[x, x[:, 0] * x[:, 1]], **options)
    data = SymbolicData(name, target=target, val_fraction=0, test_fraction=0, length_cost=0)
    assert data.task.problem.points["train"].inputs["x_2"] == pytest.approx(x[:, 1])
    assert data.search.r2(['x_1*x_2"'], ["train"]) == [pytest.approx(1)]
    assert ["last column is taken to be the target" in warning for warning in data.warnings] == [True] * warned


def test_the_account_tells_of_the_points_and_not_of_the_generated_rows():
    Path("t.csv").write_text("a,note,y,split\n" + "".join(f"{i},hi,{i * i},\n" for i in range(30)))
    account = SymbolicData("t.csv").account()
    assert (account.read, account.used, account.dropped, account.unread) == (30, 30, [], ["note"])
    assert SymbolicData().account() is None


@pytest.mark.parametrize(
    ("rows", "settings", "expected"),
    [
        ("1,2\nabc,3\n", {}, "line 3: 'a' is 'abc'"),
        ("1,inf\n2,3\n", {}, "line 2: 'y' is 'inf'"),
        ("1,2\n2,2\n3,2\n", {}, "is constant, so there is nothing"),
        ("1,2\n2,3\n3,4\n4,5\n", {}, "constant in the 1 val rows"),
        ("1,2\n2,3\n3,5\n", {"search": True, "val_fraction": 0, "test_fraction": 0}, "3 training rows: too few"),
        ("1,2\n", {"target": "z"}, "lacks z, which data.target names. It has: a, y"),
        ("1,2\n", {"inputs": ["b"]}, "lacks b, which data.inputs names"),
        ("1,2\n", {"inputs": ["y"]}, "not the target"),
        ("1,2\n", {"operators": ["^"]}, r"has no \^"),
    ],
)
def test_mistakes_in_a_table(rows, settings, expected):
    Path("t.csv").write_text(f"a,y\n{rows}")
    with pytest.raises(UsageError, match=expected):
        SymbolicData("t.csv", **settings).check_for_training()

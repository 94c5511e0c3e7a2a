"""Tables of points with totals among them, and what a formula search shows and shares of its table."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from litpolicy.lm.sampling.requests import Answer
from litpolicy.tasks.symbolic.problems import PointSource
from litpolicy.tasks.symbolic.task import FormulaSearch, FormulaSettings, FormulaTask
from support.models import save_model
from support.running import cli


def points(rng, rows=30):
    side = rng.uniform(1, 5, rows).round(3)
    return pd.DataFrame({"sample": [f"s{row}" for row in range(rows)], "side": side, "y": (3 * side**2).round(4)})


def summary(frame, label, statistic="sum"):
    return pd.DataFrame([{"sample": label, **frame[["side", "y"]].agg(statistic).round(2)}])


def read(frame, **settings):
    frame.to_csv("table.csv", index=False)
    return PointSource("table.csv", **settings).read()


def targets(problem):
    return {split: part.target.tolist() for split, part in problem.points.items()}


LAYOUTS = {
    "at the foot": lambda frame: [frame, summary(frame, "Total")],
    "at the top": lambda frame: [summary(frame, "TOTAL:"), frame],
    "without a label": lambda frame: [frame, summary(frame, None)],
    "in an unknown language": lambda frame: [frame, summary(frame, "Yhteensä")],
    "of one column": lambda frame: [frame, summary(frame, None).assign(side="Sum")],
    "out of date": lambda frame: [frame, summary(frame[5:], "Total")],
    "with statistics": lambda frame: [
        *(frame, summary(frame, "Grand total"), summary(frame, "Average", "mean"), summary(frame, "Std", "std"))
    ],
    "with subtotals": lambda frame: [
        *(frame[:9], summary(frame[:9], "Subtotal"), frame[9:], summary(frame[9:], "B Total"), summary(frame, "Total"))
    ],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_totals_are_left_out_and_counted(layout):
    for seed in range(5):
        frame = points(np.random.default_rng(seed))
        clean = targets(read(frame))
        whole = pd.concat(LAYOUTS[layout](frame))
        problem = read(whole)
        assert targets(problem) == clean
        account = problem.account
        assert (account.read, account.used, account.dropped[0].count) == (len(whole), 30, len(whole) - 30)


def test_points_that_only_resemble_totals_stay():
    frame = points(np.random.default_rng(0))
    doubling = 2.0 ** np.arange(15)
    balanced = np.array([*range(-6, 0), *range(1, 7), 0])
    for table in (
        frame.replace({"s10": "Total", "s20": "Max", "s29": "Total Energies"}),
        frame.assign(sample=np.resize(["min", "max", "total"], 30)),
        pd.DataFrame({"x": doubling, "y": 3 * doubling}),
        pd.DataFrame({"x": balanced, "y": balanced**3}),
    ):
        assert read(table).account.used == len(table)
    assert read(pd.concat([frame, summary(frame, "Total")]), keep_totals=True).account.used == 31


def test_a_bad_cell_below_a_subtotal_is_named_by_its_own_line():
    frame = points(np.random.default_rng(0))
    with pytest.raises(ValueError, match=r"table\.csv, line 32: 'y' is 'lost', not a number"):
        read(pd.concat([frame[:9], summary(frame[:9], "Subtotal"), frame[9:].replace({frame["y"][29]: "lost"})]))


@pytest.mark.parametrize("config", ["formula.yaml", "ppo.yaml"])
def test_a_search_can_be_previewed(config, capsys):
    frame = points(np.random.default_rng(0))
    pd.concat([frame, summary(frame, "Total")]).to_csv("table.csv", index=False)
    model = [] if config == "formula.yaml" else [f"--model.model_name_or_path={save_model()}"]
    cli("preview", f"--config={config}", "--data.path=table.csv", "--data.rows=8", *model)
    output = capsys.readouterr().out
    assert all(text in output for text in ("y from x_1 = side", "31 rows read, 30 used", "Row 2", "merit gives it"))


def searched(file, *texts):
    search = FormulaSearch(FormulaTask(PointSource(file), FormulaSettings(search=True)))
    if texts:
        search.observe("train", [Answer(text, text, True) for text in texts])
    return search


def test_a_stored_formula_is_evaluated_on_rows_without_a_target():
    points(np.random.default_rng(0)).to_csv("table.csv", index=False)
    state = searched("table.csv", 'x_1*x_1"').state_dict()

    def predictions(text, state=state):
        Path("new.csv").write_text(text)
        search = searched("new.csv")
        search.load_state_dict(state)
        return search.predictions()

    assert list(predictions("note,Side\na,1\nb,10\n")["prediction"]) == pytest.approx([3, 300], rel=1e-3)
    assert list(predictions("note,side\na,1\nb,\n")["prediction"].isna()) == [False, True]
    with pytest.raises(ValueError, match="no formula to evaluate"):
        predictions("side\n1\n", {})


def test_the_exported_formulas_hold_no_point_and_no_path():
    frame = points(np.random.default_rng(0))
    frame.to_csv("private.csv", index=False)
    searched(str(Path("private.csv").resolve()), 'x_1*x_1"').export(Path())
    text = Path("expressions.json").read_text()
    assert json.loads(text)["expressions"][0]["test_r2"] > 0.999
    assert not any(str(cell) in text for cell in ("private", Path.cwd(), *frame["y"], *frame["sample"]))


def twins():
    big, small, time, noise = np.random.default_rng(0).uniform(1, 5, (4, 40))
    return pd.DataFrame({"M": big, "m": small, "t": time, "T": 3 * big / small, "T_err": noise})


@pytest.mark.parametrize(
    ("settings", "names", "is_weighted"),
    [
        ({"target": "T"}, ["M", "m", "t", "T"], True),
        ({"target": "t"}, ["M", "m", "T", "t_err", "t"], False),
        ({"target": "m", "inputs": ["M", "T_ERR"], "errors": "T"}, ["M", "t_err", "m"], True),
    ],
)
def test_columns_that_differ_only_in_case_are_told_apart(settings, names, is_weighted):
    problem = read(twins(), **settings)
    assert problem.names == names
    assert (problem.points["train"].weights is not None) == is_weighted
    assert np.sort(np.concatenate([*targets(problem).values()])) == pytest.approx(np.sort(twins()[names[-1]]))


def test_a_formula_never_takes_a_column_for_its_twin():
    def predicted(frame):
        frame.to_csv("table.csv", index=False)
        return search.predictions()["prediction"]

    twins().to_csv("table.csv", index=False)
    search = FormulaSearch(FormulaTask(PointSource("table.csv", target="T"), FormulaSettings(search=True)))
    search.observe("train", [Answer("", 'x_1/x_2"', True)])
    assert list(predicted(twins()[["m", "M"]])) == pytest.approx(list(twins()["T"]))
    for only in ("m", "M"):
        with pytest.raises(ValueError, match=f"lacks {only.swapcase()}, in just that case"):
            predicted(twins()[[only]])

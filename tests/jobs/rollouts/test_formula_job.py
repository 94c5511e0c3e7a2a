import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sympy
import torch

from litpolicy.lightning_modules import GRPO
from support.running import cli, fit, report, scalars, weights

LINE = "--config=formula.yaml", "--data.path=table.csv", "--data.rows=8", "--data.operators=[+, '*', /]"
LINE += ("--data.mutations=30",)
SHORT = *LINE, "--model.num_generations=16", "--trainer.max_steps=4", "--model.max_new_tokens=12"


def write_table(noise=0.0, name="table.csv", rows=50):
    rng = np.random.default_rng(rows)
    table = pd.DataFrame({"T": rng.uniform(200, 600, rows), "Volume (m3)": rng.uniform(0.001, 0.05, rows)})
    table["y"] = 8.314 * table["T"] / table["Volume (m3)"] * (1 + noise * rng.normal(size=rows))
    table.to_csv(name, index=False)
    return table


def front(run):
    return json.loads((run / "export/expressions.json").read_text())["expressions"]


def test_a_law_is_found_written_and_evaluated_on_new_rows(refused, capsys):
    write_table()
    run = fit(*LINE, "--model.num_generations=100")
    facts = report(run)
    assert facts["updates"] < 30
    assert facts["warnings"] == []
    best = front(run)[0]
    assert sympy.sympify(best["formula"]) == sympy.sympify("8.314*T/volume_m3")
    assert best["latex"] == r"\frac{8.314 \cdot T}{\mathrm{volume\_m3}}"
    assert facts["results"]["test"]["best_r2"] == best["test_r2"] == pytest.approx(1, abs=1e-12)
    assert 0 < facts["results"]["baselines"]["linear_fit"]["best_r2"] < 0.9
    assert list(facts["results"]["baselines"]) == ["linear_fit", "no_training"]
    assert "y = 8.314*T/volume_m3 has an R² of 1, against" in (run / "report.html").read_text()
    assert {"fit.png", "front.png"} < {file.name for file in (run / "export").iterdir()}
    assert GRPO.load_from_checkpoint(run / "checkpoints/last.ckpt").model.config.hidden_size == 32
    assert report(fit(*LINE, "--model.num_generations=100", "--ckpt_path=last"))["updates"] == facts["updates"]

    new = write_table(name="new.csv", rows=7)
    new.loc[2, "Volume (m3)"] = 0
    new[["Volume (m3)", "T"]].assign(note="other").to_csv("new.csv", index=False)
    predict = "predict", f"--config={run}/config.yaml", "--data.path=new.csv", "--output=out.csv"
    cli(*predict)
    assert "no finite value for 1 row, the first at new.csv, line 4" in capsys.readouterr().out
    assert list(pd.read_csv("out.csv")["prediction"]) == pytest.approx(list(new["y"].mask(new.index == 2)), nan_ok=True)
    Path("new.csv").write_text("T,p\n300,1\n")
    assert "new.csv lacks volume_m3, which the formula needs" in refused(*predict)

    cli("export", f"--config={run}/config.yaml", "--output=again")
    for name in ("expressions.json", "litpolicy.json"):
        assert Path("again", name).read_text() == (run / "export" / name).read_text()


def test_the_control_knows_nothing_of_training_and_does_not_change_it():
    write_table(noise=0.05)
    line = *SHORT, "--trainer.log_every_n_steps=1", "--model.lr=0.05", "--model.kl_coef=0"
    trained, still, alone = fit(*line), fit(*line, "--model.lr=0"), fit(*line, "--data.control=false")
    states = [torch.load(run / "checkpoints/last.ckpt")["SymbolicData"] for run in (trained, still)]
    assert states[0]["control"] == states[1]["control"]
    assert states[0]["control"]["samples"] == states[0]["front"]["samples"] == 64
    assert scalars(trained, "train/reward") != scalars(still, "train/reward")
    torch.testing.assert_close(weights(trained), weights(alone), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flag", "expected"),
    [("--model.lora.r=2", "trains all its weights"), ("--model.max_new_tokens=2", "No answer fits")],
)
def test_mistakes(refused, flag, expected):
    write_table()
    assert expected in refused("fit", *SHORT, flag)


def test_a_table_of_noise_ends_with_no_formula(capsys):
    write_table().assign(y=np.random.default_rng(0).normal(size=50)).to_csv("table.csv", index=False)
    run = fit(*SHORT)
    assert "no formula found" in capsys.readouterr().out
    assert [entry["size"] for entry in front(run)] == [1]

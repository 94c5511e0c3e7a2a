"""Runs that the last release of format 1 stored. `make_runs.py` beside them says how they were made."""

import io
import json
import runpy
import shutil
from pathlib import Path

import pandas as pd
import pytest

from support.running import ROOT, cli, report

STORED = ROOT / "tests/stored/v1-second-release"
MAKER = runpy.run_path(str(STORED / "make_runs.py"))


@pytest.fixture(autouse=True)
def stored(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "tests/stored/v1/model", "model")
    for file in [*Path().glob("*/export/adapter_config.json"), *Path().glob("*/config.yaml")]:
        file.write_text(file.read_text().replace("/tmp/project", str(tmp_path)))


@pytest.mark.parametrize("name", MAKER["RUNS"])
def test_a_run_predicts_scores_and_trains_on_as_that_release_did(capsys, name):
    run = Path(name)
    before = report(run)
    cli("predict", f"--config={run}/config.yaml", "--output=now.jsonl")
    now, then = (pd.read_json(file, lines=True) for file in ("now.jsonl", run / "predicted.jsonl"))
    pd.testing.assert_frame_equal(now[then.columns], then, atol=1e-5)
    capsys.readouterr()
    cli("test", f"--config={run}/config.yaml", *["--ckpt_path=last"] * (name == "formula"))  # with all that it found
    scores = before["results"]["test"]
    metric = next(key for key in ("loss", "sampled_reward", "best_r2", "estimated_return", "sharpe") if key in scores)
    assert f" {scores[metric]:.4g}" in capsys.readouterr().out
    cli("fit", f"--config={run}/config.yaml", *MAKER["LONGER"])
    expected = json.loads((run / "resumed.json").read_text())
    after = report(run)
    assert {key: after["results"]["train"][key] for key in expected} == pytest.approx(expected, 1e-3, 1e-5)
    assert after["dataset"]["splits"] == before["dataset"]["splits"]


def test_a_run_can_be_talked_to_unless_it_needs_rows_or_answers_no_prompts(capsys, monkeypatch, refused):
    Path("rows.jsonl").unlink()
    monkeypatch.setattr("sys.stdin", io.StringIO("hi\n"))
    cli("chat", "--config=sft/config.yaml")
    assert capsys.readouterr().out.endswith("\n")
    assert "Use predict" in refused("chat", "--config=agent/config.yaml")
    assert "this run is a search" in refused("chat", "--config=formula/config.yaml")


def test_the_line_that_started_a_run_resumes_it_with_its_own_split():
    run = Path("runs/sft/version_0")
    shutil.copytree("sft", run)
    cli("fit", *MAKER["RUNS"]["sft"], "--name=sft", *MAKER["LONGER"])
    assert (report(run)["updates"], report(run)["config"]["split_version"]) == (6, 1)
    assert report(run)["dataset"] == report(Path("sft"))["dataset"]

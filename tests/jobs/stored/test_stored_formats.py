"""Runs that earlier releases stored. Add a folder for each new format version, and never rewrite one."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from litpolicy.datamodules import market_observation
from litpolicy.lightning_modules import load_policy
from support.models import sft_line
from support.running import ROOT, cli, fit, report


@pytest.fixture(autouse=True, params=sorted((ROOT / "tests/stored").glob("v?")), ids=lambda folder: folder.name)
def stored(request, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("run", "metric", "longer"),
    [
        ("iql", "sharpe", "max_epochs=3"),
        ("sft", "loss", "max_steps=6"),
        ("grpo", "sampled_reward", "max_steps=6"),
        ("ppo", "sampled_reward", "max_steps=6"),
    ],
)
def test_a_stored_run_scores_as_it_did_and_trains_on(capsys, run, metric, longer):
    before = report(Path(run))
    cli("test", f"--config={run}/config.yaml")
    assert f" {before['results']['test'][metric]:.4g}" in capsys.readouterr().out
    cli("fit", f"--config={run}/config.yaml", "--ckpt_path=last", f"--trainer.{longer}")
    assert "Continuing from" in capsys.readouterr().out
    assert report(Path(run))["updates"] > before["updates"]


def test_a_stored_market_export_acts_as_its_checkpoint():
    cli("predict", "--config=iql/config.yaml")
    action = load_policy("iql/export").act(market_observation("iql/export", pd.read_csv("market.csv")[:4]))
    assert action == pd.read_json("iql/predictions.jsonl", lines=True)["action"][3]


def test_a_stored_language_model_export_starts_a_new_run():
    run = fit(*sft_line("sft/export"), "--model.lr=0")
    assert report(run)["results"]["test"] == pytest.approx(report(Path("sft"))["results"]["test"], rel=1e-4)

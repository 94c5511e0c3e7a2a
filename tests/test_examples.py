"""A user's own algorithm and task, copied to a folder outside the package."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

from support.models import grpo_line, prompts, save_model, write_rows
from support.running import ROOT, cli, fit, in_subprocess, report, scalars, weights


@pytest.fixture(autouse=True)
def examples(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for file in (ROOT / "examples").glob("*.py"):
        assert len(file.read_text().splitlines()) < 80
        shutil.copy(file, ".")
    yield
    for name in ("rloo", "sums"):
        sys.modules.pop(name, None)


def test_rloo_learns():
    advantages = runpy.run_path("rloo.py")["leave_one_out"](torch.tensor([[1, 0, torch.nan, 0.5]]))
    assert advantages.tolist() == [[0.75, -0.75, 0, 0]]
    line = grpo_line(save_model(), write_rows(prompts()))
    line += ("--model=rloo.RLOO", "--model.lora=null", "--model.lr=3e-3", "--model.num_generations=8")
    line += ("--model.max_new_tokens=2", "--data.batch_size=8")
    run = fit(*line, "--trainer.max_steps=30", "--trainer.val_check_interval=30")
    rewards = list(scalars(run, "train/reward").values())
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.25
    cli("predict", f"--config={run}/config.yaml")
    assert len((run / "predictions.jsonl").read_text().splitlines()) == 24


def test_rloo_is_the_same_on_two_processes():
    line = (*grpo_line(save_model(), write_rows(prompts())), "--model=rloo.RLOO", "--model.kl_coef=0.1")
    one = fit(*line, "--model.lr=1e-4")
    in_subprocess("fit", *line, "--model.lr=1e-4", "--data.batch_size=2", "--trainer.devices=2", "--name=two")
    two = Path("runs/two/version_0")
    assert scalars(two, "train/grad_norm") == pytest.approx(scalars(one, "train/grad_norm"), rel=1e-3)
    assert scalars(two, "train/sequence_kl")[4] == pytest.approx(scalars(one, "train/sequence_kl")[4], abs=1e-4)
    torch.testing.assert_close(weights(two), weights(one), rtol=0, atol=1e-4)


def test_the_new_task_is_learned_by_sft_and_goes_on_with_rloo():
    task = ("--data=sums.Sums", "--data.largest=4", "--data.test_fraction=0.2", "--model.max_new_tokens=3")
    task += ("--trainer.accelerator=cpu",)
    small = (f"--model.model_name_or_path={save_model()}", "--model.lr=1e-2", "--trainer.max_steps=40")
    warm = fit("--config=sft.yaml", *task, *small, name="warm")
    results = report(warm)["results"]
    assert report(warm)["dataset"]["rows"] == 25
    assert results["test"]["loss"] < results["test_before"]["loss"] / 2
    start = (f"--model.model_name_or_path={warm}/export", "--trainer.max_steps=2")
    after = report(fit("--config=grpo.yaml", "--model=rloo.RLOO", *task, *start))["results"]
    assert after["test_before"]["accuracy"] == results["test"]["accuracy"]
    assert after["test_before"]["reward/closeness"] > 0.2

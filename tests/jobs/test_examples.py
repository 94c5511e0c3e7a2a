"""A user's own algorithm and task, copied to a folder outside the package."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

from litpolicy.lightning_modules import load_policy
from support.callbacks import SAVE_STEPS
from support.models import chats, grpo_line, prompts, save_model, sft_line, write_rows
from support.rollouts.agents import REWRITING, agent_line
from support.running import ROOT, cli, fit, report, scalars, weights
from support.tables.logs import SMALL_LOGS


@pytest.fixture(autouse=True)
def examples():
    for file in (ROOT / "examples").glob("*.py"):
        shutil.copy(file, ".")


def test_rloo_trains_on_episodes_without_a_line_of_its_own():
    run = fit(*agent_line(template=REWRITING), "--model=rloo.RLOO", "--trainer.max_steps=2")
    train = report(run)["results"]["train"]
    assert train["turns"] >= 2
    assert train["grad_norm"] > 0


def test_a_script_collects_rewarded_episodes_without_a_trainer(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["collect.py", str(save_model())])
    monkeypatch.setattr("lightning.pytorch.Trainer.__init__", None)
    monkeypatch.setattr("lightning.pytorch.LightningModule.__init__", None)
    runpy.run_path("collect.py")
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("reward ")]
    assert len(lines) == 6
    assert {line.split()[1] for line in lines} <= {"+1.0", "+0.9", "+0.8", "-0.3"}
    assert any("No. Guess again." in line for line in lines)


@pytest.mark.parametrize("name", ["GRPOWithPenalty", "IQLWithPenalty"])
def test_the_small_losses_of_the_architecture_page_change_the_gradient(name):
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    Path("mine.py").write_text(page.split("```python")[1].split("```")[0])
    line = SMALL_LOGS if name.startswith("IQL") else grpo_line(save_model(), write_rows(prompts()))
    line = *line, "--trainer.max_steps=1", "--trainer.limit_val_batches=0", "--trainer.limit_test_batches=0"
    plain, changed = (report(fit(*line, *more))["results"]["train"] for more in ((), [f"--model=mine.{name}"]))
    assert changed["grad_norm"] != plain["grad_norm"]


def test_a_loss_that_is_added_to_grpo_reaches_answers_whose_advantage_is_zero():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    Path("mine.py").write_text(
        page.split("```python")[1].split("```")[0] + "def one(prompts): return [1] * len(prompts)"
    )
    line = *grpo_line(save_model(), write_rows(prompts()), "mine.py:one"), "--model=mine.GRPOWithPenalty"
    run = fit(*line, "--trainer.max_steps=1", "--trainer.limit_val_batches=0", "--trainer.limit_test_batches=0")
    train = report(run)["results"]["train"]
    assert train["no_signal"] == 1
    assert min(train["grad_norm"], train["penalty"]) > 0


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


def test_the_new_task_is_learned_by_sft_and_goes_on_with_rloo(capsys):
    task = ("--data=sums.Sums", "--data.largest=4", "--data.test_fraction=0.2", "--model.max_new_tokens=3")
    task += ("--data.val_fraction=0.2", "--trainer.accelerator=cpu")
    small = (f"--model.model_name_or_path={save_model()}", "--model.lr=1e-2", "--trainer.max_steps=60")
    small += ("--model.warmup_steps=0", "--model.lr_decay=constant")
    watched = ("--early_stopping.monitor=val/error", "--trainer.val_check_interval=5", "--early_stopping.patience=null")
    warm = fit("--config=sft.yaml", *task, *small, *watched, name="warm")
    results = report(warm)["results"]
    errors = scalars(warm, "val/error")
    assert results["val"]["error"] == pytest.approx(min(errors.values()))
    assert min(errors.values()) < max(errors.values())
    headline = f"On the test split, {results['test']['accuracy']:.0%} of the sums are right, and the mean error is"
    assert headline in capsys.readouterr().out
    assert headline in (warm / "report.html").read_text()
    assert report(warm)["dataset"]["rows"] == 25
    assert results["train"]["loss"] < results["val_before"]["loss"] / 2
    start = (f"--model.model_name_or_path={warm}/export", "--trainer.max_steps=2")
    after = report(fit("--config=grpo.yaml", "--model=rloo.RLOO", *task, *start))["results"]
    assert after["test_before"]["accuracy"] == results["test"]["accuracy"]
    assert after["test_before"]["reward/closeness"] > 0.2


def test_distillation_brings_the_student_close_to_its_teacher():
    teacher = fit(*sft_line(save_model(), write_rows(chats())), "--trainer.max_steps=12", name="teacher") / "export"
    line = ("--config=grpo.yaml", "--model=distill.Distill", f"--model.teacher={teacher}", "--trainer.accelerator=cpu")
    line += (f"--model.model_name_or_path={save_model()}", "--data=TextData", f"--data.path={write_rows(prompts())}")
    line += ("--model.lora=null", "--model.lr=1e-2", "--model.max_new_tokens=2", "--trainer.max_steps=30")
    run = fit(*line, "--trainer.val_check_interval=30")
    divergences = list(scalars(run, "train/teacher_kl").values())
    assert divergences[-1] < 0.6 * divergences[0]
    assert not any(name.startswith("teacher") for name in weights(run))
    assert len(Path("distill.py").read_text().splitlines()) < 80


@pytest.mark.usefixtures("brief_estimates")
def test_cql_beats_the_log_and_its_clone_and_is_exported():
    line = (*SMALL_LOGS, "--model=cql.CQL", "--data.generated_steps=10000", "--data.test_episodes=10")
    run = fit(*line, "--trainer.max_steps=1500", "--trainer.val_check_interval=500", "--data.val_episodes=5")
    results = report(run)["results"]
    for name in ("behaviour", "behaviour_cloning"):
        assert results["test"]["return"] > 2 * results["baselines"][name]["return"]
    assert load_policy(run / "export").act([0, 0, 0.1, 1]) == 1  # the cart goes under the falling pole
    cli("fit", f"--config={run}/config.yaml", "--ckpt_path=last", "--trainer.max_steps=1501")
    assert report(run)["updates"] == 1501


def test_a_subclass_is_trained_with_the_settings_that_it_passes_up():
    Path("twice.py").write_text(
        "from litpolicy.lightning_modules import GRPO\n"
        "class Twice(GRPO):\n"
        "    def __init__(self, model_name_or_path: str, num_generations: int = 2, **settings):\n"
        "        super().__init__(model_name_or_path, num_generations=2 * num_generations, **settings)\n"
    )
    run = fit(*grpo_line(save_model(), write_rows(prompts())), "--model=twice.Twice", SAVE_STEPS)
    assert len(torch.load(run / "steps.pt")[0]["samples"]) == 4 * 2 * 3

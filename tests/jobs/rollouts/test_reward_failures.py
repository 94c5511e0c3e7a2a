"""Whatever a reward does, the run says so, loses nothing, and resumes to the unbroken run's result."""

from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.callbacks import terminate_after
from support.jobs import job, outcome
from support.rollouts.failing_rewards import RUN, WHOLE, line_for
from support.running import cli, report, scalars


def result_of(run):
    return outcome(run), scalars(run, "val/reward"), scalars(run, "train/reward")


@pytest.fixture(scope="module")
def unbroken():
    """Give the result of a line that nothing breaks. Each line is trained once."""

    @cache
    def result(*line):
        cli(*line, "--name=whole")
        return result_of(WHOLE)

    return result


@pytest.mark.parametrize(
    ("algorithm", "workers", "fault", "said"),
    [
        ("grpo", 1, "exit, training, 1", "The reward plain raised SystemExit() (at failing_rewards.py"),
        ("grpo", 2, "exit, validation, 3", "raised SystemExit()"),
        ("ppo", 1, "interrupt, training, 5", "raised KeyboardInterrupt()"),
        ("ppo", 1, "raise, validation, 3", "raised ZeroDivisionError: the user's own bug"),
        ("grpo", 1, "hang, validation, 6", "took longer than model.reward_timeout=2"),
        ("grpo", 1, "raise, test, 6", "raised ZeroDivisionError"),
    ],
)
def test_a_failure_gives_the_short_error_and_the_same_line_ends_as_an_unbroken_run(
    refused, monkeypatch, unbroken, algorithm, workers, fault, said
):
    expected = unbroken(*line_for(algorithm))
    line = *line_for(algorithm), f"--model.reward_workers={workers}"
    monkeypatch.setenv("FAULT", fault)
    assert said in refused(*line, status=2 if "hang" in fault else 1)
    monkeypatch.delenv("FAULT")
    cli(*line)
    assert result_of(RUN) == expected


@pytest.mark.parametrize(
    ("reward", "way", "said"),
    [("in_a_task", "raise", "ZeroDivisionError at"), ("plain", "abstain", "")],
)
def test_a_validation_without_any_reward_is_passed_over(monkeypatch, reward, way, said):
    monkeypatch.setenv("FAULT", f"{way}, validation, 3")
    monkeypatch.setattr("litpolicy.rollouts.rewards.runner.time", SimpleNamespace(sleep=lambda seconds: None))
    cli(*line_for(reward=reward), "--model.on_reward_error=skip", "--early_stopping.patience=1")
    assert said in report(RUN)["warnings"][0]
    assert (report(RUN)["updates"], report(RUN)["best_update"]) == (6, 6)
    assert any("at update 3 gave no val/reward" in warning for warning in report(RUN)["warnings"])


def test_a_mistyped_monitor_saves_the_run_before_it_stops_it(refused, unbroken):
    assert "there is no val/rewad" in refused(*line_for(), "--early_stopping.monitor=val/rewad")
    assert (RUN / "checkpoints/last.ckpt").is_file()
    cli(*line_for())
    assert result_of(RUN) == unbroken(*line_for())


def test_a_reward_that_changes_the_process_changes_nothing(monkeypatch, unbroken):
    expected = unbroken(*line_for())
    monkeypatch.setenv("FAULT", "meddle, training, 1")
    cli(*line_for())
    assert result_of(RUN) == expected


def test_a_reward_keeps_the_folder_that_its_import_chose_and_the_run_keeps_its_own():
    Path("judge").mkdir()
    Path("judge/weight.txt").write_text("2")
    Path("judge/mine.py").write_text(
        "import os, torch\nos.chdir(os.path.dirname(__file__))\ntorch.set_grad_enabled(False)\n"
        "def reward(completion_ids): return [int(open('weight.txt').read()) * ids[0] for ids in completion_ids]"
    )
    cli(*line_for(), "--model.rewards=judge/mine.py:reward", "--trainer.max_steps=1")
    assert report(RUN)["results"]["train"]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("flag", "status", "said"),
    [
        ("--model.rewards=script.py:reward", 2, "loading script.py:reward raised SystemExit(0) (at script.py, line 1)"),
        ("--model.rewards=broken.py:reward", 1, "raised KeyError: 'JUDGE_URL' (at broken.py, line 1"),
        ("--trainer.callbacks+=quitter.Quit", 1, "quitter.py, line 3 raised SystemExit(0) before the run had finished"),
    ],
)
def test_other_code_that_exits_does_not_look_like_a_finished_run(refused, flag, status, said):
    Path("script.py").write_text("raise SystemExit(0)")
    Path("broken.py").write_text("URL = {}['JUDGE_URL']")
    Path("quitter.py").write_text(
        "import lightning\nclass Quit(lightning.Callback):\n  def on_train_end(self, *_): raise SystemExit(0)"
    )
    assert said in refused(*line_for(), "--trainer.max_steps=1", flag, status=status)


def test_a_signal_in_the_evaluation_before_training_stops_at_once(monkeypatch):
    monkeypatch.setenv("FAULT", "signal, before, 0")
    with pytest.raises(SystemExit, match="143"):
        cli(*line_for())


@pytest.mark.parametrize("stopped_after", [4, None])
def test_after_a_reward_is_fixed_the_best_weights_are_scored_again(unbroken, stopped_after):
    """The fix is in a file that the reward reads, where no comparison of code or settings would see it."""
    Path("bonus.txt").write_text("100")
    Path("mine.py").write_text(
        "def reward(completion_ids, trainer_state):\n"
        "    bonus = int(open('bonus.txt').read()) * (trainer_state.global_step == 3)\n"
        "    return [bonus + trainer_state.global_step + ids[0] / 1000 for ids in completion_ids]"
    )
    line = *line_for(), "--model.rewards=mine.py:reward"
    if stopped_after:
        with pytest.raises(SystemExit, match="143"):
            cli(*line, *terminate_after(stopped_after))
    else:
        cli(*line)
        assert report(RUN)["best_update"] == 3
    Path("bonus.txt").write_text("0")
    cli(*line)
    facts = report(RUN)
    assert facts["best_update"] == 6
    assert 6 < facts["results"]["val"]["reward"] < 7
    (warning,) = facts["warnings"]
    assert "scored again, and have val/reward 3." in warning
    assert "not 103." in warning
    assert set(facts["results"]["superseded"]) == {"val_before", "test_before"}
    expected, *_ = unbroken(*line)
    assert outcome(RUN)["export"]["adapter_model.safetensors"] == expected["export"]["adapter_model.safetensors"]


def test_a_change_of_the_validation_rows_is_noticed_too():
    cli(*job("sft"), "--trainer.max_steps=4", "--data.batch_size=1", "--name=run")
    cli(*job("sft"), "--trainer.max_steps=8", "--data.batch_size=1", "--trainer.limit_val_batches=1", "--name=run")
    assert "were scored again, and have val/loss" in report(RUN)["warnings"][0]


@pytest.mark.parametrize("update", [2, 4])
def test_a_validation_at_an_epochs_end_is_made_up_for_too(refused, monkeypatch, unbroken, update):
    by_epochs = "--trainer.max_steps=-1", "--trainer.max_epochs=2", "--trainer.check_val_every_n_epoch=1"
    line = *line_for(), *by_epochs, "--trainer.val_check_interval=1.0", "--trainer.accumulate_grad_batches=2"
    expected, *_ = unbroken(*line)
    monkeypatch.setenv("FAULT", f"raise, validation, {update}")
    refused(*line, status=1)
    monkeypatch.delenv("FAULT")
    cli(*line)
    assert outcome(RUN) == expected

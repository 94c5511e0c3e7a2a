"""A run, used later: from elsewhere, on another day, launched again, or from a folder that is read-only."""

import datetime
import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

from support.callbacks import terminate_after
from support.jobs import job, outcome, plain_sft
from support.models import CHATML, chats, save_model, write_rows
from support.running import cli, report
from support.tables.logs import SMALL_LOGS

RUN = Path("runs/run/version_0")
SHORT = "--trainer.max_steps=4", "--trainer.val_check_interval=2", "--name=run"


def answers(*arguments):
    cli("predict", *arguments, "--output=answers.jsonl")
    return list(pd.read_json("answers.jsonl", lines=True)["answer"])


def test_without_a_runs_weights_a_command_says_that_the_model_is_untrained(capsys):
    cli(*plain_sft(), *SHORT)
    shutil.copy(RUN / "config.yaml", "copy.yaml")
    training_line = [flag for flag in job("sft")[1:] if "ckpt_path" not in flag]
    for command_name, flags, untrained in (
        ("predict", training_line, True),
        ("test", training_line, True),
        ("predict", ["--config=copy.yaml"], False),
        ("test", ["--config=copy.yaml", "--ckpt_path=best"], False),
        ("test", [f"--config={RUN}/config.yaml"], False),
    ):
        capsys.readouterr()
        cli(command_name, *flags)
        assert ("this is the untrained starting model" in capsys.readouterr().out) == untrained


@pytest.mark.parametrize("lora", ["{r: 2}", "null"])
def test_the_weights_decide_whether_a_model_is_the_runs_and_not_its_path(refused, lora):
    cli(*plain_sft(), *SHORT, f"--model.lora={lora}", "--model.lr=0.05")
    stored = f"--config={RUN}/config.yaml"
    expected = answers(stored)
    assert answers(stored, "--model.model_name_or_path=model/") == expected
    os.rename("model", "moved")
    assert answers(stored, "--model.model_name_or_path=./moved") == expected
    cli("fit", stored, "--model.model_name_or_path=moved", "--ckpt_path=last", "--trainer.max_steps=6")
    assert report(RUN)["updates"] == 6
    save_model(folder="other", initializer_range=0.2)
    assert "other has other weights" in refused("predict", stored, "--model.model_name_or_path=other")


@pytest.mark.parametrize("how", ["from elsewhere", "after the project has moved", "with the runs kept apart"])
def test_a_run_finds_its_model_data_and_reward_from_any_folder(monkeypatch, tmp_path, how):
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    Path("mine.py").write_text("from support.rewards import even_share")
    root = tmp_path / "scratch" if how == "with the runs kept apart" else Path("runs")
    brief = "--trainer.max_steps=1", "--model.eval_generations=0", "--model.max_new_tokens=3"
    cli(*job("grpo"), *SHORT, *brief, "--model.rewards=mine.py:even_share", f"--trainer.default_root_dir={root}")
    expected = answers(f"--config={root}/run/version_0/config.yaml")
    monkeypatch.chdir(tmp_path)
    if how == "after the project has moved":
        project = project.rename("moved")
    run = project / root / "run/version_0"
    assert str(tmp_path / "project") not in json.dumps(report(run)["config"])
    assert answers(f"--config={run}/config.yaml") == expected
    cli("fit", f"--config={run}/config.yaml", "--ckpt_path=last", "--trainer.max_steps=2")
    assert (report(run)["updates"], report(run)["warnings"]) == (2, [])


@pytest.mark.parametrize("algorithm", ["iql", "sft", "ppo"])
def test_a_relaunch_of_a_finished_run_loses_nothing_at_any_moment(algorithm):
    cli(*job(algorithm), *SHORT)
    Path(RUN, "export/notes").mkdir()
    for name in ("notes/eval.txt", "model_q4.safetensors"):
        Path(RUN, "export", name).write_text("mine")
    kept = [RUN / "train_report.json", RUN / "report.html", *(f for f in RUN.glob("export/**/*") if f.is_file())]
    before, whole = [file.read_bytes() for file in kept], outcome(RUN)
    with pytest.raises(SystemExit, match="143"):
        cli(*job(algorithm), *SHORT, "--trainer.callbacks+=support.callbacks.TerminateInTest")
    assert [file.read_bytes() for file in kept] == before
    cli(*job(algorithm), *SHORT)
    assert outcome(RUN) == whole
    assert all(file.is_file() for file in kept)


def test_a_new_export_replaces_the_old_weights_and_keeps_an_edited_card():
    cli(*plain_sft(), *SHORT)
    cli(*plain_sft(), *SHORT)
    card = RUN / "export/README.md"
    card.write_text(edited := card.read_text().replace("# SFT policy", "# My model"))
    cli(*plain_sft(), *SHORT, "--export.merge_lora=true")
    assert [file.name for file in RUN.glob("export/*.safetensors")] == ["model.safetensors"]
    assert not (RUN / "export/adapter_config.json").exists()
    assert [file.read_text() for file in RUN.glob("export/README.*.md")] == [edited]
    assert "AutoPeftModel" not in card.read_text()


def test_an_export_outlives_its_deleted_checkpoints(refused):
    line = *plain_sft(), *SHORT, "--early_stopping.mode=max"  # so that the best weights are not the last
    cli(*line)
    before = outcome(RUN)
    assert before["report"]["best_update"] == 2
    (RUN / "checkpoints/best.ckpt").unlink()
    assert "only its export still has the best weights" in refused(*line)
    shutil.rmtree(RUN / "checkpoints")
    cli(*line, "--model.lr=0.1")
    assert outcome(RUN) == before
    assert Path("runs/run/version_1/export").is_dir()


@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
def test_a_template_that_prints_the_date_resumes_on_another_day(monkeypatch, capsys, algorithm):
    class Day(datetime.date):
        @classmethod
        def today(cls):
            return cls(2031, 5, int(os.environ["DAY"]))

    line = *job(algorithm), *SHORT, "--model.max_new_tokens=2", "--model.gradient_checkpointing=false"
    save_model(template="{{ strftime_now('%d %b %Y %H:%M') }}" + CHATML)
    monkeypatch.setattr("litpolicy.lm.model.date", Day)
    monkeypatch.setenv("DAY", "1")
    cli(*line, "--name=whole")
    with pytest.raises(SystemExit, match="143"):
        cli(*line, *terminate_after(3))
    monkeypatch.setenv("DAY", "2")
    cli(*line)
    assert outcome(RUN) == outcome(Path("runs/whole/version_0"))
    assert "01 May 2031" in (RUN / "export/README.md").read_text()
    capsys.readouterr()
    cli(*line, "--trainer.max_steps=1", "--name=new")
    assert "02 May 2031" in capsys.readouterr().out  # and not the rows that the cache has from the day before


def test_a_prompt_with_a_carriage_return_is_one_row_of_the_csv():
    cli(*plain_sft(), *SHORT)
    rows = write_rows([{"prompt": "a\r=1+1"}, *chats(2)], "new.jsonl")
    cli("predict", f"--config={RUN}/config.yaml", f"--data.path={rows}", "--output=out.csv")
    assert list(pd.read_csv("out.csv")["row"]) == [0, 1, 2]


@pytest.mark.parametrize("task", ["symbolic", "logs"])
def test_a_task_that_remembers_or_plays_is_not_taken_to_have_changed(task):
    line = "fit", *SMALL_LOGS, "--data.generated_steps=500"
    if task == "symbolic":
        small = f"--model.model_name_or_path={save_model()}", "--model.max_new_tokens=9", "--data.batch_size=32"
        line = "fit", "--config=ppo.yaml", *small, "--early_stopping.monitor=val/best_r2", "--trainer.accelerator=cpu"
    line = *line, *SHORT, "--trainer.max_steps=6", "--ckpt_path=last"
    cli(*line, "--name=whole")
    with pytest.raises(SystemExit, match="143"):
        cli(*line, *terminate_after(5))
    cli(*line)
    assert outcome(RUN) == outcome(Path("runs/whole/version_0"))

"""A run, used later: from elsewhere, on another day, launched again, or from a folder that is read-only."""

import csv
import datetime
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pandas as pd
import pytest
from lightning.pytorch import Trainer

from litpolicy.callbacks import Predictions
from litpolicy.lightning_modules.language import held_model
from support.callbacks import terminate_after
from support.jobs import ALGORITHMS, finish, job, outcome, start
from support.logs import SMALL_LOGS
from support.models import CHATML, chats, save_model, write_rows
from support.running import QUIET, cli, command, report

RUN = Path("runs/run/version_0")
SHORT = "--trainer.max_steps=4", "--trainer.val_check_interval=2", "--name=run"


def answers(*arguments):
    cli("predict", *arguments, "--output=answers.jsonl")
    return list(pd.read_json("answers.jsonl", lines=True)["answer"])


@pytest.mark.parametrize("command_name", ["predict", "test"])
def test_without_a_runs_weights_a_command_says_that_the_model_is_untrained(capsys, command_name):
    cli(*job("sft"), *SHORT)
    shutil.copy(RUN / "config.yaml", "copy.yaml")
    training_line = [flag for flag in job("sft")[1:] if "ckpt_path" not in flag]
    for flags, untrained in (
        (["--config=copy.yaml"], False),
        (training_line, True),
        (["--config=copy.yaml", "--ckpt_path=best"], False),
        ([f"--config={RUN}/config.yaml"], False),
    ):
        capsys.readouterr()
        cli(command_name, *flags)
        assert ("this is the untrained starting model" in capsys.readouterr().out) == untrained


@pytest.mark.parametrize("lora", ["{r: 2}", "null"])
def test_the_weights_decide_whether_a_model_is_the_runs_and_not_its_path(refused, lora):
    cli(*job("sft"), *SHORT, f"--model.lora={lora}", "--model.lr=0.05")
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
    cli(*job("grpo"), *SHORT, "--model.rewards=mine.py:even_share", f"--trainer.default_root_dir={root}")
    expected = answers(f"--config={root}/run/version_0/config.yaml")
    monkeypatch.chdir(tmp_path)
    if how == "after the project has moved":
        project = project.rename("moved")
    run = project / root / "run/version_0"
    assert str(tmp_path / "project") not in json.dumps(report(run)["config"])
    assert answers(f"--config={run}/config.yaml") == expected
    cli("fit", f"--config={run}/config.yaml", "--ckpt_path=last", "--trainer.max_steps=6")
    assert (report(run)["updates"], report(run)["warnings"]) == (6, [])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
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
    cli(*job("sft"), *SHORT)
    cli(*job("sft"), *SHORT)
    card = RUN / "export/README.md"
    card.write_text(edited := card.read_text().replace("# SFT policy", "# My model"))
    cli(*job("sft"), *SHORT, "--export.merge_lora=true")
    assert [file.name for file in RUN.glob("export/*.safetensors")] == ["model.safetensors"]
    assert not (RUN / "export/adapter_config.json").exists()
    assert [file.read_text() for file in RUN.glob("export/README.*.md")] == [edited]
    assert "AutoPeftModel" not in card.read_text()


def test_an_export_outlives_its_deleted_checkpoints(refused):
    line = *job("sft"), *SHORT, "--early_stopping.mode=max"  # so that the best weights are not the last
    cli(*line)
    before = outcome(RUN)
    assert before["report"]["best_update"] == 2
    (RUN / "checkpoints/best.ckpt").unlink()
    assert "only its export still has the best weights" in refused(*line)
    shutil.rmtree(RUN / "checkpoints")
    cli(*line, "--model.lr=0.1")
    assert outcome(RUN) == before
    assert Path("runs/run/version_1/export").is_dir()


def test_a_read_only_run_is_scored_and_whatever_would_write_there_is_refused_first():
    cli(*job("sft"), *SHORT, "--name=whole")
    with pytest.raises(SystemExit, match="143"):
        cli(*job("sft"), *SHORT, *terminate_after(3))
    subprocess.run(["chmod", "-R", "a-w", RUN], check=True)
    stored = f"--config={RUN}/config.yaml"
    for arguments, status in (
        (("test", stored), 0),
        (("predict", stored, "--output=answers.csv"), 0),
        (("predict", stored), 2),
        ((*job("sft"), *SHORT), 2),
    ):
        assert finish(start(*arguments, privileged=False)) == [status], Path("process0.log").read_text()
        output = Path("process0.log").read_text()
        assert (f"Error: Cannot write in {RUN}" in output and "Model: " not in output) == bool(status)
    subprocess.run(["chmod", "-R", "u+w", RUN], check=True)
    cli(*job("sft"), *SHORT)
    assert outcome(RUN) == outcome(Path("runs/whole/version_0"))


def test_a_folder_that_turns_read_only_in_training_gives_the_short_error():
    line = *job("sft"), *SHORT, "--trainer.callbacks+=support.callbacks.MakeReadOnly"
    assert finish(start(*line, privileged=False)) == [2]
    assert "Traceback" not in Path("process0.log").read_text()
    assert "Permission denied" in Path("process0.log").read_text().splitlines()[-1]
    subprocess.run(["chmod", "-R", "u+w", RUN], check=True)


def test_ctrl_c_during_the_imports_ends_without_a_traceback():
    process = subprocess.Popen(command("fit", "--config=iql.yaml"), stderr=subprocess.PIPE, text=True)
    while "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text():
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    assert (process.communicate(timeout=60)[1], process.returncode) == ("", 130)


@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
def test_a_template_that_prints_the_date_resumes_on_another_day(monkeypatch, capsys, algorithm):
    class Day(datetime.date):
        @classmethod
        def today(cls):
            return cls(2031, 5, int(os.environ["DAY"]))

    line = *job(algorithm), *SHORT
    save_model(template="{{ strftime_now('%d %b %Y %H:%M') }}" + CHATML)
    monkeypatch.setattr("litpolicy.lm.model.date", Day)
    monkeypatch.setattr(held_model, "date", Day)
    monkeypatch.setenv("DAY", "1")
    cli(*line, "--name=whole")
    with pytest.raises(SystemExit, match="143"):
        cli(*line, *terminate_after(3))
    monkeypatch.setenv("DAY", "2")
    cli(*line)
    assert outcome(RUN) == outcome(Path("runs/whole/version_0"))
    assert "01 May 2031" in (RUN / "export/README.md").read_text()
    capsys.readouterr()
    cli(*line, "--name=new")
    assert "02 May 2031" in capsys.readouterr().out  # and not the rows that the cache has from the day before


@pytest.mark.parametrize("text", ["a\r=1+1", "\r=1+1", " =1+1", "\n@x", "a\r\nb", 'a",=1+1', "＝1+1", "-", "plain"])
def test_a_predicted_csv_keeps_each_text_in_its_cell_and_as_text(text):
    writer, trainer = Predictions("out.csv"), Trainer(accelerator="cpu", **QUIET)
    writer.on_predict_batch_end(trainer, None, pd.DataFrame({"row": [0], text: [text], "note": ["end"]}), None, 0)
    writer.on_predict_end(trainer, None)
    with open("out.csv", newline="") as file:
        header, row = csv.reader(file)
    for cell in (header[1], row[1]):
        assert cell.removeprefix("'") == text
        assert not cell.lstrip().startswith(("=", "+", "-", "@", "＝"))
    assert row[::2] == ["0", "end"]


def test_a_prompt_with_a_carriage_return_is_one_row_of_the_csv():
    cli(*job("sft"), *SHORT)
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

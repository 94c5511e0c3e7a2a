"""A stored run means its own weights and files, and no command writes over a file of the user's."""

import json
import shutil
from pathlib import Path

import pytest

from support.models import chats, grpo_line, prompts, save_model, write_rows
from support.running import ROOT, cli, fit

PAYS = "def reward(completions):\n    return [{}] * len(completions)\n"


@pytest.fixture
def stored():
    shutil.copytree(ROOT / "tests/stored/v1", ".", dirs_exist_ok=True)


def test_output_replaces_only_an_unchanged_output_that_is_no_input(stored, refused):
    Path("data").mkdir()
    for name in ("data/a.jsonl", "b.jsonl", "notes.jsonl"):
        write_rows(chats(2), name)
    run = "--config=sft/config.yaml"
    cli("predict", run, "--data.path=b.jsonl", "--output=out.jsonl")
    cli("predict", run, "--data.path=b.jsonl", "--output=out.jsonl")
    before = {file: file.read_bytes() for file in Path().rglob("*.jsonl")}
    for command, path, output in [
        ("predict", "data", "data/a.jsonl"),
        ("predict", "data", "data/new.jsonl"),
        ("predict", "[data/a.jsonl, {path: b.jsonl}]", "b.jsonl"),
        ("predict", "b.jsonl", "rows.jsonl"),
        ("predict", "o*.jsonl", "data/../out.jsonl"),
        ("test", "rows.jsonl", "notes.jsonl"),
    ]:
        assert f"output: {output}" in refused(command, run, f"--data.path={path}", f"--output={output}")
    assert {file: file.read_bytes() for file in Path().rglob("*.jsonl")} == before

    config = Path("sft/config.yaml").read_text()
    Path("sft/config.yaml").write_text(config.replace("rows.jsonl", "out.jsonl"))  # as if trained on its own answers
    assert "is the input" in refused("predict", run, "--data.path=b.jsonl", "--output=out.jsonl")
    Path("sft/config.yaml").write_text(config)
    Path("out.jsonl").write_text(Path("out.jsonl").read_text().replace('"note":""', '"note":"checked"'))
    assert "Delete it first" in refused("predict", run, "--data.path=b.jsonl", "--output=out.jsonl")


def test_a_stored_config_means_its_own_weights_and_files(monkeypatch, tmp_path, capsys, refused):
    def scored(*arguments):
        capsys.readouterr()
        cli("validate", *arguments)
        return capsys.readouterr().out

    for name, pay, count in (("elsewhere", 0.875, 40), ("project", 0.125, 24)):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        Path("paying.py").write_text(PAYS.format(pay))
        write_rows(prompts(count))
    short = "--trainer.max_steps=1", "--model.eval_generations=0", "--model.max_new_tokens=2"
    run = fit(*grpo_line(save_model(), reward="paying.py:reward"), *short).resolve()
    own = f"--config={run}/config.yaml"

    monkeypatch.chdir(tmp_path / "elsewhere")
    shutil.copy(run / "config.yaml", "copy.yaml")
    text = scored("--config=copy.yaml")
    assert f"Weights: {run}/checkpoints/best.ckpt" in text
    assert " 0.125" in text
    assert "of the 24 rows" in text
    assert " 0.875" in scored(own, "--model.rewards=paying.py:reward")  # a flag's path is meant from here
    assert "is both here and in" in refused("validate", own, "--model.rewards=paying.reward")

    Path("copy.yaml").write_text(Path("copy.yaml").read_text() + "# changed\n")
    assert "is a copy" in refused("validate", "--config=copy.yaml")
    shutil.copytree(run, "runs/run/version_0")
    assert "--working_folder" in refused("validate", "--config=runs/run/version_0/config.yaml")
    (tmp_path / "project/paying.py").unlink()
    assert "own paying.py is gone" in refused("validate", own)


def test_the_last_weights_do_not_stand_in_for_best_ones_that_are_gone(stored, refused):
    file = Path("sft/train_report.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"best_update": 1}))
    assert "no best.ckpt any more" in refused("test", "--config=sft/config.yaml")

"""No command scores a prompt that the model has been trained on, at any stage."""

import json
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

from support.models import chat, grpo_line, pair_line, save_model, sft_line, write_rows
from support.running import ROOT, cli, fit, report


def rows(count):
    return [{"prompt": chat(f"say {n}"), "chosen": "yes", "rejected": "no", "number": n} for n in range(count)]


def scored(run, command="test", *flags):
    cli(command, f"--config={run}/config.yaml", "--output=scored.jsonl", *flags)
    return set(pd.read_json("scored.jsonl", lines=True)["row"])


def held_out(run):
    return scored(run, "validate") | scored(run, "test")


def test_three_stages_on_a_growing_file_never_score_a_trained_prompt():
    shares = "--data.val_fraction=0.15", "--data.test_fraction=0.15"
    run = fit(*sft_line(save_model(), write_rows(rows(40))), *shares, "--seed_everything=1", name="sft")
    trained = set(range(40)) - held_out(run)
    stages = (
        (60, pair_line("dpo", run / "export", "rows.jsonl"), ("--data.test_fraction=0.4", "--export.merge_lora=true")),
        (70, grpo_line("runs/stage_60/version_0/export"), ("--model.environment=support.rollouts.agents.Uneven",)),
    )
    for count, line, flags in stages:
        write_rows(rows(count))
        run = fit(*line, *flags, f"--seed_everything={count}", "--trainer.max_steps=2", name=f"stage_{count}")
        now = held_out(run)
        assert len(now) == sum(report(run)["dataset"]["splits"][split] for split in ("val", "test")) > 5
        assert not now & trained
        trained |= set(range(count)) - now


def test_a_file_that_is_named_after_a_split_is_scored_without_its_trained_rows(capsys, refused):
    run = fit(*sft_line(save_model(), write_rows(rows(30), "dev.jsonl")))
    splits = report(run)["dataset"]["splits"]
    assert len(scored(run, "validate")) == splits["val"] + splits["test"]
    assert f"Dropped {splits['train']} rows: their prompt is among" in capsys.readouterr().out
    assert len(scored(run, "validate", "--data.score_all=true")) == 30
    trained = min(set(range(30)) - scored(run, "validate"))
    seen = write_rows(rows(30)[trained : trained + 1], "test.jsonl")
    assert "trained on every prompt" in refused("test", f"--config={run}/config.yaml", f"--data.path={seen}")


def test_a_run_that_goes_on_with_other_splits_does_not_score_its_trained_rows():
    line = sft_line(save_model(), write_rows(rows(40)))
    first = held_out(fit(*line))
    changes = "--data.test_fraction=0.5", "--model.allow_changed_data=true", "--trainer.max_steps=6"
    assert scored(fit(*line, *changes, "--ckpt_path=last")) <= first


@pytest.fixture
def stored_run():
    folder = ROOT / "tests/stored/v1-second-release"
    shutil.copytree(folder / "sft", "old")
    shutil.copytree(ROOT / "tests/stored/v1/model", "model")
    shutil.copy(folder / "rows.jsonl", "rows.jsonl")
    for file in map(Path, ("old/config.yaml", "old/export/adapter_config.json")):
        file.write_text(file.read_text().replace("/tmp/project", str(Path.cwd())))
    return Path("old")


@pytest.mark.parametrize("added", [0, 20])
def test_an_export_without_a_record_has_it_worked_out_from_its_report(stored_run, added):
    untrained = held_out(stored_run) | set(range(40, 40 + added))
    with Path("rows.jsonl").open("a") as file:
        file.writelines(json.dumps({"messages": chat(f"is {n} odd?", "no")}) + "\n" for n in range(added))
    run = fit(*sft_line(stored_run / "export"), "--data.val_fraction=0.2", "--data.test_fraction=0.2")
    now = held_out(run)
    assert len(now) >= 16
    assert now <= untrained


def test_a_checkpoint_without_a_record_has_it_worked_out_too(stored_run):
    shutil.copy("rows.jsonl", "test.jsonl")
    assert scored(stored_run, "test", "--data.path=test.jsonl") == held_out(stored_run)


def test_a_task_of_the_users_own_is_read_anew_when_a_file_that_it_imports_changes(monkeypatch, capsys):
    Path("own_task.py").write_text(
        "from litpolicy.datamodules import TextData\n\n\nclass Task(TextData):\n    def generate(self):\n"
        "        from own_words import WORD\n\n"
        "        return [{'prompt': f'{WORD} {n}', 'completion': ' yes'} for n in range(9)]\n"
    )
    for word in ("first", "another"):
        Path("own_words.py").write_text(f"WORD = '{word}'")
        monkeypatch.delitem(sys.modules, "own_words", raising=False)
        cli("preview", "--config=sft.yaml", f"--model.model_name_or_path={save_model()}", "--data=own_task.Task")
        assert word in capsys.readouterr().out


ENVIRONMENTS = """
class Named:
    def reset(self, level): return f"level {level}"
    def step(self, text): return "", float(len(text) % 2), True

class Keyed(Named):
    def reset(self, **row): return f"level {row['level']}"
"""


@pytest.mark.parametrize("kind", ["Named", "Keyed"])
def test_rows_that_differ_in_a_column_that_the_environment_does_not_read_share_a_split(kind):
    Path("levels.py").write_text(ENVIRONMENTS)
    file = write_rows([{"level": row % 20, "note": f"copy {row}"} for row in range(60)])
    line = *grpo_line(save_model(), file), f"--model.environment=levels.py:{kind}", "--model.eval_generations=0"
    cli("test", *line, "--data.test_fraction=0.3", "--output=scored.jsonl")
    tested = set(pd.read_json("scored.jsonl", lines=True)["row"])
    assert 0 < len(tested) < 40
    assert tested == {row for row in range(60) if row % 20 in {one % 20 for one in tested}}


def test_a_list_of_files_is_not_trained_on_its_test_file():
    write_rows(rows(30)[:20], "train.jsonl"), write_rows(rows(30)[20:], "test.jsonl")
    run = fit(*sft_line(save_model(), "[train.jsonl, test.jsonl]"), "--trainer.max_steps=2")
    assert scored(run) == set(range(20, 30))

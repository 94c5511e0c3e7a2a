"""A mix of sources, and the scoring of whole files, through the command line."""

import re
from pathlib import Path

import pandas as pd
import torch
from lightning.pytorch import Trainer

from litpolicy.datamodules import TextData
from litpolicy.lightning_modules import SFT
from litpolicy.tasks.market import generator
from support.models import chat, chats, grpo_line, prompts, save_model, sft_line, write_rows
from support.running import QUIET, SMALL_IQL, cli, fit, report, weights
from support.tables.logs import SMALL_LOGS, episodes, table

MIX = "[{path: a.jsonl, weight: 3}, {path: b.jsonl, weight: 1, name: other, columns: {instruction: q, completion: a}}]"


def mix_line():
    save_model(), write_rows(chats(10), "a.jsonl"), write_rows([{"q": f"Q{i}", "a": "A"} for i in range(20)], "b.jsonl")
    return *sft_line(rows=MIX), "--model.lr_decay=constant", "--model.lr=1e-3", "--model.val_answers=0"


def said(capsys):
    return "".join(capsys.readouterr())


def test_a_mix_resumes_exactly_and_is_found_from_another_folder(monkeypatch, capsys):
    line = mix_line()
    whole = fit(*line, "--trainer.max_steps=10", name="whole")
    sources = report(whole)["dataset"]["sources"]
    assert [(source["name"], source["rows"], source["share"]) for source in sources] == [
        ("a", 10, 0.75),
        ("other", 20, 0.25),
    ]
    broken = fit(*line, "--trainer.max_steps=6").resolve()
    expected = weights(whole)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    cli(
        "fit",
        "--config",
        broken / "config.yaml",
        "--trainer.max_steps=10",
        "--ckpt_path",
        broken / "checkpoints/last.ckpt",
    )
    resumed = max(Path("..").rglob("last.ckpt"), key=lambda file: file.stat().st_mtime_ns).parent.parent
    assert report(resumed)["updates"] == 10
    assert resumed.parent.name == "run"
    torch.testing.assert_close(weights(resumed), expected, rtol=0, atol=0)
    assert "75.0% of the draws" in said(capsys)


def test_a_runs_config_does_not_cut_a_test_file_down(capsys, refused):
    save_model(), write_rows(chats(60)), write_rows(chats(130)[60:], "test.jsonl")
    shares = "--data.val_fraction=0.15", "--data.test_fraction=0.15"
    limits = "--data.max_rows=60", "--data.max_val_rows=1", "--data.max_test_rows=2"
    config = fit(*sft_line(), *shares, *limits) / "config.yaml"
    assert re.search(r"Splits: train \d+, val 1 of \d+, test 2 of \d+\.", said(capsys))
    cli("test", "--config", config, "--data.path=test.jsonl")
    assert "Scoring 70 of the 70 rows of test.jsonl" in said(capsys)
    cli("test", "--config", config)
    assert re.search(r"Scoring 2 of the 60 rows .* add --data.score_all true", said(capsys))
    assert "data.score_all is for test and validate" in refused("fit", "--config", config, "--data.score_all=true")


def test_an_untrained_model_is_scored_on_a_whole_file(capsys):
    save_model(), write_rows(prompts(9), "dev.jsonl")
    cli("validate", *grpo_line(rows="dev.jsonl"))
    assert "Scoring 9 of the 9 rows of dev.jsonl" in said(capsys)


def test_a_market_file_named_test_is_scored_whole(capsys):
    generator.generate(1500, 0.25, 0)[0].to_csv("test.csv", index=False)
    config = fit(*SMALL_IQL, "--trainer.max_epochs=1") / "config.yaml"
    Path("other.csv").write_bytes(Path("test.csv").read_bytes())
    cli("test", "--config", config, "--data.path=test.csv")
    assert re.search(r"Scoring ([\d,]+) of the \1 transitions of test.csv, because of its name", said(capsys))
    cli("test", "--config", config, "--data.path=other.csv")
    assert "add --data.test_fraction 1 --data.val_fraction 0" in said(capsys)


def test_a_log_named_test_is_split_for_training_and_scored_without_those_rows(capsys, brief_estimates, refused):
    table(episodes(count=30)).to_csv("test.csv", index=False)
    run = fit(*SMALL_LOGS, "--data.path=test.csv")
    assert report(run)["dataset"]["splits"]["train"]["episodes"] > 20
    cli("test", "--config", run / "config.yaml")
    held_out = sum(report(run)["dataset"]["splits"][split]["transitions"] for split in ("val", "test"))
    assert re.search(
        rf"Scoring {held_out} of the \d+ transitions of test.csv: those that were not trained", said(capsys)
    )
    cli("test", "--config", run / "config.yaml", "--data.test_fraction=1", "--data.val_fraction=0")
    assert re.search(r"Scoring (\d+) of the \1 transitions of test.csv", said(capsys))
    assert "data.path" in refused("fit", *SMALL_LOGS, "--data.path=[a.csv, b.csv]")


def test_a_checkpoint_holds_nothing_of_a_table_in_memory():
    frame = pd.DataFrame([{"messages": chat(f"secret {i}", "yes")} for i in range(8)])
    data = TextData([{"path": frame, "weight": 1}, {"path": write_rows(chats(8)), "weight": 2}])
    trainer = Trainer(max_steps=1, accelerator="cpu", limit_val_batches=0, **QUIET)
    trainer.fit(SFT(save_model(), evaluate_before=False), datamodule=data)
    trainer.save_checkpoint("run.ckpt")
    stored = torch.load("run.ckpt", weights_only=True)["datamodule_hyper_parameters"]
    assert "path" not in stored
    assert data.arguments["path"][0] == {"path": "<DataFrame of 8 rows>", "weight": 1}
    assert b"secret" not in Path("run.ckpt").read_bytes()

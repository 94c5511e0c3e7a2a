"""Only the model, its card and its scores leave the machine, and not even those after a run that made it worse."""

import json
import re
from pathlib import Path

import pytest

from support.models import chats, save_model, sft_line, write_rows
from support.running import cli, fit, report

REPO = "--export.repo_id=tester/policy"
QUICK = "--trainer.max_steps=2", "--model.val_answers=0", "--model.test_answers=0", "--data.val_fraction=0.2"


def test_an_upload_has_none_of_the_users_files_and_no_local_path(hub, tmp_path):
    Path("clients").mkdir()
    rows = write_rows([*chats(45), {"messages": []}], str(tmp_path / "clients/acme.jsonl"))
    line = *sft_line(save_model(folder=tmp_path / "clients/base"), rows), *QUICK, "--model.lora={r: 2}"
    run = fit(*line)
    for name in ("notes.txt", "mine.json", "mine.safetensors"):
        (run / "export" / name).write_text("{}")
    fit(*line, REPO, "--ckpt_path=last")
    uploaded = hub.files["tester/policy"]
    model = {"adapter_model.safetensors", "adapter_config.json", "generation_config.json", "litpolicy.json"}
    tokenizer = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    assert set(uploaded) == {*model, *tokenizer, "README.md", "train_report.json"}
    assert not [name for name, content in uploaded.items() if re.search(rb"clients|acme", content)]
    assert json.loads(uploaded["train_report.json"])["results"] == report(run)["results"]
    assert uploaded["adapter_model.safetensors"] == (run / "export/adapter_model.safetensors").read_bytes()
    assert "clients/base" in (run / "export/adapter_config.json").read_text()  # here, it must still find its base


def test_a_formula_is_uploaded_without_the_plots_of_its_points(hub):
    cli("fit", "--config=formula.yaml", "--trainer.max_steps=1", "--model.num_generations=20", REPO)
    assert Path("runs/formula/version_0/export/fit.png").exists()
    assert "expressions.json" in hub.files["tester/policy"]
    assert not [name for name in hub.files["tester/policy"] if name.endswith(".png")]


@pytest.mark.plots
def test_a_run_that_ends_worse_says_that_first_and_uploads_nothing(hub, capsys):
    run = fit(*sft_line(save_model(), write_rows(chats(45))), *QUICK, "--model.lr=3", REPO)
    said = "This run ended worse than it began: on the test split, loss went from"
    assert hub.commits == []
    output = capsys.readouterr().out
    assert output.partition("Trained for")[0].splitlines()[-1].startswith(said)
    assert "Nothing was uploaded" in output
    assert report(run)["warnings"][0].startswith(said)
    assert f"<h1>{said}" in (run / "report.html").read_text()
    assert f"# SFT policy\n\n**{said}" in (run / "export/README.md").read_text()

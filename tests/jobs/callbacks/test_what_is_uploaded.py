"""Only the model, its card and its scores leave the machine, and not even those after a run that made it worse."""

import json
import math
import random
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


def results(rows=100, **metrics):
    """Results in which each metric moved by so many standard errors in validation and in the test."""
    found = {"changes": {}}
    for index, split in enumerate(("val", "test")):
        found[f"{split}_before"] = dict.fromkeys(metrics, 1.0)
        found[split] = {name: 1 + moves[index] / 10 for name, moves in metrics.items()}
        found["changes"][split] = {name: {"standard_error": 0.1, "rows": rows} for name in metrics}
    return found


@pytest.mark.parametrize(
    ("accuracy", "loss", "named"),
    [
        ((-3, -3), (-5, -5), "accuracy"),
        ((0, -3), (0, 0), "accuracy"),
        ((-1.5, -0.5), (0, 0), "accuracy"),
        ((0, 0), (9, 9), "loss"),
        ((0, 0), (math.nan, math.nan), "loss"),
        ((3, 3), (3, 3), None),
        ((1, -1.5), (-1, -1), None),
        ((0, 0), (0.001, 0.001), None),
    ],
)
def test_the_first_metric_that_has_moved_decides(accuracy, loss, named):
    from litpolicy.tasks.outcome import decline

    said = decline(results(accuracy=accuracy, loss=loss), ["accuracy", "loss"], ["loss"])
    assert (said and said.split()[4]) == named


@pytest.mark.parametrize("rows", [3, 100])
def test_noise_is_seldom_taken_for_a_decline(rows):
    from litpolicy.tasks.outcome import decline

    rng = random.Random(0)

    def t():
        return rng.gauss() / (rng.gammavariate((rows - 1) / 2, 2) / (rows - 1)) ** 0.5

    runs = [results(rows, reward=(max(t(), t(), t()), t())) for _ in range(1000)]
    assert sum(decline(run, ["reward"], []) is not None for run in runs) < 70

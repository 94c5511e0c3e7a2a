import base64
import re
import shlex
from html.parser import HTMLParser
from pathlib import Path

import pytest

from litpolicy.lightning_modules.core import record
from support.callbacks import terminate_after
from support.jobs import finish, in_a_fork, start
from support.models import chat, grpo_line, ppo_line, save_model, sft_line, write_rows
from support.running import SMALL_IQL, cli, fit, in_subprocess, report, scalars

ATTACK = '<script>alert(1)</script><img src="http://example.invalid/x">'


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed((run / "report.html").read_text())

    @property
    def pictures(self):
        return {found.get("alt"): found["src"] for tag, found in self.tags if tag == "img"}

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(("line", "measure"), [(sft_line, "loss"), (grpo_line, "reward")])
@pytest.mark.plots
def test_a_language_run_shows_before_and_after_and_its_text_stays_text(line, measure):
    rows = [{"messages": chat(f"{i} {ATTACK}", "<b>yes</b>")} for i in range(30)]
    run = fit(*line(save_model(), write_rows([*rows, {"messages": chat("")}], "<i>.jsonl")))
    page, results = Page(run), report(run)["results"]
    before, after = (f"{results[split][measure]:.4g}" for split in ("test_before", "test"))
    for part in (f"{measure} went from {before} before training to {after}.", "Before training", "After training"):
        assert part in page.text
    for part in (ATTACK, "<b>yes</b>", "<i>.jsonl", "1 of 31 rows are dropped"):
        assert part in page.text
    assert not {"script", "i", "link"} & {tag for tag, _ in page.tags}
    assert all(source.startswith("data:image/") for source in page.pictures.values())
    assert {measure, "grad_norm"} <= set(page.pictures)


@pytest.mark.plots
def test_a_market_run_shows_its_baselines_and_a_command_that_repeats_it():
    run = fit(*SMALL_IQL, name="my run")
    page, results = Page(run), report(run)["results"]
    assert all(
        name in page.text for name in (*results["baselines"], "Verdict", "market is generated", "Most important")
    )
    assert page.pictures["equity"].startswith("data:image/png;base64,")
    curves = {name: base64.b64decode(page.pictures[name].partition(",")[2]) for name in ("total_return", "q_loss")}
    assert (b"%</text>" in curves["total_return"], b"%</text>" in curves["q_loss"]) == (True, False)
    assert set(results["baselines"]) - set(results["gains"]) == {"planted_rule"}
    cli(*shlex.split(re.search(r"litpolicy (fit .*)", page.text)[1]))
    assert report(Path("runs/my run/version_1"))["results"] == results


@pytest.mark.plots
def test_curves_outlive_a_restart_and_stay_small(monkeypatch):
    def curves(run):
        """The corners of the training line and of the validation line, in the plot of one loss."""
        picture = base64.b64decode(Page(run).pictures["q_loss"].partition(",")[2]).decode()
        lines = re.findall(r'<path d="([^"]+)"[^>]*stroke-width: 1.5', picture)
        return [re.findall(r"[ML] [\d. ]+", line) for line in lines]

    monkeypatch.setattr(record, "MAX_POINTS", 8)
    line = (*SMALL_IQL, "--trainer.log_every_n_steps=1")
    with pytest.raises(SystemExit, match="143"):
        fit(*line, *terminate_after(10))
    resumed = curves(fit(*line, "--ckpt_path=last"))
    assert resumed == curves(fit(*line, name="unbroken"))
    assert [len(corners) for corners in resumed] == [8, 2]


@pytest.mark.parametrize("line", [sft_line, ppo_line])
def test_the_terminal_shows_nothing_but_our_own_lines(line):
    """One is a new interpreter, so that what the imports print counts too."""
    rows = write_rows([{"messages": chat(f"say {i}", "yes")} for i in range(30)])
    arguments = "fit", *line(save_model(), rows), "--model.lora.r=2", "--trainer.max_steps=2"
    if line is ppo_line:
        result = in_subprocess(*arguments)
        shown, errors = result.stdout, result.stderr
    else:
        apart = "import os; os.dup2(os.open('errors.log', os.O_WRONLY | os.O_CREAT), 2)"
        shown = in_a_fork(f"{apart}; from litpolicy.cli import main; main({list(arguments)})")
        errors = Path("errors.log").read_text()
    assert [text for text in errors.splitlines() if text and not text.startswith("Training:")] == []
    assert "report.html" in shown


def test_other_loggers_get_what_tensorboard_gets(monkeypatch):
    import pandas as pd

    monkeypatch.setenv("TRACKIO_DIR", str(Path("trackio").resolve()))
    Path("loggers.yaml").write_text(
        "trainer:\n  logger:\n  - {class_path: CSVLogger, init_args: {save_dir: csv}}\n"
        "  - {class_path: TrackioLogger, init_args: {project: mine, name: first}}\n"
    )
    assert finish(start("fit", *SMALL_IQL, "--config=loggers.yaml")) == [0]
    from trackio.sqlite_storage import SQLiteStorage

    # Trackio reads its variable once, on import, and TRL may have imported it for an earlier test.
    monkeypatch.setattr("trackio.sqlite_storage.TRACKIO_DIR", Path("trackio").resolve())
    tracked = pd.DataFrame(SQLiteStorage.get_logs("mine", "first"))
    for logged in (tracked, pd.read_csv("csv/lightning_logs/version_0/metrics.csv")):
        for name in ("train/q_loss", "val/sharpe", "test/sharpe"):
            found = dict(logged[["step", name]].dropna().values)
            assert found == pytest.approx(scalars(Path("runs/iql/version_0"), name))
    assert SQLiteStorage.get_run_config("mine", "first")["model"]["init_args"]["hidden_dim"] == 16
    assert "hidden_dim: 16" in Path("csv/lightning_logs/version_0/hparams.yaml").read_text()

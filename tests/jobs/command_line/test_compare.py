import base64
import json
import re
import shutil
from pathlib import Path

import pytest

from support.running import ROOT, SMALL_IQL, cli, fit, report

STORED = ROOT / "tests/stored/v1"


def copy(folder, seed=42, reward=0.5, results=(), **settings):
    """A stored GRPO run, with some of its report changed."""
    shutil.copytree(STORED / "grpo", folder)
    facts = report(Path(folder))
    facts["config"]["seed_everything"] = seed
    facts["config"]["model"]["init_args"].update(settings)
    facts["results"]["test"]["reward"] = reward
    facts["results"].update(results)
    Path(folder, "train_report.json").write_text(json.dumps(facts))
    return folder


@pytest.fixture
def compared(capsys):
    """Run the command, and return its tables by title and row, with its whole text."""

    def run(*arguments):
        capsys.readouterr()
        cli("compare", *arguments)
        text = capsys.readouterr().out
        parts = [[re.split(r"\s{2,}", line.strip()) for line in part.splitlines()] for part in text.split("\n\n")]
        return {rows[0][0]: {name: cells for name, *cells in rows[1:]} for rows in parts}, text

    return run


def pictures(page):
    found = re.findall(r'alt="([^"]+)" src="data:image/svg\+xml;base64,([^"]+)"', Path(page).read_text())
    return {name: base64.b64decode(content).decode() for name, content in found}


def test_seeds_are_pooled_and_only_differing_settings_are_shown(compared):
    for seed, reward in enumerate((0.2, 0.4, 0.9)):
        copy(f"seeds/version_{seed}", seed, reward)
    Path("seeds/version_3").mkdir()
    errors = {"standard_errors": {"test": {"reward": 0.0123}}, "rows": {"test": 1319}}
    tables, text = compared("seeds", copy("fast", lr=0.5, results=errors), "seeds/version_0/config.yaml")
    assert tables["Settings that differ"] == {"model.lr": ["0.01", "0.5"]}
    assert tables["Test"]["reward"] == ["0.5 (sd 0.36, n 3)", "0.5 ± 0.012"]
    assert tables["Test"]["rows scored"] == ["-", "1,319"]
    assert "not finished: version_3" in text
    assert "counted once" in text


def test_a_repeated_seed_is_not_pooled_and_a_new_key_counts_as_a_difference(compared):
    tables, _ = compared(copy("a"), copy("b", reward=None), copy("c", seed=1, revision="v2"))
    assert tables["Test"]["reward"] == ["0.5", "-", "0.5"]
    assert tables["Settings that differ"] == {"model.revision": ["-", "-", "v2"]}


def test_different_algorithms_get_a_notice_or_with_nothing_in_common_a_refusal(compared, refused):
    tables, text = compared(STORED / "sft", STORED / "grpo")
    assert "different algorithms (SFT, GRPO)" in text
    assert tables["Settings that differ"]["data.batch_size"] == ["8", "4"]
    assert "model.kl_coef" not in tables["Settings that differ"]
    assert tables["Test"]["reward"] == ["-", "0.5"]
    assert "share no metric" in refused("compare", STORED / "sft", STORED / "iql")


def test_text_stays_text_and_secrets_stay_out(compared):
    rewards = {"class_path": "a.Grader", "init_args": {"api_key": "SECRET", "url": "https://me:SECRET@host/?k=SECRET"}}
    hostile = copy("<b>run", rewards=rewards, chat_template="<script>alert(1)</script>\x1b[2J")
    _, text = compared(copy("plain"), hostile, "--output=page.html")
    page = Path("page.html").read_text()
    assert "SECRET" not in page + text
    assert "\x1b" not in text
    assert "&lt;script&gt;alert(1)" in page
    assert not re.search('<script|<b>|<link|src="(?!data:)', page)
    assert "prefers-color-scheme: dark" in page  # the report's own style


@pytest.mark.plots
def test_the_page_has_each_runs_curves_from_its_checkpoint_or_its_events(compared):
    runs = [fit(*SMALL_IQL, f"--model.lr={lr}") for lr in (0.01, 0.001)]
    shutil.rmtree(runs[1] / "checkpoints")
    tables, _ = compared(*runs, "--output=page.html")
    assert "stay_out: total_return" in tables["Baselines on the test split"]
    assert all(colour in pictures("page.html")["q_loss"] for colour in ("#2f86e0", "#e07b1a"))
    assert "have no curves" not in Path("page.html").read_text()
    for events in Path("runs").glob("*/*/events.*"):
        events.unlink()
    compared(*runs, "--output=page.html")
    assert re.search(rf"have no curves[^<]*:\s+{runs[1]}\.", Path("page.html").read_text())


@pytest.mark.plots
def test_the_first_releases_runs_have_curves(compared):
    released = ROOT / "tests/stored/v1-programs"
    tables, _ = compared(released / "grpo", released / "ppo", "--output=page.html")
    assert tables["Settings that differ"]["model"] == ["GRPO", "PPO"]
    assert all(colour in pictures("page.html")["entropy"] for colour in ("#2f86e0", "#e07b1a"))


def test_mistakes_are_refused_and_no_file_is_lost(refused):
    Path(copy("begun"), "train_report.json").unlink()
    Path(copy("damaged"), "train_report.json").write_text('{"format_version": 1')
    Path(copy("later"), "train_report.json").write_text('{"format_version": 99}')
    Path(copy("run"), "report.html").write_text("mine")
    for arguments, expected in [
        ((), "compare RUN RUN"),
        (("run", "--model.lr=1"), "unrecognized"),
        (("run", "absent"), "absent does not exist"),
        (("run", "begun"), "begun has not finished"),
        (("run/checkpoints",), "is not a run"),
        (("damaged",), "cannot be read"),
        (("later",), "Upgrade"),
        (("run", "--output=page.csv"), "must end in .html"),
        (("run", "--output=run/report.html"), "is not a comparison"),
    ]:
        assert expected in refused("compare", *arguments)
    assert Path("run/report.html").read_text() == "mine"

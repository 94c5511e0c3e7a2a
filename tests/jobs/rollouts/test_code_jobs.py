"""GRPO against `code_tests`, through the command line."""

import os
import shutil
from pathlib import Path

from support.models import grpo_line, prompts, save_model, write_rows
from support.running import fit, report
from support.sandbox import needs_sandbox


def code_line(*first_tests):
    """The prompt has the function already, so a token passes if it is a program, such as a digit."""
    rows = [
        {"prompt": f"def f(): return {row['number']}", "test": f"assert f() == {row['number']}"} for row in prompts()
    ]
    for row, test in zip(rows, first_tests, strict=False):
        row["test"] = test
    line = grpo_line(save_model(), write_rows(rows), "litpolicy.tasks.rewards.code_tests")
    return *line, "--trainer.max_steps=1", "--model.max_new_tokens=1", "--data.batch_size=6"


@needs_sandbox
def test_grpo_trains_on_tested_code():
    facts = report(fit(*code_line("", "assert f(", "assert True")))
    assert 0 < facts["results"]["train"]["reward/code_tests"] < 1
    blank, useless = (warning for warning in facts["warnings"] if "code_tests gives them no reward" in warning)
    assert blank.startswith("1 of 24 rows have no tests")
    assert useless.startswith("2 of the 23 rows that were tried")
    assert useless.endswith("line 2).")


@needs_sandbox
def test_data_without_usable_tests_is_refused_before_it_trains(refused):
    assert "24 of 24 rows have no tests" in refused("fit", *code_line(*[" "] * 24))
    assert "2 of the 2 rows that were tried" in refused("fit", *code_line("It doubles.", "pass", *[""] * 22))
    assert not list(Path().rglob("*.ckpt"))


def test_without_a_sandbox_the_run_is_refused_before_it_trains(refused, monkeypatch):
    line = code_line()
    which = shutil.which
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "which", lambda name, *more, **named: None if name == "bwrap" else which(name))
        assert "apt-get install bubblewrap" in refused("fit", *line)
    Path("bwrap").write_text("#!/bin/sh\necho 'No permissions to create new namespace' >&2\nexit 1")
    Path("bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    assert "No permissions to create new namespace" in refused("fit", *line)
    assert not list(Path().rglob("*.ckpt"))

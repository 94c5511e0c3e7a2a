"""GRPO against `code_tests`, through the command line."""

import os
import shutil
from pathlib import Path

from support.models import grpo_line, prompts, save_model, write_rows
from support.running import fit, report
from support.sandbox import needs_sandbox


def code_line():
    """The prompt has the function already, so a token passes if it is a program, such as a digit."""
    rows = [
        {"prompt": f"def f(): return {row['number']}", "test": f"assert f() == {row['number']}"} for row in prompts()
    ]
    line = grpo_line(save_model(), write_rows(rows), "litpolicy.tasks.rewards.code_tests")
    return *line, "--trainer.max_steps=1", "--model.max_new_tokens=1", "--data.batch_size=6"


@needs_sandbox
def test_grpo_trains_on_tested_code():
    facts = report(fit(*code_line()))
    assert 0 < facts["results"]["train"]["reward/code_tests"] < 1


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

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support.hub import READ_TOKEN
from support.running import SMALL_IQL, fit, report

UPLOAD = (*SMALL_IQL, "--export.repo_id=tester/policy")


def assert_uploaded(files, run):
    """The model's files go as they are, with a card and the report's scores."""
    exported = {file.name: file.read_bytes() for file in (run / "export").iterdir()}
    assert files.keys() == exported.keys()
    assert all(files[name] == exported[name] for name in files.keys() - {"README.md", "train_report.json"})
    assert json.loads(files["train_report.json"])["results"] == report(run)["results"]


def test_nothing_leaves_the_machine_unless_asked(hub):
    fit(*SMALL_IQL)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("token", "exists"), [("", False), ("hf_wrongToken", True), (READ_TOKEN, False), (READ_TOKEN, True)]
)
def test_a_token_that_cannot_write_is_refused_before_training(hub, refused, monkeypatch, token, exists):
    monkeypatch.setenv("HF_TOKEN", token)
    if exists:
        hub.add("tester/policy", {}, private=True)
    message = refused("fit", *UPLOAD)
    assert "export.repo_id" in message
    assert not token or token not in message
    assert not Path("runs").exists()


def test_a_public_repository_must_be_asked_for(hub, refused):
    hub.add("tester/policy", {"adapter_config.json": b"{}", "notes.md": b"mine"})
    assert "is public" in refused("fit", *UPLOAD)
    run = fit(*UPLOAD, "--export.private=false")
    assert hub.files["tester/policy"].pop("notes.md") == b"mine"
    assert_uploaded(hub.files["tester/policy"], run)


def test_a_failed_upload_fails_the_command_keeps_the_export_and_can_be_retried(hub, refused):
    hub.refuse_commits = True
    message = refused("fit", *UPLOAD, status=1)
    assert hub.commits == []
    program, *arguments = shlex.split(message.splitlines()[-1])
    hub.refuse_commits = False
    subprocess.run([Path(sys.executable).with_name(program), *arguments], check=True, timeout=120)
    assert_uploaded(hub.files["tester/policy"], Path("runs/iql/version_0"))

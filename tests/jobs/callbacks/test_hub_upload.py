import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support.hub import READ_TOKEN, TOKEN
from support.running import SMALL_IQL, fit, in_subprocess, report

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


def test_two_processes_make_one_private_commit_with_the_test_results(hub):
    output = in_subprocess("fit", *SMALL_IQL, "--export.repo_id=policy", "--trainer.devices=2")
    assert (hub.commits, hub.private) == (["tester/policy"], {"tester/policy": True})
    assert hub.requests.count("/api/repos/create") == 1
    assert_uploaded(hub.files["tester/policy"], Path("runs/iql/version_0"))
    assert "verdict" in json.loads(hub.files["tester/policy"]["train_report.json"])["results"]
    assert TOKEN not in output.stdout + output.stderr
    assert not any(TOKEN.encode() in file.read_bytes() for file in Path("runs").rglob("*") if file.is_file())


@pytest.mark.parametrize("token", ["", "hf_wrongToken", READ_TOKEN])
@pytest.mark.parametrize("exists", [False, True])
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

"""`make setup` says what the machine lacks, and never goes on from a half-made environment."""

import importlib.util
import platform
import runpy
import subprocess
from pathlib import Path

import pytest

from support.running import ROOT

# Stands for Python: it makes a .venv of itself, and installs unless a file says that the network is down.
PYTHON = """#!/bin/sh
case "$*" in
*"venv --clear"*) rm -rf .venv; mkdir -p .venv/bin; cp "$0" .venv/bin/python;;
*"pip install"*) test ! -e offline;;
esac
"""


def executable(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    Path(path).chmod(0o755)


@pytest.mark.parametrize("is_the_users", [False, True])
def test_an_environment_is_made_anew_if_its_first_installation_failed_unless_it_is_the_users(is_the_users):
    def setup():
        command = ["make", "-f", ROOT / "Makefile", "setup", "PYTHON=./python"]
        return subprocess.run(command, capture_output=True, check=False).returncode

    for path in ["python", *[".venv/bin/python"] * is_the_users]:
        executable(path, PYTHON)
    for name in ("pyproject.toml", "constraints.txt", "offline"):
        Path(name).touch()
    assert setup() != 0
    Path(".venv/left").touch()
    Path("offline").unlink()
    assert setup() == 0
    assert (Path(".venv/left").exists(), Path(".venv/unfinished").exists()) == (is_the_users, False)


@pytest.mark.parametrize(
    ("python", "glibc", "driver", "said"),
    [
        ("3.9.2", "2.36", "580.65", "Error: litpolicy needs Python 3.11"),
        ("3.12.1", "2.28", "580.65", "Error: llguidance's wheel needs glibc 2.31"),
        ("3.12.1", "2.31", "570.124.06", "Warning: the pinned torch needs NVIDIA driver 580"),
        ("3.11.0", "2.31", "580.65", ""),
    ],
)
def test_what_the_machine_lacks_is_named(monkeypatch, capsys, python, glibc, driver, said):
    executable("bin/nvidia-smi", f"#!/bin/sh\necho {driver}")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(Path("bin").resolve()))
        patch.setattr(platform, "python_version", lambda: python)
        patch.setattr(platform, "libc_ver", lambda: ("glibc", glibc))
        patch.setattr(importlib.util, "find_spec", lambda name: None)
        try:
            runpy.run_path(str(ROOT / ".ci/check_system.py"), run_name="__main__")
            found = capsys.readouterr().err
        except SystemExit as stop:
            found = stop.code
    assert found.startswith(said)
    assert bool(found) == bool(said)

"""The mark of tests that need bubblewrap. It asks bubblewrap itself, so that a fault of ours fails and never skips."""

import shutil
import subprocess

import pytest


def _obstacle():
    if not shutil.which("bwrap"):
        return "bubblewrap is not installed"
    command = "bwrap --unshare-all --unshare-user --ro-bind / / true".split()
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    return f"the kernel forbids bubblewrap: {done.stderr.strip()}" if done.returncode else ""


OBSTACLE = _obstacle()
needs_sandbox = pytest.mark.skipif(bool(OBSTACLE), reason=OBSTACLE)

"""The command's own process: its memory, its permissions, and Ctrl-C before it has begun."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from litpolicy.runtime.machine import products
from support.callbacks import terminate_after
from support.jobs import finish, outcome, plain_sft, start
from support.running import cli, command

VARYING_LENGTHS = """
import contextlib, psutil, torch
from litpolicy import cli
from litpolicy.runtime.machine import products

with contextlib.suppress(SystemExit):
    cli.main(["fit", "--help_all"])
products.LIBRARY = "onednn"
weight = torch.randn(256, 256, requires_grad=True)
for lengths in (range(100, 200), range(200, 500)):
    for length in lengths:
        products.linear(torch.randn(length, 256, requires_grad=True), weight, None).sum().backward()
    print(psutil.Process().memory_info().rss)
"""


@pytest.mark.skipif(not products.has_onednn(), reason="this CPU has one library for products")
def test_new_lengths_stop_costing_memory():
    env = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    done = subprocess.run([sys.executable, "-c", VARYING_LENGTHS], env=env, capture_output=True, text=True, check=True)
    early, late = map(int, done.stdout.split()[-2:])
    assert late - early < 100e6


RUN = Path("runs/run/version_0")


SHORT = "--trainer.max_steps=4", "--trainer.val_check_interval=2", "--name=run"


def test_a_read_only_run_is_scored_and_whatever_would_write_there_is_refused_first():
    cli(*plain_sft(), *SHORT, "--name=whole")
    with pytest.raises(SystemExit, match="143"):
        cli(*plain_sft(), *SHORT, *terminate_after(3))
    subprocess.run(["chmod", "-R", "a-w", RUN], check=True)
    stored = f"--config={RUN}/config.yaml"
    for arguments, status in (
        (("test", stored), 0),
        (("predict", stored, "--output=answers.csv"), 0),
        (("predict", stored), 2),
        ((*plain_sft(), *SHORT), 2),
    ):
        assert finish(start(*arguments, privileged=False)) == [status], Path("process0.log").read_text()
        output = Path("process0.log").read_text()
        assert (f"Error: Cannot write in {RUN}" in output and "Model: " not in output) == bool(status)
    subprocess.run(["chmod", "-R", "u+w", RUN], check=True)
    cli(*plain_sft(), *SHORT)
    assert outcome(RUN) == outcome(Path("runs/whole/version_0"))


def test_a_folder_that_turns_read_only_in_training_gives_the_short_error():
    line = *plain_sft(), *SHORT, "--trainer.callbacks+=support.callbacks.MakeReadOnly"
    assert finish(start(*line, privileged=False)) == [2]
    assert "Traceback" not in Path("process0.log").read_text()
    assert "Permission denied" in Path("process0.log").read_text().splitlines()[-1]
    subprocess.run(["chmod", "-R", "u+w", RUN], check=True)


def test_ctrl_c_during_the_imports_ends_without_a_traceback():
    process = subprocess.Popen(command("fit", "--config=iql.yaml"), stderr=subprocess.PIPE, text=True)
    while "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text():
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    assert (process.communicate(timeout=60)[1], process.returncode) == ("", 130)

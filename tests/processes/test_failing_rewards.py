"""A reward that fails or hangs in one of a run's processes."""

import subprocess
import sys
from pathlib import Path

from support.failing_rewards import RUN, WHOLE, line_for
from support.jobs import finish, outcome, start
from support.running import ROOT

IMPATIENT_CLI = f"""
import runpy
runpy.run_path({str(ROOT / "cli.py")!r})
from litpolicy import cli
cli.EXIT_SECONDS = 0.5
cli.main()
"""


def test_a_failure_in_one_process_s_validation_resumes_on_both(monkeypatch):
    line = line_for(processes=2)
    assert finish(start(*line, "--name=whole", processes=2)) == [0, 0]
    monkeypatch.setenv("FAULT", "exit, validation, 6, 1")
    assert finish(start(*line, processes=2)) == [1, 1]
    assert "Error: Process 1 failed: The reward plain raised SystemExit()" in Path("process0.log").read_text()
    monkeypatch.delenv("FAULT")
    assert finish(start(*line, processes=2)) == [0, 0]
    assert outcome(RUN) == outcome(WHOLE)


def test_a_hung_thread_of_the_reward_does_not_keep_the_process_alive(monkeypatch):
    monkeypatch.setenv("FAULT", "hang in a pool, training, 1")
    command = [sys.executable, "-c", IMPATIENT_CLI, *line_for()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert result.returncode == 2
    assert (RUN / "checkpoints/last.ckpt").is_file()


def test_a_signal_to_one_process_in_the_evaluation_before_training_stops_both(monkeypatch):
    monkeypatch.setenv("FAULT", "signal, before, 0, 1")
    assert finish(start(*line_for(processes=2), processes=2), 60) == [143, 143]
    assert "Traceback" not in Path("process0.log").read_text()

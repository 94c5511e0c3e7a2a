"""A reward that fails or hangs in one of a run's processes."""

from pathlib import Path

from support.jobs import finish, in_a_fork, outcome, start
from support.rollouts.failing_rewards import RUN, WHOLE, line_for

PROGRAM = """
import os, sys
from litpolicy import cli
cli.EXIT_SECONDS = 0.5
os._exit = lambda status, leave=os._exit: print("Forced to exit with", status, flush=True) or leave(0)
sys.argv[1:] = {line!r}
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
    assert in_a_fork(PROGRAM.format(line=line_for())).endswith("Forced to exit with 2\n")
    assert (RUN / "checkpoints/last.ckpt").is_file()


def test_a_signal_to_one_process_in_the_evaluation_before_training_stops_both(monkeypatch):
    monkeypatch.setenv("FAULT", "signal, before, 0, 1")
    assert finish(start(*line_for(processes=2), processes=2), 60) == [143, 143]
    assert "Traceback" not in Path("process0.log").read_text()

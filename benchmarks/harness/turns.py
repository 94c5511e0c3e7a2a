"""Trainers take turns, each waiting while the other works, so that a machine whose speed drifts treats them alike."""

import itertools
import json
import os
import subprocess
import sys
import time
from statistics import median

from harness.processes import ROOT, peak_gigabytes

MARK = "turn ended "
_updates = itertools.count()


def update_ended(**facts):
    """For a trainer to call. After its first update, and then after each turn, it waits here for the next."""
    if next(_updates) % int(os.environ["UPDATES_IN_A_TURN"]) == 0:
        print(f"\n{MARK}{json.dumps(facts)}", flush=True)
        sys.stdin.readline()


def training_begins():
    """For a trainer to call. Where it gets no update to warm up, it waits here for its first turn."""
    if os.environ.get("NO_WARM_UP"):
        update_ended()


class Player:
    """A trainer's process, timed from outside, with all that happens between two updates."""

    def __init__(self, command, updates_in_a_turn, env=None, warm_up=True):
        env = os.environ | {"PYTHONPATH": str(ROOT / "benchmarks"), "NO_WARM_UP": "" if warm_up else "1"} | (env or {})
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.seconds, self.facts, self._size, start = [], [], updates_in_a_turn, time.perf_counter()
        self._process = subprocess.Popen(command, env=env | {"UPDATES_IN_A_TURN": str(self._size)}, **pipes)
        self._wait()
        self.first = time.perf_counter() - start

    def take_turn(self):
        start = time.perf_counter()
        print(file=self._process.stdin, flush=True)
        self.facts.append(self._wait())
        self.seconds.append((time.perf_counter() - start) / self._size)

    def finish(self):
        """Let it end by itself, and note its peak memory in GB."""
        self._process.stdin.close()
        output = self._process.stdout.read()
        _, status, usage = os.wait4(self._process.pid, 0)
        if status:
            raise SystemExit(f"{self._process.args} failed:\n{output[-3000:]}")
        self.memory = peak_gigabytes(usage)

    def stop(self):
        """End it where it stands."""
        self._process.kill()
        self._process.wait()

    def _wait(self):
        output = ""
        for line in self._process.stdout:
            if line.startswith(MARK):
                return json.loads(line.removeprefix(MARK))
            output += line
        raise SystemExit(f"{self._process.args} ended early:\n{output[-3000:]}")


def our_player(line, updates_in_a_turn, checkout=ROOT, clock="SamplingClock", warm_up=True):
    """A checkout's `fit` command, with one of the callbacks of `clock.py`."""
    command = [sys.executable, checkout / "cli.py", "fit", *line, f"--trainer.callbacks+=harness.clock.{clock}"]
    return Player(command, updates_in_a_turn, warm_up=warm_up)


def spread(values, unit, scale=1):
    """The median, with the range in parentheses."""
    low, middle, high = (value * scale for value in (min(values), median(values), max(values)))
    return f"{middle:.1f}{unit} ({low:.1f}–{high:.1f})"

"""Run a command in a process of its own, and measure it."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent


class Timing(NamedTuple):
    seconds: list  # of each update but the first
    first: float  # from the process's start to the end of the first update
    memory: float  # peak resident GB
    report: dict | None = None


def measure(*arguments, python=sys.executable, env=None):
    """Run Python with the arguments. Returns its output, its seconds and its peak resident memory in GB."""
    env = os.environ | {"PYTHONPATH": str(ROOT / "benchmarks")} | (env or {})
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen([python, *map(str, arguments)], stdout=output, stderr=subprocess.STDOUT, env=env)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        text = output.read()
    if status:
        raise SystemExit(f"{arguments} failed:\n{text[-3000:]}")
    return text, seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def _fit(*arguments):
    with tempfile.TemporaryDirectory() as scratch:
        root = tempfile.mkdtemp(dir=os.environ.get("LITPOLICY_BENCHMARK_RUNS", scratch))
        measured = measure(ROOT / "cli.py", "fit", *arguments, f"--trainer.default_root_dir={root}")
        return json.loads(next(Path(root).glob("*/version_0/train_report.json")).read_text()), *measured


def fit(*arguments):
    """Run `cli.py fit`. Returns its report, its seconds and its peak memory in GB.

    The run's folder is deleted, unless LITPOLICY_BENCHMARK_RUNS names a place to keep it.
    """
    report, _, seconds, memory = _fit(*arguments)
    return report, seconds, memory


def time_fit(*arguments):
    """Time each update of `cli.py fit` from outside, with all that happens between two of them."""
    start = time.time()
    report, output, _, memory = _fit(*arguments, "--trainer.callbacks+=clock.Clock")
    return _timing(start, output, memory)._replace(report=report)


def time_script(*arguments, **options):
    """The same for a script that prints `update ended` and the time."""
    start = time.time()
    output, _, memory = measure(*arguments, **options)
    return _timing(start, output, memory)


def _timing(start, output, memory):
    ends = [float(stamp) for stamp in re.findall(r"update ended ([\d.]+)", output)]
    return Timing([later - earlier for earlier, later in pairwise(ends)], ends[0] - start, memory)

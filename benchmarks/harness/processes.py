"""Run a command in a process of its own, and measure it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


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
    return text, seconds, peak_gigabytes(usage)


def peak_gigabytes(usage):
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


@contextmanager
def trained(*arguments, env=None):
    """Run `cli.py fit`. Yields the run's folder, its seconds and its peak memory in GB.

    The folder is deleted afterwards, unless LITPOLICY_BENCHMARK_RUNS names a place to keep it.
    """
    with tempfile.TemporaryDirectory() as scratch:
        root = tempfile.mkdtemp(dir=os.environ.get("LITPOLICY_BENCHMARK_RUNS", scratch))
        _, seconds, memory = measure(ROOT / "cli.py", "fit", *arguments, f"--trainer.default_root_dir={root}", env=env)
        yield next(Path(root).glob("*/version_0")), seconds, memory


def report_of(run):
    return json.loads((run / "train_report.json").read_text())


def fit(*arguments):
    """Run `cli.py fit`. Returns its report, its seconds and its peak memory in GB."""
    with trained(*arguments) as (run, seconds, memory):
        return report_of(run), seconds, memory

"""What `model.max_staleness` gains where a reward waits for as long as an update computes.

python benchmarks/run.py overlap [--updates 10] [ARGUMENT ...]

Any arguments go to each run of grpo.yaml, which here has one short prompt in an update. A first run has a reward that
does not wait, and tells how long an update computes.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lightning.pytorch import Callback

from harness.processes import ROOT

WARM_UP = 3  # updates, in which the stages fill


class WaitingReward:
    """Sleeps, as if it asked a judge. No two answers tie, so that all are trained on."""

    def __init__(self, seconds: float):
        self.seconds = seconds

    def __call__(self, completion_ids):
        time.sleep(self.seconds)
        return [statistics.fmean(ids) / 1e4 for ids in completion_ids]


class Timer(Callback):
    """Prints the mean seconds of an update after the warm-up. The last one is left out, since it samples nothing."""

    def on_train_start(self, trainer, module):
        self.ends = []

    def on_train_batch_end(self, trainer, module, *arguments):
        self.ends.append(time.perf_counter())

    def on_train_end(self, trainer, module):
        ends = self.ends[WARM_UP - 1 : -1]
        Path("seconds").write_text(str((ends[-1] - ends[0]) / (len(ends) - 1)))


def seconds_for_an_update(wait, staleness, updates, arguments):
    with tempfile.TemporaryDirectory() as folder:
        rows = "".join(f'{{"prompt": "Write story number {number}."}}\n' for number in range(100))
        Path(folder, "prompts.jsonl").write_text(rows)
        line = [
            *("fit", "--config=grpo.yaml", "--data=TextData", "--data.path=prompts.jsonl", "--data.batch_size=1"),
            f"--model.rewards={{class_path: throughput.overlap.WaitingReward, init_args: {{seconds: {wait}}}}}",
            *("--model.max_new_tokens=32", "--model.stop_token_ids=[]", f"--model.max_staleness={staleness}"),
            *("--trainer.limit_val_batches=0", "--trainer.limit_test_batches=0"),
            f"--trainer.max_steps={WARM_UP + updates + 1}",
            "--trainer.callbacks+=throughput.overlap.Timer",
        ]
        environment = os.environ | {"PYTHONPATH": str(ROOT / "benchmarks")}
        command = [sys.executable, ROOT / "cli.py", *line, *arguments]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return float(Path(folder, "seconds").read_text())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--updates", type=int, default=10, help="that are timed in each run")
    options, arguments = parser.parse_known_args()
    computing = seconds_for_an_update(0, 0, options.updates, arguments)
    print(f"An update computes for {computing:.2f} s, and the reward waits as long.", flush=True)
    in_turn, overlapped = (seconds_for_an_update(computing, lag, options.updates, arguments) for lag in (0, 1))
    print(
        f"Staleness 0: {in_turn:.2f} s. Staleness 1: {overlapped:.2f} s, {in_turn / overlapped:.2f} times the updates."
    )

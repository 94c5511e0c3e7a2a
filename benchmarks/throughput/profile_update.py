"""Where the time of a workload's updates goes, by torch operation and by Python function.

python benchmarks/run.py profile_update WORKLOAD [FLAG ...]
"""

import cProfile
import pstats
import sys
import tempfile
import time
from pathlib import Path

import torch
from lightning.pytorch import Callback

from harness.clock import phase_seconds
from harness.processes import ROOT, measure
from harness.workloads import WORKLOADS

LINES = 22


class Profile(Callback):
    """After a turn of warming up, time one turn as it is, one under torch's profiler and one under Python's."""

    def __init__(self, turn: int):
        self.turn = turn
        self.operations = torch.profiler.profile()
        self.functions = cProfile.Profile()

    def on_train_batch_end(self, trainer, module, *arguments):
        turn, within = divmod(trainer.global_step, self.turn)
        if within == 0 and turn == 1:
            self.started = time.perf_counter()
        elif within == 0 and turn == 2:
            phases = phase_seconds(module) or ""
            print(f"\nAn update takes {(time.perf_counter() - self.started) / self.turn:.4f} s. {phases}")
            self.operations.start()
        elif within == 0 and turn == 3:
            self.operations.stop()
            self.functions.enable()
        elif within == 0 and turn == 4:
            self.functions.disable()
            for entry in sorted(self.operations.key_averages(), key=lambda entry: -entry.self_cpu_time_total)[:LINES]:
                print(f"{entry.self_cpu_time_total / 1e6:8.3f} s {entry.count:7} × {entry.key}")
            pstats.Stats(self.functions).strip_dirs().sort_stats("tottime").print_stats(LINES)


def main(name, *flags):
    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as folder:
        line = *workload.prepare(Path(folder), 4)[1], f"--trainer.max_steps={4 * workload.turn}"
        line += ("--trainer.callbacks+=throughput.profile_update.Profile", f"--trainer.callbacks.turn={workload.turn}")
        output, _, memory = measure(ROOT / "cli.py", "fit", *line, "--trainer.enable_progress_bar=false", *flags)
    print(output[output.index("An update takes") : output.index("Trained for")], f"Peak memory: {memory:.2f} GB")


if __name__ == "__main__":
    main(*sys.argv[1:])

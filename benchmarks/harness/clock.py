"""Our side of `turns.py`, and a note of each process's memory."""

import resource
from pathlib import Path

from lightning.pytorch import Callback

from harness.processes import peak_gigabytes
from harness.turns import training_begins, update_ended


def phase_seconds(module):
    """The seconds that each phase of the latest rollout took. An algorithm that samples nothing has none."""
    return dict(module.collector.seconds) if hasattr(module, "collector") else {}


class Clock(Callback):
    """Takes turns. It reads nothing of the algorithm, so it works in a checkout of any commit."""

    def on_train_batch_end(self, trainer, module, *arguments):
        update_ended()


class SamplingClock(Callback):
    """Takes turns, and tells how much of each went to sampling, and how many tokens were sampled."""

    def on_train_start(self, trainer, module):
        training_begins()

    def on_train_batch_end(self, trainer, module, *arguments):
        rollout = getattr(module, "latest_rollout", None)
        tokens = 0 if rollout is None else sum(sample.length for sample in rollout.samples)
        update_ended(sampling=phase_seconds(module).get("sampling", 0), tokens=tokens)


class Peaks(Callback):
    """Each process writes its peak resident memory, in GB, when a stage ends."""

    def __init__(self, folder: str):
        self.folder = Path(folder)

    def teardown(self, trainer, module, stage):
        peak = peak_gigabytes(resource.getrusage(resource.RUSAGE_SELF))
        (self.folder / f"peak{trainer.global_rank}").write_text(str(peak))

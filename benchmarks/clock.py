"""Our side of `turns.py`, and a note of each process's memory."""

import resource
from pathlib import Path

from harness import peak_gigabytes
from lightning.pytorch import Callback
from turns import update_ended


class Clock(Callback):
    def on_train_batch_end(self, trainer, module, *arguments):
        update_ended(sampling=module.collector.seconds["sampling"] if hasattr(module, "collector") else 0)


class Peaks(Callback):
    """Each process writes its peak resident memory, in GB, when a stage ends."""

    def __init__(self, folder: str):
        self.folder = Path(folder)

    def teardown(self, trainer, module, stage):
        peak = peak_gigabytes(resource.getrusage(resource.RUSAGE_SELF))
        (self.folder / f"peak{trainer.global_rank}").write_text(str(peak))

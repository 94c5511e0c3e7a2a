"""Callbacks that tests name on the command line."""

import os
import signal

from lightning.pytorch import Callback


class Terminate(Callback):
    """Send this process SIGTERM after so many batches."""

    def __init__(self, batches: int):
        self.left = batches

    def on_train_batch_end(self, *arguments):
        self.left -= 1
        if self.left == 0:
            os.kill(os.getpid(), signal.SIGTERM)


def terminate_after(batches):
    return "--trainer.callbacks+=support.callbacks.Terminate", f"--trainer.callbacks.batches={batches}"

"""Prints when each of our updates ends, as speed_peers.py does for theirs."""

import time

from lightning.pytorch import Callback


class Clock(Callback):
    def on_train_batch_end(self, *arguments):
        print(f"\nupdate ended {time.time()}")

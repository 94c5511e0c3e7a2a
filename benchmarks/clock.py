"""Our side of `turns.py`."""

from lightning.pytorch import Callback
from turns import update_ended


class Clock(Callback):
    def on_train_batch_end(self, trainer, module, *arguments):
        update_ended(sampling=module.collector.seconds["sampling"] if hasattr(module, "collector") else 0)

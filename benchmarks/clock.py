"""Our side of `turns.py`."""

from lightning.pytorch import Callback
from turns import update_ended


class Clock(Callback):
    def on_train_batch_end(self, trainer, module, *arguments):
        update_ended(sampling=getattr(module, "seconds", {}).get("sampling", 0))

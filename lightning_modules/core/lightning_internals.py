"""What Lightning's loops have no hook for. All of it reaches into their private parts."""

import atexit
from collections.abc import Callable

from lightning.fabric.utilities import distributed
from lightning.pytorch import Trainer


def before_training(trainer: Trainer, action: Callable[[], None]) -> None:
    """Call something once a checkpoint is fully restored, even if no update is left to make."""
    loop = trainer.fit_loop

    def run() -> None:
        del vars(loop)["run"]
        loop.setup_data()
        action()
        loop.run()

    vars(loop)["run"] = run


def run_validation(trainer: Trainer) -> None:
    """Validate now, within `fit`, as the training loop would."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True


def amend_teardown(trainer: Trainer) -> None:
    """Mend two things that Lightning does on GPUs when a stage ends.

    It moves the model and the optimiser to the host, in every process at once, for which a node may have no room.
    And at exit it destroys the NCCL group, which after a failure blocks for as long as a peer is in a collective.
    """
    strategy = trainer.strategy
    if strategy.root_device.type != "cuda" or "teardown" in vars(strategy):
        return

    def teardown() -> None:
        if trainer.interrupted:
            atexit.unregister(distributed._destroy_dist_connection)
        module = strategy.lightning_module
        optimizers = strategy.optimizers
        vars(module)["cpu"] = lambda: module
        strategy.optimizers = []
        try:
            type(strategy).teardown(strategy)
        finally:
            del vars(module)["cpu"]
            strategy.optimizers = optimizers

    vars(strategy)["teardown"] = teardown

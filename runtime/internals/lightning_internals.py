"""The one place that reaches into Lightning's private parts, or into those that it leaves untyped."""

import atexit
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from subprocess import Popen
from typing import Any

from lightning.fabric.plugins import ClusterEnvironment
from lightning.fabric.utilities import distributed
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from torch.distributed.constants import default_pg_timeout

from litpolicy.runtime.types import Checkpoint, Json

_STAGES = ("ready", "started", "processed", "completed")

# Attributes that a Trainer has, but does not declare


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """Return the Trainer's own list of callbacks, which may be changed in place."""
    callbacks: list[Callback] = vars(trainer)["callbacks"]
    return callbacks


def datamodule_of(trainer: Trainer) -> LightningDataModule | None:
    """Return the DataModule that the Trainer was given."""
    data: LightningDataModule | None = vars(trainer).get("datamodule")
    return data


def attach(trainer: Trainer, module: LightningModule, data: LightningDataModule) -> None:
    """Let a module find its Trainer and its data outside of any loop."""
    module.trainer = trainer
    vars(trainer)["datamodule"] = data


def is_trial(trainer: Trainer) -> bool:
    """Whether this is a `fast_dev_run`, which leaves nothing behind."""
    return bool(vars(trainer)["fast_dev_run"])


def overfits(trainer: Trainer) -> bool:
    """Whether `overfit_batches` is set."""
    return bool(vars(trainer)["overfit_batches"])


def logging_period(trainer: Trainer) -> int:
    """Return `log_every_n_steps`."""
    return int(vars(trainer)["log_every_n_steps"])


def set_root_folder(trainer: Trainer, folder: Path) -> None:
    """Change `default_root_dir`, which has no setter."""
    vars(trainer)["_default_root_dir"] = str(folder)


@contextmanager
def unobserved(trainer: Trainer) -> Iterator[None]:
    """Take the callbacks and the loggers away for a while."""
    callbacks = callbacks_of(trainer)
    loggers = trainer.loggers
    vars(trainer)["callbacks"] = []
    trainer.loggers = []
    try:
        yield
    finally:
        vars(trainer)["callbacks"] = callbacks
        trainer.loggers = loggers


# The loops


def training_position(trainer: Trainer) -> tuple[int, int]:
    """Return the epoch, and how many of its batches this process has done."""
    return trainer.current_epoch, trainer.fit_loop.epoch_loop.batch_progress.current.completed


def set_logged_step(trainer: Trainer, step: int) -> None:
    """Set the axis of `self.log`, which Lightning moves on by one when it resumes within an epoch."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def write_loop_state(checkpoint: Checkpoint, *, epoch: int, batches_in_epoch: int, batches: int) -> None:
    """Rewrite a checkpoint's loop state as "just after an update, with any validation done".

    Lightning stores the hook that it happened to be in, and counts each process's batches, half an update or not.
    """
    loop = checkpoint["loops"]["fit_loop"]
    begun = epoch + bool(batches_in_epoch)
    epochs = dict(zip(_STAGES, (begun, begun, epoch, epoch), strict=True))
    loop["epoch_progress"] = {"total": dict(epochs), "current": dict(epochs)}
    loop["epoch_loop.batch_progress"] = _batch_progress(batches, batches_in_epoch)
    loop["epoch_loop.val_loop.batch_progress"] = _batch_progress(0, 0)
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = checkpoint["global_step"]


def _batch_progress(total: int, current: int) -> Json:
    return {"total": dict.fromkeys(_STAGES, total), "current": dict.fromkeys(_STAGES, current), "is_last_batch": False}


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


# Processes and signals


def cluster_of(trainer: Trainer) -> ClusterEnvironment:
    """Return what the Trainer takes its launcher to be, also on a single device."""
    return trainer._accelerator_connector.cluster_environment


def starts_processes_as_commands(trainer: Trainer) -> bool:
    """Whether any further process runs the same command line, and is not spawned or forked."""
    return getattr(trainer.strategy, "_start_method", "popen") == "popen"


def has_default_timeout(trainer: Trainer) -> bool:
    """Whether the strategy's time limit for collectives is the one that Lightning gives it."""
    return getattr(trainer.strategy, "_timeout", None) == default_pg_timeout


def stop_watching_children(trainer: Trainer) -> list[Popen[bytes]]:
    """Take over the processes that Lightning started. It would kill this one when any of them exits with an error."""
    watched = getattr(trainer.strategy.launcher, "procs", [])
    children = list(watched)
    watched.clear()
    return children


def forget_signal_handler(trainer: Trainer, number: int) -> None:
    """Keep Lightning from putting back the handler that it found, as it does after an exception."""
    trainer._signal_connector._original_handlers.pop(number, None)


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


def when_the_stage_ends(trainer: Trainer, function: Callable[[], None]) -> None:
    """Call a function once, at the end of this stage. Unlike a module's `teardown`, it follows a failure too."""

    def teardown() -> None:
        del vars(trainer)["_teardown"]
        try:
            function()
        finally:
            trainer._teardown()

    vars(trainer)["_teardown"] = teardown


# The command line


class CommandsCLI(LightningCLI):
    """A LightningCLI whose subclass names its own commands, and runs them itself."""

    commands: Mapping[str, str]  # each with its description

    def command_parser(self, name: str) -> LightningArgumentParser:
        """Make the empty parser of a command."""
        raise NotImplementedError

    def run_command(self, name: str) -> None:
        """Run a command, once its objects are made."""
        raise NotImplementedError

    def parser_of(self, name: str) -> LightningArgumentParser:
        """Return the filled parser of a command."""
        return self._subcommand_parsers[name]

    def _add_subcommands(self, parser: LightningArgumentParser, **kwargs: Any) -> None:
        """Add the commands, without the Trainer methods' own arguments, which would do nothing or unpickle."""
        self._subcommand_parsers = {}
        subcommands = parser.add_subcommands()
        for name, description in self.commands.items():
            command = self.command_parser(name)
            self._add_arguments(command)
            self._subcommand_parsers[name] = command
            subcommands.add_subcommand(name, command, help=description)

    def _parse_ckpt_path(self) -> None:
        """Do nothing. Lightning would let a checkpoint's settings silently override the config and the flags."""

    def _run_subcommand(self, subcommand: str) -> None:
        self.run_command(subcommand)

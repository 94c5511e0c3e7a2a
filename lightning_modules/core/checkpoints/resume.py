"""Resuming: a run's position, which means the same for any number of processes, and what must not have changed."""

from dataclasses import dataclass

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from litpolicy.errors import require
from litpolicy.runtime.internals.lightning_internals import write_loop_state
from litpolicy.runtime.types import Checkpoint, Json

READERS_VERSION = 3  # raised whenever a release reads some file in another way than the one before
_AFRESH = "or start a new run without --ckpt_path."
_GO_ON = "To go on from its weights with the rows as they are now, add --model.allow_changed_data=true."


@dataclass(frozen=True)
class RunShape:
    """What decides which examples each update sees."""

    fingerprint: str  # of the data
    seed: int
    batch_size: int
    batches_per_update: int  # on all processes


@dataclass(frozen=True)
class Position:
    """Where the next update starts. Batches are counted over all processes."""

    epoch: int = 0
    batches_in_epoch: int = 0
    batches: int = 0

    def moved(self, was: RunShape, now: RunShape) -> "Position":
        """Return the same place in a run that splits its updates in another way. Other rows start their epoch anew."""
        require(was.seed == now.seed, f"The checkpoint has seed_everything={was.seed}. Restore it, {_AFRESH}")
        old = was.batches_per_update
        new = now.batches_per_update
        require(
            was.batch_size * old == now.batch_size * new,
            "The checkpoint's global batch (data.batch_size x trainer.accumulate_grad_batches x processes) is "
            f"{was.batch_size * old}, not {now.batch_size * new}. Match it, {_AFRESH}",
        )
        in_epoch = self.batches_in_epoch if was.fingerprint == now.fingerprint else 0
        return Position(self.epoch, in_epoch * new // old, self.batches * new // old)

    def write_into(self, checkpoint: Checkpoint, trainer: Trainer) -> None:
        """Make a checkpoint resume at this position, with the Trainer's number of processes."""
        limit = -1 if trainer.max_epochs is None else trainer.max_epochs
        require(limit < 0 or self.epoch <= limit, f"The checkpoint is past trainer.max_epochs. Raise it, {_AFRESH}")
        write_loop_state(
            checkpoint,
            epoch=self.epoch,
            batches_in_epoch=self.batches_in_epoch // trainer.world_size,
            batches=self.batches // trainer.world_size,
        )


def changed_data_warning(stored: Json) -> str:
    """Say that a run has gone on with other rows. Today's checkpoints record theirs, which keeps them out of scores."""
    warning = "The run went on with other rows than it began with"
    if stored["readers_version"] == READERS_VERSION:
        return f"{warning}. Its earlier scores are of other held-out rows."
    return f"{warning}, so rows that are now held out may have been trained on."


def changed_data_message(stored: Json) -> str:
    """Say why a checkpoint's rows may not be today's, and how to go on."""
    if stored["readers_version"] == READERS_VERSION:
        return f"The data or its settings have changed since the checkpoint. Restore them, {_AFRESH} {_GO_ON}"
    return (
        "The checkpoint is from an earlier release, and its rows are now read differently: that release misread some "
        f"files, or else the data or its settings have changed since. {_GO_ON} Or start a new run without --ckpt_path."
    )


def require_same_settings(checkpoint: Checkpoint, settings: Json, arguments: Json) -> None:
    """Refuse a checkpoint whose weights were made with other settings."""
    stored = checkpoint["litpolicy"].get("fixed_settings")
    if stored is None:  # an older checkpoint has only the constructor's arguments, so like is compared with like
        stored = checkpoint["hyper_parameters"]
        settings = {key: arguments.get(key, value) for key, value in settings.items()}
    for key, value in settings.items():
        was = stored.get(key, value)
        require(was == value, f"The checkpoint has model.{key}={was}, which cannot change.")


def keep_new_settings(checkpoint: Checkpoint, optimizer: Optimizer) -> None:
    """Write a new optimiser's settings into a checkpoint, whose optimiser would bring back its old ones."""
    stored_groups = checkpoint["optimizer_states"][0]["param_groups"]
    for old, new in zip(stored_groups, optimizer.param_groups, strict=True):
        old.update({key: value for key, value in new.items() if key != "params"})

"""A run's best weights: keeping them, restoring them, and scoring them again."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from litpolicy.errors import require
from litpolicy.lightning_modules.core.algorithm import Algorithm
from litpolicy.lightning_modules.core.checkpoints.files import read_checkpoint, shards_of
from litpolicy.lightning_modules.core.checkpoints.sharded_state import StoredWeights, require_sound
from litpolicy.lightning_modules.core.record import Record
from litpolicy.lightning_modules.core.strategy import shard_count
from litpolicy.runtime.internals.lightning_internals import run_validation, unobserved
from litpolicy.runtime.types import Checkpoint, Json, Metrics

from .export_files import stored_report
from .folder import on_main_process


@dataclass(frozen=True)
class _Moment:
    """What a checkpoint's validation depended on, beside its weights."""

    epoch: int
    update: int
    data_state: Json | None

    @classmethod
    def of(cls, checkpoint: Checkpoint, module: Algorithm) -> "_Moment":
        return cls(checkpoint["epoch"], checkpoint["global_step"], checkpoint.get(type(module.data).__qualname__))


class BestWeights:
    """Holds a run's best weights. Only the main process need be able to read them, unless they are sharded.

    Attributes:
        file: The checkpoint that they are saved to. Without one, they are kept in memory.
    """

    def __init__(self) -> None:
        self.file: Path | None = None
        self._in_memory: dict[str, Tensor] | None = None

    def keep(self, module: Algorithm) -> None:
        """Note the current weights as the best, unless a checkpoint is about to."""
        if self.file is None:
            self._in_memory = {key: value.detach().cpu().clone() for key, value in module.state_dict().items()}

    def restore(self, module: Algorithm) -> None:
        """End with the best weights, or say that they are gone."""
        if module.record.best_update in (None, module.global_step):
            return
        found, _ = self._load(module)
        if not found:
            on_main_process(module.trainer, lambda: _protect_export(module, self.file))
            module.warnings.add("The best weights are from before this run and are gone, so the last ones are kept.")
            module.record.best_update = None
            module.record.best_val = {}

    def score_again(self, module: Algorithm, current: Checkpoint) -> Metrics:
        """Validate them, and go back to the weights of the `current` checkpoint. No metrics if they are gone."""
        if module.record.best_update == module.global_step:
            return _validate_quietly(module, _Moment.of(current, module))
        found, moment = self._load(module)
        try:
            return _validate_quietly(module, moment) if found and moment else {}
        finally:
            module.load_state_dict(current["state_dict"])

    def _load(self, module: Algorithm) -> tuple[bool, _Moment | None]:
        trainer = module.trainer
        stored = self._read(module) if trainer.is_global_zero else None
        weights = self._in_memory if stored is None else stored["state_dict"]
        facts = weights is not None, stored and _Moment.of(stored, module), stored and shards_of(stored)
        found, moment, shards = trainer.strategy.broadcast(facts)
        if not found:
            return False, None
        if shards:
            require_sound(shards, trainer.world_size)
            module.load_state_dict(StoredWeights(shards))
        elif shard_count(trainer) > 1:  # each process has its own rows to take
            own = self._in_memory if self.file is None else read_checkpoint(self.file)["state_dict"]
            module.load_state_dict(own or {})
        else:
            _load_on_all(module, weights)
        return True, moment or None

    def _read(self, module: Algorithm) -> Checkpoint | None:
        if self.file is None or not self.file.is_file():
            return None
        stored = read_checkpoint(self.file)
        return stored if stored["global_step"] == module.record.best_update else None


def _load_on_all(module: Algorithm, weights: Mapping[str, Tensor] | None) -> None:
    """Load the weights that the main process has."""
    if weights is not None:
        module.load_state_dict(weights)
    if module.trainer.world_size > 1:
        for tensor in module.state_dict().values():
            shared = tensor.to(module.trainer.strategy.root_device)
            dist.broadcast(shared, 0)
            tensor.copy_(shared)


def _protect_export(module: Algorithm, file: Path | None) -> None:
    """Refuse to replace a finished run's export by its last weights."""
    if file is None:
        return
    run = file.parent.parent
    report = stored_report(run)
    is_finished = (report.get("updates"), report.get("best_update")) == (module.global_step, module.record.best_update)
    require(
        not (is_finished and (run / "export").is_dir()),
        f"{run} is finished, and {file} is gone, so only its export still has the best weights. Use the export, or "
        "train for longer.",
    )


def _validate_quietly(module: Algorithm, moment: _Moment) -> Metrics:
    """Validate the loaded weights as at an earlier moment. No callback or logger sees it, and no record keeps it."""
    data_state = module.data.state_dict()
    record = module.record
    validation_due = module.validation_due
    module.record = Record()
    try:
        if moment.data_state:
            module.data.load_state_dict(moment.data_state)
        with unobserved(module.trainer), module.as_of(moment.epoch, moment.update):
            run_validation(module.trainer)
        return dict(module.record.results["val"])
    finally:
        module.record = record
        module.validation_due = validation_due
        if moment.data_state:
            module.data.load_state_dict(data_state)

"""Validate other weights than the current ones, and leave no trace of it."""

from typing import Any

from lightning.pytorch import Trainer

from ..lightning_modules.base import Algorithm
from ..lightning_modules.loops import run_validation
from ..lightning_modules.record import Record


def moment_of(checkpoint: dict[str, Any], module: Algorithm) -> dict[str, Any]:
    """What a checkpoint's validation depended on, beside its weights."""
    data_state = checkpoint.get(type(module.data).__qualname__)
    return {"epoch": checkpoint["epoch"], "update": checkpoint["global_step"], "data": data_state}


def validate_quietly(trainer: Trainer, module: Algorithm, moment: dict[str, Any]) -> dict[str, float]:
    """The metrics of the loaded weights, as they would have been at that moment. No callback or logger sees them."""
    data_state = module.data.state_dict()
    before = trainer.callbacks, trainer.loggers, module.record, module.validation_due  # type: ignore[attr-defined]
    trainer.callbacks, trainer.loggers, module.record = [], [], Record()  # type: ignore[attr-defined]
    try:
        if moment["data"]:
            module.data.load_state_dict(moment["data"])
        with module.as_of(moment["epoch"], moment["update"]):
            run_validation(trainer)
        return dict(module.record.results["val"])
    finally:
        trainer.callbacks, trainer.loggers, module.record, module.validation_due = before  # type: ignore[attr-defined]
        if moment["data"]:
            module.data.load_state_dict(data_state)

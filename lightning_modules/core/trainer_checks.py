"""Refuse the Trainer settings and the data that the algorithms cannot honour."""

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from litpolicy import datamodules
from litpolicy.errors import UsageError, require
from litpolicy.runtime.internals.lightning_internals import overfits, starts_processes_as_commands


def check_trainer(trainer: Trainer) -> None:
    """Refuse unsupported settings, each with the key to use instead."""
    strategy = trainer.strategy
    require(
        isinstance(strategy, SingleDeviceStrategy | DDPStrategy) and not isinstance(strategy, DeepSpeedStrategy),
        f"{type(strategy).__name__} is not supported. Set trainer.strategy to auto, ddp or fsdp; in Python, the last "
        "is litpolicy.lightning_modules.FullyShardedStrategy().",
    )
    require(  # the process that starts those has no networks to take the trained weights back into
        starts_processes_as_commands(trainer),
        "Set trainer.strategy to ddp, not a spawn or fork form. In a notebook, which has no other, set devices=1.",
    )
    require(
        trainer.precision in ("32-true", "bf16-mixed"),
        f"trainer.precision={trainer.precision} is not supported: trained weights stay in fp32, without loss scaling. "
        "Use 32-true or bf16-mixed.",
    )
    require(
        trainer.gradient_clip_algorithm in (None, "norm"),
        "trainer.gradient_clip_algorithm must be norm. Set the norm with model.max_grad_norm.",
    )
    require(
        not overfits(trainer),
        "trainer.overfit_batches is not supported. Use trainer.limit_train_batches.",
    )
    require(trainer.accumulate_grad_batches >= 1, "trainer.accumulate_grad_batches must be at least 1.")


def check_validation_interval(trainer: Trainer, batches: int) -> None:
    """Refuse an interval that no epoch reaches. Lightning would raise only after the model has loaded."""
    interval = trainer.val_check_interval
    limit = trainer.limit_train_batches
    batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
    require(batches or not limit, f"trainer.limit_train_batches={limit} leaves no batch to train on.")
    if isinstance(interval, int) and trainer.check_val_every_n_epoch is not None and trainer.limit_val_batches:
        require(
            interval <= batches,
            f"trainer.val_check_interval={interval} is longer than an epoch of {batches} batches. Lower it, or set "
            "trainer.check_val_every_n_epoch to null to count across epochs.",
        )


def check_data(algorithm: str, needed: type, data: object) -> None:
    """Refuse data of another kind than the algorithm learns from, and name the classes that fit."""
    if isinstance(data, needed):
        return
    public = {name: getattr(datamodules, name) for name in sorted(datamodules.__all__)}
    choices = [name for name, value in public.items() if isinstance(value, type) and issubclass(value, needed)]
    raise UsageError(f"{algorithm} cannot learn from {type(data).__name__}. Use --data {' or '.join(choices)}.")

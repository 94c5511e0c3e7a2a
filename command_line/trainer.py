"""Make a stock Trainer from the `trainer` section, with what the command line adds to it."""

import os
from collections.abc import Callable

from lightning.fabric.plugins import ClusterEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar

from litpolicy.callbacks import Checkpoints
from litpolicy.callbacks.progress import Progress
from litpolicy.callbacks.run.processes import environment_without_srun, launched_shape
from litpolicy.errors import UsageError, brief, require
from litpolicy.lightning_modules import FullyShardedStrategy
from litpolicy.runtime.types import Json

TRAINER_DEFAULTS = {"default_root_dir": "runs", "num_sanity_val_steps": 0, "enable_model_summary": False}
LOGGER_ENVIRONMENT = {
    "MLFLOW_ALLOW_FILE_STORE": "true",  # MLFlowLogger's default store, which MLflow opens only on request
    "WANDB_X_DISABLE_META": "true",  # that metadata holds the command line, with any secret in it
}


def prepare_for_loggers() -> None:
    """Set the variables that other libraries' loggers read as they are made, unless the user has."""
    for name, value in LOGGER_ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def make_trainer(config: Json, checkpoints: Checkpoints, preferred_precision: Callable[[Trainer], str]) -> Trainer:
    """Make the Trainer. Where the precision is not set, the algorithm chooses it for the accelerator."""
    callbacks = _listed(config["callbacks"])
    has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if config["enable_progress_bar"] is not False and not has_bar:
        callbacks.append(Progress())
    if config["enable_checkpointing"] is not False:
        callbacks.append(checkpoints)
    config = config | {"callbacks": callbacks} | _launchers_shape(config)
    if config["logger"] in (None, True):
        config["logger"] = False  # TensorBoard is added once the run folder is known
    plugins = _listed(config["plugins"])
    if not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
        environment = environment_without_srun(config["num_nodes"])
        if environment is not None:
            config["plugins"] = [*plugins, environment]
    strategy = config["strategy"]
    is_sharded = strategy == "fsdp"
    if isinstance(strategy, str) and strategy.startswith("fsdp_"):
        raise UsageError(f"trainer.strategy={strategy} is not supported. Use fsdp.")
    try:
        if config["precision"] is None and not plugins:
            probe = Trainer(barebones=True, devices=1, accelerator=config["accelerator"], plugins=config["plugins"])
            config["precision"] = preferred_precision(probe)
        if not is_sharded:
            return Trainer(**config)
        config["strategy"] = FullyShardedStrategy()
        trainer = Trainer(**config)
        if trainer.num_devices * trainer.num_nodes > 1:
            return trainer
        config["strategy"] = "auto"
        return Trainer(**config)
    except (MisconfigurationException, ValueError, TypeError, ImportError) as error:
        raise UsageError(f"trainer: {brief(error, 300)}") from error


def _launchers_shape(config: Json) -> Json:
    """Fill in `devices` and `num_nodes` from torchrun or srun, and refuse values that differ from theirs."""
    unset = {"devices": "auto", "num_nodes": 1}
    filled = {}
    for key, launched in launched_shape().items():
        given = config[key]
        if given == unset[key]:
            filled[key] = launched
        elif str(given).isdigit():
            require(
                int(given) == launched,
                f"trainer.{key}={given}, but the launcher's is {launched}. Leave it out, or match them.",
            )
    return filled


def _listed(value: object) -> list[object]:
    if not value:
        return []
    return list(value) if isinstance(value, list) else [value]

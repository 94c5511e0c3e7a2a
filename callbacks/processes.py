"""The processes of one run: how many a launcher made, and ending them together."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment  # type: ignore[attr-defined]

from ..errors import UsageError, brief, require

_FAILURE = "litpolicy/failure"


def launched_shape() -> dict[str, int]:
    """`trainer.devices` and `trainer.num_nodes`, where torchrun or srun has settled them."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        total, each = int(env["WORLD_SIZE"]), int(env["LOCAL_WORLD_SIZE"])
    elif SLURMEnvironment.detect() and "SLURM_STEP_ID" in env:  # without srun, the other tasks are never started
        total = int(env["SLURM_NTASKS"])
        each = total // int(env.get("SLURM_NNODES", 1))
    else:
        return {}
    require(each and total % each == 0, f"The {total} processes must be spread evenly over the nodes.")
    return {"devices": each, "num_nodes": total // each}


def stop_watching_children(trainer: Trainer) -> list[Any]:
    """Lightning kills the main process when one that it started exits with any status but 0."""
    watched = getattr(trainer.strategy.launcher, "procs", [])
    children, watched[:] = list(watched), []
    return children


@contextmanager
def failing_together(trainer: Trainer) -> Iterator[None]:
    """When one process fails, the others lose their connection to it. They then report its error, and not that."""
    try:
        yield
    except Exception as error:
        for child in stop_watching_children(trainer):  # under NCCL they would wait for us until a timeout
            with suppress(Exception):
                child.wait(2)
            child.kill()
        first = _first_failure(f"Process {trainer.global_rank} failed with {type(error).__name__}: {brief(error, 400)}")
        if first is not None and not first.startswith(f"Process {trainer.global_rank} ") and _is_lost_peer(error):
            raise (UsageError(first) if " UsageError: " in first else SystemExit(f"Error: {first}")) from None
        raise


def _first_failure(own: str) -> str | None:
    if not (dist.is_available() and dist.is_initialized()):
        return None
    try:
        return str(dist.distributed_c10d._get_default_store().compare_set(_FAILURE, "", own).decode())
    except RuntimeError:  # the store went with the main process
        return None


def _is_lost_peer(error: Exception) -> bool:
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error).lower())

"""The processes of one run: how many a launcher made, and ending them together."""

import os
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import Popen

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment  # type: ignore[attr-defined]
from lightning.pytorch.utilities.exceptions import SIGTERMException

from litpolicy.errors import RunError, Stopped, UsageError, brief, require, stop_status, summary_of
from litpolicy.runtime.internals.lightning_internals import has_default_timeout, stop_watching_children
from litpolicy.runtime.internals.torch_internals import set_collective_timeout
from litpolicy.runtime.machine.distributed import LONGEST_WAIT, all_gather
from litpolicy.runtime.messages import Warnings, log

from .peers import Ending, Peers

GRACE_SECONDS = 5  # for this process to notice another's failure by itself, and to close its files


def launched_shape() -> dict[str, int]:
    """Return `trainer.devices` and `trainer.num_nodes`, where torchrun or srun has settled them."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        total = int(env["WORLD_SIZE"])
        each = int(env["LOCAL_WORLD_SIZE"])
    elif SLURMEnvironment.detect() and "SLURM_STEP_ID" in env:  # without srun, the other tasks are never started
        total = int(env["SLURM_NTASKS"])
        each = total // int(env.get("SLURM_NNODES", 1))
    else:
        return {}
    require(each and total % each == 0, f"The {total} processes must be spread evenly over the nodes.")
    return {"devices": each, "num_nodes": total // each}


def environment_without_srun(num_nodes: int) -> LightningEnvironment | None:
    """Have Lightning start the processes in a SLURM job without srun. It would take them to be started already."""
    if launched_shape() or not SLURMEnvironment.detect():
        return None
    require(num_nodes == 1, f"trainer.num_nodes={num_nodes} needs a launcher. Start the command with srun.")
    return LightningEnvironment()


def announce_automatic_devices(trainer: Trainer, warnings: Warnings) -> None:
    """Say what `devices: auto` has taken: every GPU, or under a launcher as many as it has started processes."""
    if trainer.strategy.root_device.type != "cuda":
        return
    visible = torch.cuda.device_count()
    if trainer.num_devices < visible:
        warnings.add(
            f"This node has {visible} GPUs, but the launcher started processes for {trainer.num_devices}. Start one "
            "for each, or set trainer.devices to say that this is meant."
        )
    elif trainer.world_size > 1 and not launched_shape():
        log.info(
            f"trainer.devices is auto, so all {visible} GPUs train, each on data.batch_size rows: an update has "
            f"{visible} times as many rows as on one."
        )


@contextmanager
def failing_together(trainer: Trainer, warnings: Warnings) -> Iterator[None]:
    """End all processes within seconds when one fails or dies. They report that, and not their lost connection."""
    if trainer.world_size == 1:
        yield
        return
    children: list[Popen[bytes]] = []

    def leave(failure: Ending) -> None:
        """Exit from another thread. The main one may be deep in a collective, where no exception can reach it."""
        time.sleep(GRACE_SECONDS)
        os.write(2, f"\nError: {failure.message}\n".encode())
        _end(children)
        os._exit(failure.status)

    peers = Peers(leave)
    is_connected = peers.connect(trainer)
    if all(all_gather(is_connected, trainer.world_size)) and has_default_timeout(trainer):
        set_collective_timeout(LONGEST_WAIT)  # a process that is late is then known to be alive
    if is_connected:
        children += stop_watching_children(trainer)
    else:
        warnings.add("Some processes cannot connect to the main one, so if one dies the others may wait for it.")
    try:
        yield
    except BaseException as error:
        failure = peers.wait_for_failure(2) if _is_lost_peer(error) else None
        peers.end(failure or _ending(trainer.global_rank, error))
        _end([*children, *stop_watching_children(trainer)])
        if failure is not None:
            raise RunError(failure.message, failure.status) from None
        raise
    peers.end(Ending(0))


@contextmanager
def refusing_exits() -> Iterator[None]:
    """Turn a `sys.exit()` in a user's task or callback into a failure. It would look like a finished run."""
    try:
        yield
    except SystemExit as stop:
        if isinstance(stop, SIGTERMException) or stop_status(stop) or (stop.code and isinstance(stop.code, int)):
            raise
        place = traceback.extract_tb(stop.__traceback__)[-1]
        raise RunError(
            f"{Path(place.filename).name}, line {place.lineno} raised {brief(repr(stop))} before the run had finished."
        ) from None


def _ending(rank: int, error: BaseException) -> Ending:
    if isinstance(error, Stopped) and error.together:
        return Ending(0)  # the others are leaving too, and the main one may still have to requeue the job
    status = stop_status(error)
    if status:
        return Ending(status, f"Process {rank} was stopped by a signal.")
    if isinstance(error, UsageError):
        return Ending(2, f"Process {rank} failed: {brief(error, 600)}")
    summary = summary_of(error)
    if summary:
        return Ending(1, f"Process {rank} failed: {summary}")
    return Ending(1, f"Process {rank} failed with {type(error).__name__}: {brief(error, 400)}")


def _end(children: list[Popen[bytes]]) -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    for child in children:
        with suppress(Exception):
            child.wait(max(0.0, deadline - time.monotonic()))
        child.kill()


def _is_lost_peer(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error).lower())

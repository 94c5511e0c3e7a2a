"""Where a run trains: one line that says so, and warnings where that is probably not what was meant."""

import os
from pathlib import Path

import torch
from lightning.pytorch import Trainer

from litpolicy.runtime.messages import counted

DEVICE_FILES = Path("/dev")


def rows_per_update(trainer: Trainer, batch_size: int) -> int:
    """Return the size of the global batch."""
    return batch_size * trainer.accumulate_grad_batches * trainer.world_size


def placement(trainer: Trainer, batch_size: int) -> str:
    """Say in one line what a run uses: the devices, the processes, the precision and the rows in an update."""
    device = trainer.strategy.root_device
    processes = trainer.world_size
    where = f"the {device.type.upper()}"
    if device.type == "cuda":
        visible = torch.cuda.device_count() * trainer.num_nodes
        where = f"{processes} of {counted(visible, 'GPU')} ({torch.cuda.get_device_name(device)})"
    nodes = f" on {trainer.num_nodes} nodes" if trainer.num_nodes > 1 else ""
    factors = [f"data.batch_size {batch_size}"]
    if trainer.accumulate_grad_batches > 1:
        factors.append(f"{trainer.accumulate_grad_batches} accumulated batches")
    if processes > 1:
        factors.append(f"{processes} processes")
    rows = counted(rows_per_update(trainer, batch_size), "row")
    return (
        f"Running on {where}, in {counted(processes, 'process', 'processes')}{nodes}, at precision "
        f"{trainer.precision}, with {rows} in an update ({' x '.join(factors)})."
    )


def placement_warnings(trainer: Trainer) -> list[str]:
    """List the devices and processes that are unused, untested or missing."""
    device = trainer.strategy.root_device
    processes = trainer.world_size
    warnings = []
    if device.type == "mps":
        warnings.append(
            "This run is on Apple's GPU (MPS), where litpolicy has never been tested. If it fails, set "
            "trainer.accelerator to cpu."
        )
    if device.type == "cpu" and torch.cuda.is_available():
        warnings.append("A GPU is there, but this run is on the CPU. To use it, set trainer.accelerator to gpu.")
    elif device.type == "cpu" and _has_nvidia_card():
        warnings.append(
            f"An NVIDIA GPU is there, but torch {torch.__version__} cannot use it, so this run is on the CPU. Install "
            "a CUDA build of torch that suits the driver."
        )
    asked = trainer.num_devices * trainer.num_nodes
    allotted = int(os.environ.get("SLURM_NTASKS", 1))
    if processes < asked or (processes < allotted and "SLURM_STEP_ID" not in os.environ):
        asker = "trainer.devices and trainer.num_nodes ask" if processes < asked else "The SLURM job asks"
        warnings.append(
            f"{asker} for {asked if processes < asked else allotted} processes, but only {processes} started, so an "
            "update has fewer rows. Under SLURM, start the command with srun, with one task for each device."
        )
    return warnings


def _has_nvidia_card() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    unallotted = "SLURM_JOB_ID" in os.environ and "CUDA_VISIBLE_DEVICES" not in os.environ
    return not hidden and not unallotted and any(DEVICE_FILES.glob("nvidia[0-9]*"))

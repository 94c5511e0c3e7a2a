"""How much memory a process may use, and what to say when it runs out."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from litpolicy.errors import UsageError

from .control_groups import memory_limits

WAYS_OUT = (
    "Train an adapter with model.lora, set model.optimizer to adafactor, lower model.max_tokens_per_pass, "
    "or turn on model.gradient_checkpointing."
)


def available_bytes(device: torch.device) -> int:
    """Return all the memory of a GPU, or what this machine, its container or its SLURM job allows."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return min([int(psutil.virtual_memory().total), *memory_limits()])


def free_bytes(device: torch.device) -> int:
    """Return what this process can still fill. On a GPU, that leaves out what other programs hold."""
    if device.type != "cuda":
        return available_bytes(device)  # not what is free just now, so that a resumed run cuts the same passes
    try:
        unclaimed = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    except Exception:  # a runtime that cannot say; the estimate must not be what stops a run
        unclaimed = available_bytes(device)
    return int(unclaimed - torch.cuda.memory_allocated(device))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error is a failed allocation, on a GPU or a CPU."""
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Turn a failed allocation into the short error."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise UsageError(f"Out of memory. {WAYS_OUT}") from error
        raise

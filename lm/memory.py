"""Say so before the download when a model plainly cannot fit."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from ..errors import UsageError, require
from .source import Source, loading

WAYS_OUT = (
    "Train an adapter with model.lora, set model.optimizer to adafactor, lower model.max_tokens_per_pass, "
    "or turn on model.gradient_checkpointing."
)


def available_bytes(device: torch.device) -> int:
    """All the memory of a GPU, or of this machine or its container."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.is_file() else ""
    total = int(psutil.virtual_memory().total)
    return min(total, int(limit)) if limit.isdigit() else total


def require_room(source: Source, bytes_per_weight: int, available: int) -> float:
    """The share of the memory that a model needs. It is counted on the meta device, where it takes none."""
    from transformers import AutoModelForCausalLM

    with loading(source.base), torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(source.config), trust_remote_code=source.trust_remote_code
        )
    count = sum(parameter.numel() for parameter in model.parameters())
    require(
        count * bytes_per_weight <= 0.95 * available,
        f"{source.base} has {count / 1e9:.2g} billion weights, needs {count * bytes_per_weight / 1e9:,.0f} GB before "
        f"any activations, and has {available / 1e9:,.0f} GB. {WAYS_OUT}",
    )
    return float(count * bytes_per_weight / available)


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Turn a failed allocation into the short error."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise UsageError(f"Out of memory. {WAYS_OUT}") from error
        raise

"""How much memory a process may use, and the shares of it that sampling takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch

from litpolicy.errors import UsageError

WAYS_OUT = (
    "Train an adapter with model.lora, set model.optimizer to adafactor, lower model.max_tokens_per_pass, "
    "or turn on model.gradient_checkpointing."
)
CACHED_PER_TRAINED_TOKEN = 16  # a token's keys and values take about a sixteenth of its activations in training
CACHE_SHARE = 0.1  # of a GPU, where the cache stays for the whole run
COPY_SHARE = 0.6  # the weights, their training state and their copies for decoding may take this share
OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def available_bytes(device: torch.device) -> int:
    """All the memory of a GPU, or what this machine, its container or its SLURM job allows."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return min([int(psutil.virtual_memory().total), *_cgroup_limits()])


def free_bytes(device: torch.device) -> int:
    """What this process can still fill. On a GPU, that leaves out what other programs hold."""
    if device.type != "cuda":
        return available_bytes(device)  # not what is free just now, so that a resumed run cuts the same passes
    try:
        unclaimed = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    except Exception:  # a runtime that cannot say; the estimate must not be what stops a run
        unclaimed = available_bytes(device)
    return int(unclaimed - torch.cuda.memory_allocated(device))


def _cgroup_limits() -> Iterator[int]:
    """The limits of this process's control group and of each one above it. SLURM sets a job's, above the step's."""
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.is_file() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, name = (CGROUP_ROOT / "memory", "memory.limit_in_bytes") if controllers else (CGROUP_ROOT, "memory.max")
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            file = root / folder / name
            limit = file.read_text().strip() if file.is_file() else ""
            if limit.isdigit():
                yield int(limit)


def room_for_copies(model_bytes: int, device: torch.device) -> float:
    """The bytes that copies of the weights may take, beside a model and its training state."""
    return max(0.0, COPY_SHARE * available_bytes(device) - model_bytes)


def attention_width(config: Any, *, keys: bool = False) -> int:
    """The numbers in one token's queries, or in its keys."""
    heads = getattr(config, "num_attention_heads", None) or 1
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return int(size * ((getattr(config, "num_key_value_heads", None) or heads) if keys else heads))


def cache_bytes_per_token(config: Any) -> int:
    """At most: keys in fp32, and values in fp32 or bf16."""
    return int(8 * config.num_hidden_layers * attention_width(config, keys=True))


def cached_tokens(config: Any, budget: int, device: torch.device) -> int:
    """How many tokens' keys and values the sampler may hold at once."""
    tokens = CACHED_PER_TRAINED_TOKEN * budget
    if device.type == "cuda":
        return min(tokens, int(CACHE_SHARE * available_bytes(device) / cache_bytes_per_token(config)))
    return tokens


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

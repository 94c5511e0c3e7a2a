"""Take weights and the optimiser's state out of a checkpoint, and put them in, whoever holds which rows of them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from litpolicy.errors import UsageError, listing, require
from litpolicy.runtime.machine.distributed import all_gather
from litpolicy.runtime.machine.shards import as_distributed, own_rows, whole_shape
from litpolicy.runtime.types import Checkpoint, Json

from .files import way_back
from .shard_files import Shards, write_shards

WEIGHTS = "weights/"
OPTIMIZER = "optimizer/"


class StoredWeights(dict[str, Tensor]):
    """The `state_dict` of a sharded checkpoint. It has each weight's shape, and reads the numbers when asked to."""

    def __init__(self, shards: Shards) -> None:
        shapes = shards.facts["shapes"].items()
        super().__init__(
            {
                name.removeprefix(WEIGHTS): torch.empty(shape, device="meta")
                for name, shape in shapes
                if name.startswith(WEIGHTS)
            }
        )
        self.shards = shards

    def read_into(self, weights: Mapping[str, Tensor]) -> None:
        """Read this process's rows straight into the weights."""
        self.shards.read_into({WEIGHTS + name: as_distributed(own.detach(), own) for name, own in weights.items()})


def require_fitting(weights: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
    """Require a stored tensor for every weight, and no other. It may be whole, or shaped as this process's shard."""
    odd = weights.keys() ^ stored.keys()
    for name in weights.keys() - odd:
        if stored[name].shape not in (weights[name].shape, whole_shape(weights[name])):
            odd.add(name)
    require(not odd, f"The checkpoint's weights do not fit this model: {listing(sorted(odd), 3)}.")


def load_trained(weights: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
    """Give this process's weights their stored values."""
    require_fitting(weights, stored)
    if isinstance(stored, StoredWeights):
        stored.read_into(weights)
        return
    for name, own in weights.items():
        own.detach().copy_(own_rows(stored[name], own))


def move_into_shards(
    checkpoint: Checkpoint, weights: Mapping[str, Tensor], optimized: Sequence[Tensor], path: Path
) -> None:
    """Write a checkpoint's large tensors as shards, and leave their description in it. All processes must call this."""
    tensors = {WEIGHTS + name: as_distributed(own.detach(), own) for name, own in weights.items()}
    checkpoint["state_dict"] = {}
    for stored in checkpoint.get("optimizer_states", ()):
        stored["state"] = {index: dict(state) for index, state in stored["state"].items()}
        for index, key, state in _large_states(checkpoint):
            tensors[f"{OPTIMIZER}{index}/{key}"] = as_distributed(state[key], optimized[index])
            state[key] = None
    facts = write_shards(tensors, path.parent, checkpoint["global_step"])
    checkpoint["litpolicy"]["shards"] = facts | {"checkpoint": str(path.absolute())}


def require_sound(shards: Shards, processes: int) -> None:
    """Verify the checksums. All processes must call this together, and each reads a share of the files."""
    found = shards.missing() or shards.damaged(dist.get_rank() if processes > 1 else 0, processes)
    files = [file for file in all_gather(found, processes) if file is not None]
    if files:
        raise UsageError(f"{shards.checkpoint} is damaged in its shard {files[0]}.{way_back(shards.checkpoint)}")


def take_own_optimizer_state(checkpoint: Checkpoint, shards: Shards | None, optimized: Sequence[Tensor]) -> None:
    """Leave in a checkpoint the rows of the optimiser's state that belong to this process's weights."""
    wanted = {}
    for index, key, state in _large_states(checkpoint):
        own = optimized[index]
        if shards is not None:
            state[key] = torch.empty_like(own, requires_grad=False)
            wanted[f"{OPTIMIZER}{index}/{key}"] = as_distributed(state[key], own)
        elif own_rows(state[key], own) is not state[key]:
            state[key] = own_rows(state[key], own).clone()
    if shards is not None:
        shards.read_into(wanted)


def _large_states(checkpoint: Checkpoint) -> Iterator[tuple[int, str, Json]]:
    """Yield the place of each tensor that the optimiser keeps for a weight, other than a single number."""
    for index, state in checkpoint["optimizer_states"][0]["state"].items():
        for key, value in state.items():
            if value is None or (isinstance(value, Tensor) and value.ndim):
                yield index, key, state

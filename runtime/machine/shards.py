"""Weights of which each process holds some rows.

`fully_shard` makes them distributed tensors. The optimiser, clipping and the reference get a plain parameter in the
same memory, called the weight's shard, so they are the same code with and without sharding.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

# By the weight's id. Moving a module replaces a distributed weight's attributes, and fails if it has a weak reference.
_SHARDS: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def make_shard(weight: "DTensor") -> Tensor:
    """Make a distributed weight's shard. `shard_of` finds it for as long as the caller keeps it."""
    shard = nn.Parameter(cast("DTensor", weight.detach()).to_local(), weight.requires_grad)
    vars(shard)["distributed"] = weight
    _SHARDS[id(weight)] = shard
    return shard


def shard_of(weight: Tensor) -> Tensor:
    """Return this process's part of a weight. Of one that is not sharded, that is all of it."""
    return _SHARDS.get(id(weight), weight)


def distributed_weight(shard: Tensor) -> "DTensor | None":
    """Return the weight that a parameter is the shard of, if it is one."""
    return cast("DTensor | None", vars(shard).get("distributed"))


def whole_shape(shard: Tensor) -> torch.Size:
    """Return the shape of the whole weight."""
    weight = distributed_weight(shard)
    return shard.shape if weight is None else weight.shape


def own_rows(whole: Tensor, shard: Tensor) -> Tensor:
    """Select the rows of a whole tensor that belong with a shard."""
    if distributed_weight(shard) is None or whole.shape != whole_shape(shard):
        return whole
    start = min(len(whole), dist.get_rank() * math.ceil(len(whole) / dist.get_world_size()))
    return whole[start : start + len(shard)]


def as_distributed(rows: Tensor, shard: Tensor) -> Tensor:
    """Tell torch which rows of the whole a tensor is, if it is shaped like a shard, as Adam's moments are."""
    weight = distributed_weight(shard)
    if weight is None or rows.shape != shard.shape:
        return rows
    layout = weight.device_mesh, weight.placements
    return type(weight).from_local(rows.detach(), *layout, shape=weight.shape, stride=weight.stride())


def gathered(shard: Tensor, dtype: torch.dtype) -> Tensor:
    """Join the shards of a weight. All processes must call this together."""
    count, *others = whole_shape(shard)
    most = math.ceil(count / dist.get_world_size())
    padded = shard.new_zeros(most, *others, dtype=dtype)
    padded[: len(shard)] = shard.detach()
    whole = padded.new_empty(most * dist.get_world_size(), *others)
    dist.all_gather(list(whole.split(most)), padded)
    return whole[:count]


@contextmanager
def on_main_host(shards: Iterable[Tensor]) -> Iterator[None]:
    """Put whole weights in the main process's host memory for a while, where `whole_on_host` finds them."""
    sharded = [shard for shard in shards if distributed_weight(shard) is not None]
    try:
        for shard in sharded:
            whole = gathered(shard, shard.dtype)
            if dist.get_rank() == 0:
                vars(shard)["whole"] = whole.cpu()
        yield
    finally:
        for shard in sharded:
            vars(shard).pop("whole", None)


def whole_on_host(weight: Tensor) -> Tensor | None:
    """Return all of a weight on the host. A sharded one is there only within `on_main_host`."""
    shard = shard_of(weight)
    if distributed_weight(shard) is None:
        return weight.detach().cpu()
    return cast(Tensor | None, vars(shard).get("whole"))

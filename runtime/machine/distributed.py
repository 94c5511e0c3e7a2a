"""Sums and lists over the processes of a run. With one process they cost nothing."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from litpolicy.runtime.internals.torch_internals import set_collective_timeout
from litpolicy.runtime.messages import log

T = TypeVar("T")
BUCKET = 1 << 24  # elements sent at once: few messages, and little extra memory
LONGEST_WAIT = timedelta(days=1)  # in a collective, for a process that is still sampling, rewarding or evaluating
CONNECTING = timedelta(minutes=1)


@dataclass(frozen=True)
class Processes:
    """This process's place among those of a run.

    Attributes:
        main_takes_all: Whether the work is left to the main process, in place of being shared.
    """

    rank: int
    count: int
    main_takes_all: bool = False

    @property
    def takes_work(self) -> bool:
        """Whether this process gets any."""
        return self.rank == 0 or not self.main_takes_all

    def share(self, items: int) -> range:
        """Return the numbers of the items that this process takes: every `count`-th, or else all or none."""
        if self.main_takes_all:
            return range(items if self.takes_work else 0)
        return range(self.rank, items, self.count)

    def merged(self, mine: dict[int, T]) -> dict[int, T]:
        """Join the numbered results of all processes, in the order of their numbers."""
        every = {number: value for share in all_gather(mine, self.count) for number, value in share.items()}
        return {number: every[number] for number in sorted(every)}

    def taken(self, dealt: dict[int, T]) -> dict[int, T]:
        """Return the numbered items that this process works on, given those that were dealt to it. All call this."""
        if not self.main_takes_all:
            return dealt
        every = self.merged(dealt)
        return every if self.takes_work else {}


ONE_PROCESS = Processes(0, 1)


def all_gather(value: T, processes: int) -> list[T]:
    """Collect every process's value, in the order of their ranks."""
    if processes == 1:
        return [value]
    values = [value] * processes
    with torch.inference_mode(False):  # gloo writes to its buffers from another thread
        dist.all_gather_object(values, value)
    return values


def host_group() -> "dist.ProcessGroup | None":
    """Return a group of all processes whose messages take no GPU memory, or None for the default one. All call this."""
    return _gloo_beside(dist.group.WORLD) if dist.get_backend() == "nccl" else None


@lru_cache(1)
def _gloo_beside(world: object) -> "dist.ProcessGroup | None":
    processes = dist.get_world_size()
    all_gather(None, processes)  # so that the time to connect starts once all are here
    group: dist.ProcessGroup | None = None
    with suppress(RuntimeError):  # gloo may pick an interface that the other nodes cannot reach
        group = dist.new_group(backend="gloo", timeout=CONNECTING)
    if not all(all_gather(group is not None, processes)):
        log.warning("gloo cannot connect the nodes, so checkpoints take some GPU memory. Set GLOO_SOCKET_IFNAME.")
        return None
    set_collective_timeout(LONGEST_WAIT, group)
    return group


def sum_in_place(tensors: Sequence[Tensor], processes: int) -> None:
    """Replace each tensor by its sum over all processes."""
    if processes == 1:
        return
    bucket: list[Tensor] = []
    size = 0
    for index, tensor in enumerate(tensors):
        bucket.append(tensor)
        size += tensor.numel()
        if size >= BUCKET or index == len(tensors) - 1:
            flat = torch.cat([part.reshape(-1) for part in bucket])
            if dist.get_backend() == "nccl":  # which takes nothing from the host
                flat = flat.to("cuda")
            dist.all_reduce(flat)
            for part, total in zip(bucket, flat.split([part.numel() for part in bucket]), strict=True):
                part.copy_(total.view_as(part))
            bucket = []
            size = 0

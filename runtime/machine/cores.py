"""How many threads compute. That never depends on the machine's load, so a resumed run rounds in the same way."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from threadpoolctl import threadpool_limits

from .control_groups import cpu_quotas


def usable_cores() -> int:
    """Count the cores that this process may run on and, in a container, has the time for."""
    return max(1, int(min([_visible_cores(), *cpu_quotas()])))


def keep_to_cpu_quota(processes: int) -> None:
    """Share a quota among this node's processes. Libraries start a thread for every core that they can see."""
    if usable_cores() < _visible_cores() and "OMP_NUM_THREADS" not in os.environ:
        threads = min(torch.get_num_threads(), max(1, usable_cores() // processes))
        os.environ["OMP_NUM_THREADS"] = str(threads)  # for the processes that this one starts
        threadpool_limits(threads)
        torch.set_num_threads(threads)


@contextmanager
def at_most_threads(threads: int) -> Iterator[None]:
    """Have torch compute with no more than so many threads, for a while."""
    before = torch.get_num_threads()
    torch.set_num_threads(min(before, threads))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _visible_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

"""Settings for the whole process, which the command line makes and a library call must not."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

# From glibc's malloc.h.
M_MXFAST = 1
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4
CACHED_KERNELS = 128  # more than one pass uses
_libc: ctypes.CDLL | None = None  # set once the command line has changed its settings


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the system, which must then map and zero its pages in every update."""
    global _libc
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        _libc = ctypes.CDLL(None)
        _libc.mallopt(M_MMAP_MAX, 0)
        _libc.mallopt(M_TRIM_THRESHOLD, -1)
        _libc.mallopt(M_MXFAST, 0)  # small free blocks would keep large ones from joining


def stop_keeping_freed_memory() -> None:
    """For a model that needs the room: what is kept has gaps, and adds to any checkpoint that is read."""
    if _libc is not None:
        _libc.mallopt(M_MMAP_MAX, 1 << 16)
        _libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)  # where glibc's own two limits would settle
        _libc.mallopt(M_TRIM_THRESHOLD, 64 << 20)


def hand_back_freed_memory() -> None:
    """Once, before something large that cannot reuse it."""
    if _libc is not None:
        _libc.malloc_trim(0)


def limit_kernel_caches() -> None:
    """oneDNN, and torch's layer above it, keep a kernel for each of 1,024 shapes: 1.5 GB once lengths vary."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # each is read at the first product
        os.environ.setdefault(name, str(CACHED_KERNELS))


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """Numbers below 1e-38 count as 0. Adam's moments decay to them, and a CPU takes a hundred times as long on each."""
    for dtype in (np.float32, np.float64):
        np.finfo(dtype)  # NumPy looks at the smallest numbers once, and would warn
    torch.set_flush_denormal(True)  # threads that start later inherit it
    try:
        yield
    finally:
        torch.set_flush_denormal(False)

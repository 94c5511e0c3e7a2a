"""Settings for the whole process, which the command line makes and a library call must not."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

# From glibc's malloc.h.
M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_MAX = 1, -1, -4


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the system, which must then map and zero its pages in every update."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)
        mallopt(M_MXFAST, 0)  # small free blocks would keep large ones from joining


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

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
MOST_MAPPED = 1 << 16  # its default for that
CACHED_KERNELS = 128  # more than one pass uses
_libc: ctypes.CDLL | None = None  # set once the command line has changed its settings
_is_keeping = False


def keep_freed_memory() -> None:
    """Have glibc reuse freed memory. It would hand each large tensor back, to be mapped and zeroed in every update."""
    global _libc, _is_keeping
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        _libc = ctypes.CDLL(None)
        _is_keeping = True
        _libc.mallopt(M_MMAP_MAX, 0)
        _libc.mallopt(M_TRIM_THRESHOLD, -1)
        _libc.mallopt(M_MXFAST, 0)  # small free blocks would keep large ones from joining


def stop_keeping_freed_memory(*, strictly: bool = False) -> None:
    """Undo `keep_freed_memory`, for a model that needs the room: the memory that is kept has gaps.

    `strictly` hands back even a tensor of a megabyte, for a run that makes and frees its weights in every pass.
    """
    global _is_keeping
    _is_keeping = False
    if _libc is not None:
        _libc.mallopt(M_MMAP_MAX, MOST_MAPPED)
        _libc.mallopt(M_MMAP_THRESHOLD, (1 if strictly else 32) << 20)  # 32 is where glibc's own limit would settle
        _libc.mallopt(M_TRIM_THRESHOLD, 64 << 20)


def pause_keeping_freed_memory(*, is_paused: bool) -> None:
    """Suspend `keep_freed_memory`, or go on with it. The gaps that recomputed blocks leave would undo their saving."""
    if _libc is not None and _is_keeping:
        _libc.mallopt(M_MMAP_MAX, MOST_MAPPED if is_paused else 0)
        _libc.mallopt(M_MMAP_THRESHOLD, 1 << 20)


def hand_back_freed_memory() -> None:
    """Return freed memory to the system now. Call it before something large that cannot reuse that memory."""
    if _libc is not None:
        _libc.malloc_trim(0)


def limit_kernel_caches() -> None:
    """Limit how many kernels oneDNN keeps. Its default of 1,024 shapes takes 1.5 GB once lengths vary."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # each is read at the first product
        os.environ.setdefault(name, str(CACHED_KERNELS))


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """Treat numbers below 1e-38 as 0. Adam's moments decay to them, and a CPU is a hundred times slower on them."""
    for dtype in (np.float32, np.float64):
        np.finfo(dtype)  # NumPy looks at the smallest numbers once, and would warn
    torch.set_flush_denormal(True)  # threads that start later inherit it
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep `scaled_dot_product_attention` from cuDNN, which builds a plan for every new shape. Ours seldom repeat."""
    was_on = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_on)

"""Compile a C file for this CPU when it is first needed, and hand it tensors."""

import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from litpolicy.runtime.messages import log

FLAGS = "-O3 -march=native -ffp-contract=fast -fno-math-errno -fno-trapping-math -fopenmp -shared -fPIC"
SHARED = Path(__file__).parent  # holds the C files that others include


class UnsuitedError(Exception):
    """Compiled code cannot run this model, or on this machine."""


def has_compiler() -> bool:
    """Whether there is a C compiler to try."""
    return any(map(shutil.which, _compiler().split()))


def compiled(source: Path) -> ctypes.CDLL:
    """Return a file's functions. Raises `UnsuitedError` if they cannot be built."""
    return _built(source, _compiler())


def compiled_if_possible(source: Path) -> ctypes.CDLL | None:
    """Return a file's functions, or None if they cannot be built. That is tried once."""
    return _tried(source, _compiler())


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    """Declare several of a struct's fields, of one type."""
    return [(name, kind) for name in names.split()]


def address(tensor: Tensor) -> int:
    """Return where a tensor's numbers start, once it is sure that C can read them there."""
    if not (tensor.is_cpu and tensor.is_contiguous() and tensor.dtype in (torch.float32, torch.int64)):
        raise UnsuitedError("a tensor is not laid out as the C code reads it")
    return tensor.data_ptr()


def _compiler() -> str:
    return os.environ.get("CC", "cc")


@cache
def _tried(source: Path, compiler: str) -> ctypes.CDLL | None:
    try:
        return _built(source, compiler)
    except UnsuitedError as reason:
        log.debug(f"Torch's slower kernels stand in for {source.name}: {reason}.")
        return None


@cache
def _built(source: Path, compiler: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        built = str(Path(folder, f"{source.stem}.so"))
        line = [*shlex.split(compiler), *FLAGS.split(), f"-I{SHARED}", str(source), "-o", built, "-lm"]
        try:
            subprocess.run(line, check=True, capture_output=True)
            return ctypes.CDLL(built)
        except (OSError, subprocess.CalledProcessError) as error:
            raise UnsuitedError(f"it needs a C compiler with OpenMP, and `{compiler}` did not build it") from error

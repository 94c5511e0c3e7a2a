"""Keep a user's code from ending the run, or changing the process, behind its back."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from litpolicy.errors import Stopped, UsageError, brief
from litpolicy.runtime.storage.redaction import redacted_message

# Frames that only pass a call on to it.
_PLUMBING = (
    *(str(Path(__file__).parents[2] / folder) + os.sep for folder in ("rollouts", "tasks/rewards")),
    "<frozen ",
    *(str(Path(os.__file__).with_name(n)) for n in ("concurrent", "importlib")),
)


class ExitError(Exception):
    """Stands for a `SystemExit` or its like, which nothing that handles failures would catch."""


def as_failure(error: BaseException) -> Exception:
    """Turn what such code raised into an ordinary exception. A real request to stop is raised again."""
    if isinstance(error, Exception):
        return error
    if isinstance(error, Stopped) or (isinstance(error, KeyboardInterrupt) and _ctrl_c_raises_here()):
        raise error
    failure = ExitError(brief(redacted_message(repr(error)), 80)).with_traceback(error.__traceback__)
    failure.__cause__ = error
    return failure


def _ctrl_c_raises_here() -> bool:
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def what_happened(error: Exception) -> str:
    """Describe an error, and where it was raised: in the user's own code, and at the deepest."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_PLUMBING)]
    places = dict.fromkeys(f"{Path(frame.filename).name}, line {frame.lineno}" for frame in frames[:1] + frames[-1:])
    said = (
        str(error) if isinstance(error, ExitError) else f"{type(error).__name__}: {brief(redacted_message(error), 300)}"
    )
    return f"{said} (at {', and from there at '.join(places)})" if places else said


def safe_account(error: Exception) -> str:
    """Describe a failure for the report. A foreign message is left out: it may hold a URL with a key in it."""
    if isinstance(error, UsageError):
        return redacted_message(error)
    where = traceback.extract_tb(error.__traceback__)[-1]
    kind = type(error.__cause__ if isinstance(error, ExitError) else error).__name__
    return f"{kind} at {Path(where.filename).name}, line {where.lineno}."


@contextmanager
def restoring_the_process() -> Iterator[None]:
    """Put back what other people's code commonly changes, and training relies on."""
    folder = os.getcwd()
    streams = sys.stdout, sys.stderr
    gradients = torch.is_grad_enabled()
    dtype = torch.get_default_dtype()
    device = torch.get_default_device()
    try:
        yield
    finally:
        os.chdir(folder)
        sys.stdout, sys.stderr = streams
        torch.set_grad_enabled(gradients)
        torch.set_default_dtype(dtype)
        if torch.get_default_device() != device:
            torch.set_default_device(None if device.type == "cpu" else device)

"""Describe the failures of a user's code, and undo what it changes in the process."""

import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from litpolicy.errors import UsageError, brief
from litpolicy.runtime import time_limits
from litpolicy.runtime.storage.redaction import redacted_message
from litpolicy.runtime.time_limits import ExitError

# Frames that only pass a call on to a user's code.
_PLUMBING = (
    *(str(Path(__file__).parents[2] / folder) + os.sep for folder in ("rollouts", "tasks/rewards")),
    time_limits.__file__,
    "<frozen ",
    *(str(Path(os.__file__).with_name(n)) for n in ("concurrent", "importlib")),
)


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
    """Put back what other people's code commonly changes, and training relies on.

    That is left to the main thread. Any other might take a passing change of a third one's for the rule.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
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

"""What the command line shows: our own messages, and no library notice that a user cannot act on."""

import io
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch.utilities import rank_zero_only
from tqdm.auto import tqdm

from litpolicy.runtime.messages import log

NOISE = (
    r".*LeafSpec.*is deprecated",
    r".*args parameter is intended to run from within Python",
    r"The number of training batches .* is smaller than the logging interval",
    r"Changing class_path from",
    r"The `srun` command is available",
    r"`gradient_checkpointing_enable` is deprecated",  # its successor is missing from older releases
    r"predict returned None",
    r"Total length of `list` across ranks is zero",
    r"Be aware that when using `ckpt_path`",
    r"Using `DistributedSampler` with the dataloaders",
    r"Synchronization debug mode is a prototype feature",
    r"GPU available but not used",  # we say so ourselves
)


class _MainProcess(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(rank_zero_only, "rank", 0) == 0:
            tqdm.write(self.format(record))  # above any progress bar


def _thread_failed(arguments: threading.ExceptHookArgs) -> None:
    """Report a thread's error, unless it is TensorBoard's writer's, which the main thread raises and explains."""
    is_writer = type(arguments.thread).__module__.startswith("tensorboard")
    if not (is_writer and isinstance(arguments.exc_value, OSError)):
        threading.__excepthook__(arguments)


@contextmanager
def terminal() -> Iterator[None]:
    """Set up logging for one command."""
    handler = _MainProcess()
    levels = {
        log: logging.INFO,
        logging.getLogger("lightning.pytorch"): logging.WARNING,
        logging.getLogger("lightning.fabric"): logging.WARNING,
    }
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks a character must not end the run
        sys.stdout.reconfigure(errors="backslashreplace")
    before = {logger: logger.level for logger in levels}
    thread_hook = threading.excepthook
    threading.excepthook = _thread_failed
    log.addHandler(handler)
    log.propagate = False
    for logger, level in levels.items():
        logger.setLevel(level)
    try:
        with warnings.catch_warnings():
            for pattern in NOISE:
                warnings.filterwarnings("ignore", pattern)
            yield
    finally:
        threading.excepthook = thread_hook
        log.removeHandler(handler)
        log.propagate = True
        for logger, level in before.items():
            logger.setLevel(level)

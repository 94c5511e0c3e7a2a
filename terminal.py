"""What the command line shows: our own messages, and no library notice that a user cannot act on."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch.utilities import rank_zero_only
from tqdm.auto import tqdm

from .notices import log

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
)


class _MainProcess(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(rank_zero_only, "rank", 0) == 0:
            tqdm.write(self.format(record))  # above any progress bar


@contextmanager
def terminal() -> Iterator[None]:
    """Set up logging for one command."""
    handler = _MainProcess()
    levels = {
        log: logging.INFO,
        **{logging.getLogger(f"lightning.{n}"): logging.WARNING for n in ("pytorch", "fabric")},
    }
    before = {logger: logger.level for logger in levels}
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
        log.removeHandler(handler)
        log.propagate = True
        for logger, level in before.items():
            logger.setLevel(level)

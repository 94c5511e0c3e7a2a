"""What a run tells its user. The command line shows the `litpolicy` logger; the report keeps the warnings."""

import logging
import os
import sys
from collections.abc import Iterable
from typing import Any, TypeVar, cast

from tqdm.auto import tqdm

T = TypeVar("T")
log = logging.getLogger("litpolicy")


class Warnings(list[str]):
    """Warnings in the order first seen."""

    def add(self, message: str) -> None:
        """Log and keep a warning, once."""
        if message not in self:
            self.append(message)
            log.warning("Warning: %s", message)


def bar_options() -> dict[str, Any]:
    """A bar that shows only once a phase has proved long, only on the main process, and seldom in a log file."""
    is_main = all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))
    wait, interval = (2, 0.2) if sys.stderr.isatty() else (30, 30)
    return {"delay": wait, "mininterval": interval, "maxinterval": 60, "leave": False, "disable": not is_main}


def progress(items: Iterable[T], name: str, unit: str) -> Iterable[T]:
    """The items, with such a bar."""
    return cast(Iterable[T], tqdm(items, name, unit=unit, **bar_options()))

"""What a run tells its user. The command line shows the `litpolicy` logger; the report keeps the warnings."""

import logging
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple, TypeVar, cast

from tqdm.auto import tqdm

from litpolicy.errors import brief

from .types import Json

T = TypeVar("T")
log = logging.getLogger("litpolicy")


class Warnings(list[str]):
    """Warnings in the order first seen."""

    def add(self, message: str) -> None:
        """Log and keep a warning, once."""
        if message not in self:
            self.append(message)
            log.warning("Warning: %s", message)


class Remark(NamedTuple):
    """Something about a row, or a part of one, that the account of the input is to count."""

    reason: str  # a clause without a full stop: "they have no prompt"
    remedy: str = ""  # a sentence that names the key which would change it
    unit: str = "row"


def number(value: float | None) -> str:
    """Format a number with four significant digits, and without an exponent for ordinary sizes."""
    if value is None:
        return ""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def percentage(share: float | None) -> str:
    """Format a share as a percentage: `12.3%`, `0.042%`, `1,250%`."""
    if share is None:
        return ""
    percent = 100 * share or 0.0  # never -0
    if abs(percent) < 1:
        return f"{percent:.2g}%"
    return f"{percent:.1f}%" if abs(percent) < 1000 else f"{number(percent)}%"


def score(metric: str, value: float | None, percent_metrics: Collection[str]) -> str:
    """Format a metric's value: as a percentage if it is one of `percent_metrics`, and else as a number."""
    return percentage(value) if metric in percent_metrics else number(value)


def spread(metric: str, error: float, percent_metrics: Collection[str]) -> str:
    """Format a metric's standard error or deviation with two significant digits, in the unit that `score` uses."""
    return f"{_two_digits(100 * error)}%" if metric in percent_metrics else _two_digits(error)


def _two_digits(value: float) -> str:
    return number(float(f"{value:.2g}"))


def abridged(text: str, width: int) -> str:
    """Make text one printable line. A long one loses its middle, since paths and names mostly differ at their end."""
    line = brief(text, len(text) + 1)
    half = width // 2
    return line if len(line) <= width else f"{line[: half - 1]}…{line[-half:]}"


def counted(count: int, one: str, several: str | None = None) -> str:
    """Put a count before its noun: `1 row`, `2,000 rows`."""
    noun = one if count == 1 else several or f"{one}s"
    return f"{count:,} {noun}"


def bar_options() -> Json:
    """Return tqdm's options for a bar that shows only in a long phase, on the main process, and seldom in a log."""
    is_main = all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))
    is_watched = sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")  # a terminal or a notebook
    wait, interval = (2, 0.2) if is_watched else (30, 30)
    return {"delay": wait, "mininterval": interval, "maxinterval": 60, "leave": False, "disable": not is_main}


def in_batches(rows: range, size: int, name: str) -> Iterator[range]:
    """Cut rows into batches, with a progress bar of the rows if they take long."""
    with tqdm(desc=name, total=len(rows), unit="row", **bar_options()) as bar:
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            yield batch
            bar.update(len(batch))


def progress(items: Iterable[T], name: str, unit: str) -> Iterable[T]:
    """Iterate over the items, with a progress bar if that takes long."""
    return cast(Iterable[T], tqdm(items, name, unit=unit, **bar_options()))

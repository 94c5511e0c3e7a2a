"""Metrics that are plain numbers: their means, and timings."""

import statistics
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from .types import Metrics


def mean_by_name(rows: Iterable[Mapping[str, float]]) -> Metrics:
    """Average each name over the rows that have it."""
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            columns.setdefault(name, []).append(value)
    return {name: statistics.fmean(values) for name, values in columns.items()}


class Timings(dict[str, float]):
    """The seconds that have been spent on each phase of some work."""

    def __missing__(self, phase: str) -> float:
        return 0.0

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Count the time of a block towards a phase."""
        begun = time.perf_counter()
        yield
        self[phase] += time.perf_counter() - begun

    def add(self, others: "Timings") -> None:
        """Count other timings towards these."""
        for phase, seconds in others.items():
            self[phase] += seconds

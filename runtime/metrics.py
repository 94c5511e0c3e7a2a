"""Means of metrics that are plain numbers."""

import statistics
from collections.abc import Iterable, Mapping

from .types import Metrics


def mean_by_name(rows: Iterable[Mapping[str, float]]) -> Metrics:
    """Average each name over the rows that have it."""
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            columns.setdefault(name, []).append(value)
    return {name: statistics.fmean(values) for name, values in columns.items()}

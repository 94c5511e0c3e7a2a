"""Draw rows from several sources in given proportions."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Array


class Mix:
    """The training order of weighted sources. An epoch has as many draws as the sources have rows together.

    Each source is gone through in shuffled passes that run on across epochs, so none of its rows is drawn again before
    all the others have been. The sources are spread evenly over an epoch.

    Args:
        sources: The source of each row, as an index into `weights`. Every source has a row.

    Attributes:
        key: Changes with the shares and with the rows' sources.
    """

    def __init__(self, sources: Array, weights: Sequence[float], seed: int) -> None:
        total = sum(map(Fraction, weights))
        self._shares = [Fraction(weight) / total for weight in weights]
        self._rows = [np.flatnonzero(sources == source) for source in range(len(weights))]
        self._count = len(sources)
        self._seed = seed
        self.key = repr([f"{float(share):.12g}" for share in self._shares]).encode() + sources.tobytes()

    def order(self, epoch: int) -> Array:
        """Return the row for each slot of an epoch."""
        starts = self._apportioned(epoch * self._count)
        stops = self._apportioned((epoch + 1) * self._count)
        rng = np.random.default_rng(derive_seed(self._seed, "mix", epoch))
        drawn = [self._draws(source, starts[source], stops[source]) for source in range(len(self._rows))]
        moments = [(np.arange(len(rows)) + rng.random(len(rows))) / max(1, len(rows)) for rows in drawn]
        order: Array = np.concatenate(drawn)[np.argsort(np.concatenate(moments), kind="stable")]
        return order

    def random_row(self, seed: int) -> int:
        """Draw one row outside that order, in the same proportions."""
        rng = np.random.default_rng(seed)
        source = rng.choice(len(self._rows), p=[float(share) for share in self._shares])
        return int(rng.choice(self._rows[source]))

    def _apportioned(self, draws: int) -> list[int]:
        """Share out the first draws of a run by D'Hondt's method, under which no count falls as the total grows."""
        counts = [math.floor(share * draws) for share in self._shares]
        while sum(counts) < draws:
            turns = [(count + 1) / share for count, share in zip(counts, self._shares, strict=True)]
            counts[turns.index(min(turns))] += 1
        return counts

    def _draws(self, source: int, start: int, stop: int) -> Array:
        """Return a stretch of a source's endless sequence of passes."""
        rows = self._rows[source]
        first = start // len(rows)
        seeds = [derive_seed(self._seed, "pass", source, number) for number in range(first, stop // len(rows) + 1)]
        passes: Array = np.concatenate([np.random.default_rng(seed).permutation(rows) for seed in seeds])
        return passes[start - first * len(rows) : stop - first * len(rows)]


def interleaved(sources: Array, weights: Sequence[float] | None = None) -> Array:
    """Order rows so that the first few cover every source, and any opening stretch has them in proportion.

    Without weights, the proportion is that of their numbers of rows. The rows of one source keep their order.
    """
    moments = np.zeros(len(sources))
    for source in np.unique(sources):
        rows = np.flatnonzero(sources == source)
        moments[rows] = np.arange(len(rows)) / (weights[source] if weights else len(rows))
    return np.argsort(moments, kind="stable")

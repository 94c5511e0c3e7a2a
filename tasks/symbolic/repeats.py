"""Count how often each sum of terms has been sampled, so that a search can be paid for trying new ones."""

import math
import zlib
from collections import Counter
from collections.abc import Iterable

from .constants import Fit

SLOTS = 1 << 17  # sums that share a slot share their count, which bounds a checkpoint


class Repeats:
    """The counts of earlier updates."""

    def __init__(self, counts: dict[int, int] | None = None) -> None:
        self.counts = Counter(counts)

    def add(self, fits: Iterable[Fit]) -> None:
        """Count one update's samples."""
        self.counts.update(map(_slot, fits))

    def staleness(self, fit: Fit) -> float:
        """Return 0 for a new sum, and about 1 more for each tripling of its count."""
        return math.log1p(self.counts[_slot(fit)])


def _slot(fit: Fit) -> int:
    return zlib.crc32(" + ".join(term.text for term in fit.terms).encode()) % SLOTS

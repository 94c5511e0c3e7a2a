"""Keep the rows that an offline policy was trained on out of the splits that score it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from litpolicy.runtime.messages import Warnings, counted
from litpolicy.runtime.types import Array

from .splits import TRAIN

RowRecord = dict[str, Tensor]  # what a DataModule knows one training split by, when it meets those rows again


@dataclass(frozen=True, eq=False)
class TrainedRows:
    """A record of each training split that some weights have seen, by its fingerprint. Only checkpoints hold it.

    Attributes:
        earlier: Those of the runs that this one started from, through all stages.
        own: This run's. There are several if it was resumed on changed data.
    """

    earlier: dict[str, RowRecord] = field(default_factory=dict)
    own: dict[str, RowRecord] = field(default_factory=dict)

    def __eq__(self, other: object) -> bool:
        """Compare by fingerprints, each of which stands for its record."""
        if not isinstance(other, TrainedRows):
            return NotImplemented
        return self.earlier.keys() == other.earlier.keys() and self.own.keys() == other.own.keys()

    def __hash__(self) -> int:
        return hash((frozenset(self.earlier), frozenset(self.own)))

    @property
    def all(self) -> dict[str, RowRecord]:
        """The records of the earlier runs and of this one."""
        return self.earlier | self.own

    def kept_out_of(
        self,
        split: Array,
        recognise: Callable[[RowRecord], Array],
        split_again: Callable[[Array], Array],
        warnings: Warnings,
        *,
        scores_all: bool,
    ) -> Array:
        """Return each row's split, so that no trained row is held out. Splits that hold none stay as they are.

        The earlier runs are dealt with first. That repeats the split which this run was trained with.

        Args:
            split: Each row's index into `SPLITS`.
            recognise: Flags the rows of a record.
            split_again: Makes new splits, in which the flagged rows are training rows.
            warnings: Where the rows are counted.
            scores_all: Whether the whole input is to be scored. This run's own rows are then only counted.
        """
        is_trained = np.zeros(len(split), bool)
        stages = (("an earlier run", self.earlier, False), ("this run", self.own, scores_all))
        for run, records, is_scored in stages:
            for record in records.values():
                is_trained |= recognise(record)
            count = int(np.count_nonzero(is_trained & (split > TRAIN)))
            if count and is_scored:
                warnings.add(f"The score is not held out: {run} was trained on {counted(count, 'scored row')}.")
            elif count:
                split = split_again(is_trained)
                warnings.add(
                    f"The held-out splits are drawn from the new rows alone, because {run} was trained on "
                    f"{counted(count, 'row')} of the usual ones."
                )
        return split

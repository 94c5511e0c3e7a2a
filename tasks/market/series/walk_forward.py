"""Cut a timeline by time: into the splits of a walk-forward fold, and each split into episodes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch

from litpolicy.data.splits import SPLITS, UNSTATED
from litpolicy.data.trained_rows import RowRecord, TrainedRows
from litpolicy.errors import UsageError, require
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Array

from .calendar import DAY
from .timeline import Timeline

RECORDED_ROWS = 2000  # spread over the training rows, and as many at their end

Where = Callable[[int], str]  # names the place of a timeline's row in the user's table


@dataclass(frozen=True)
class WalkForward:
    """How rows are split by time: training first, then validation, then the test.

    Attributes:
        embargo: The events that are left unused between splits.
        folds: The periods that the test rows are cut into. Each has its own training and validation rows before it.
        fold: The one to split for, counted from 1. None stands for the last, with the others still to be run.
    """

    val_fraction: float
    test_fraction: float
    embargo: int = 0
    folds: int = 1
    fold: int | None = None

    def __post_init__(self) -> None:
        require(1 <= self.current_fold <= self.folds <= 100, "data.fold is from 1 to data.folds, up to 100.")
        require(
            self.folds == 1 or self.test_fraction,
            "data.folds cuts up the test rows, so data.test_fraction must be above 0.",
        )

    @property
    def current_fold(self) -> int:
        """The fold that is split for, counted from 1."""
        return self.folds if self.fold is None else self.fold

    @property
    def earlier_folds(self) -> range:
        """The folds that are to be run before this one. There are none if one fold was chosen."""
        return range(1, self.folds if self.fold is None else 1)

    def holding_out(self, val_fraction: float, test_fraction: float) -> "WalkForward":
        """Return the plan for these shares. Other shares than its own, as for a table scored whole, have no folds."""
        if (val_fraction, test_fraction) == (self.val_fraction, self.test_fraction):
            return self
        return replace(self, val_fraction=val_fraction, test_fraction=test_fraction, folds=1, fold=None)

    def cut(
        self,
        timeline: Timeline,
        trained: TrainedRows,
        where: Where,
        warnings: Warnings,
        stated: Array | None = None,
        recognise: Callable[[RowRecord], bool] | None = None,
    ) -> dict[str, range]:
        """Cut the rows into splits that adjoin, so that no `trained` row is held out. An empty split is left out.

        `stated` is each row's index into `SPLITS`, where the table has a split column. `recognise` says whether a
        record is of this series, where the timeline's own outcomes cannot.
        """
        is_own = recognise or partial(is_recorded, timeline)
        count = len(timeline)
        val_start, test_start, stop = self._usual_cuts(count, stated, where)

        def labels(val_start: int, test_start: int) -> Array:
            return np.repeat(np.arange(len(SPLITS)), np.diff([0, val_start, test_start, stop]))

        def in_period(record: RowRecord) -> Array:
            time, recorded = timeline.time[:stop], record["time"].numpy()
            flags: Array = (time >= recorded.min()) & (time <= recorded.max()) & is_own(record)
            return flags

        def split_again(is_trained: Array) -> Array:
            first_new = int(np.flatnonzero(is_trained)[-1]) + 1
            cause = f"{where(first_new - 1)}: the weights were already trained on rows up to this one"
            require(first_new < count, f"{cause}, so none is left to score. Add later rows, or unset model.init_from.")
            require(self.folds == 1, f"{cause}, which a fold holds out. Set data.folds to 1.")
            require(stated is None, f"{cause}, which is held out. Set data.columns.split to null.")
            val_share = (test_start - val_start) / (count - val_start)
            return labels(first_new, max(test_start, first_new + round(val_share * (count - first_new))))

        split = trained.kept_out_of(
            labels(val_start, test_start),
            in_period,
            split_again,
            warnings,
            scores_all=1 in (self.val_fraction, self.test_fraction),
        )
        cuts = pairwise(np.searchsorted(split, np.arange(len(SPLITS) + 1)).tolist())
        return {name: range(start, end) for name, (start, end) in zip(SPLITS, cuts, strict=True) if start < end}

    def _usual_cuts(self, count: int, stated: Array | None, where: Where) -> tuple[int, int, int]:
        """Find where this fold's validation rows start, where its test rows start, and where those end."""
        if stated is None:
            test_start = round(count * (1 - self.test_fraction))
            val_start = max(0, test_start - round(count * self.val_fraction))
        else:
            val_start, test_start = _stated_cuts(stated, where)
            if val_start == test_start:
                val_start = round(test_start * (1 - self.val_fraction))

        # Each fold moves both cuts on by one test period, so its training rows grow.
        test_rows = count - test_start
        shift = test_rows * (self.current_fold - 1) // self.folds
        return val_start + shift, test_start + shift, test_start + test_rows * self.current_fold // self.folds

    def purge(self, timeline: Timeline, rows: range) -> range:
        """Narrow a cut to the rows that share no event with the other splits, and that follow the embargo."""
        start, stop = rows.start, rows.stop
        if start > 0:
            # Events are numbered as they resolve, so this waits for every event that opened before the cut.
            opened = timeline.event[:start].max() + 1
            start = int(np.searchsorted(timeline.resolved, opened + self.embargo))
        paid_too_late = np.flatnonzero(timeline.paid_at[start:stop] > stop)
        if len(paid_too_late):
            stop = start + int(paid_too_late[0])
        return range(start, max(start, stop))


def _stated_cuts(stated: Array, where: Where) -> tuple[int, int]:
    """Find the first validation row and the first test row, as the table's split column has them."""
    empty = np.flatnonzero(stated == UNSTATED)
    if len(empty):
        raise UsageError(f"{where(empty[0])}: the split is empty. Use train, val or test.")
    out_of_order = np.flatnonzero(np.diff(stated) < 0) + 1
    if len(out_of_order):
        raise UsageError(
            f"{where(out_of_order[0])}: the splits are not in time order (train, val, test), which would leak the "
            "future. Correct them, or set data.columns.split to null."
        )
    return int(np.sum(stated < SPLITS.index("val"))), int(np.sum(stated < SPLITS.index("test")))


def record_rows(timeline: Timeline, rows: range, count: int = RECORDED_ROWS) -> RowRecord:
    """Record a period by the times and the outcomes of some of its rows, the first and the last among them."""
    sample = np.union1d(rows[:: max(1, len(rows) // count)], rows[-count:])
    is_up = timeline.outcome[sample] > 0
    return {"time": torch.from_numpy(timeline.time[sample]), "is_up": torch.from_numpy(is_up)}


def is_recorded(timeline: Timeline, record: RowRecord) -> bool:
    """Whether a timeline has rows of a recorded period, whose outcomes do not show them to be another market's.

    Features are not compared, because a new download may have revised or rounded them.
    """
    time = record["time"].numpy()
    is_up = record["is_up"].numpy()
    as_up = np.isin(time, timeline.time[timeline.outcome > 0])
    as_down = np.isin(time, timeline.time[timeline.outcome < 0])
    agrees = np.where(is_up, as_up, as_down)[as_up | as_down]
    by_chance = is_up.mean() ** 2 + (1 - is_up.mean()) ** 2
    return bool(len(agrees) and agrees.mean() >= (1 + by_chance) / 2)


def episodes(timeline: Timeline, rows: range, ready: Array, span_days: float, stride_days: float) -> Iterator[range]:
    """Yield overlapping windows within each unbroken run of ready rows. A run shorter than the span is one episode."""
    flags = np.concatenate([[False], ready[rows.start : rows.stop], [False]])
    runs = np.flatnonzero(np.diff(flags)).reshape(-1, 2) + rows.start
    for first, stop in runs:
        time = timeline.time[first:stop]
        start = 0
        end = 0
        while max(start, end) < len(time):
            end = max(_row_after(time, start, span_days), min(start + 2, len(time)))  # a bar may outlast the span
            if end - start > 1:
                yield range(first + start, first + end)
            start = max(start + 1, _row_after(time, start, stride_days))


def _row_after(time: Array, row: int, days: float) -> int:
    """Find the first row that is at least so many days after another, or else the end."""
    moment = min(int(time[row]) + int(days * DAY), int(time[-1]) + 1)  # the bound keeps it within int64
    return int(np.searchsorted(time, moment))

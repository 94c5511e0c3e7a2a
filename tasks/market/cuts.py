"""Cut a market's rows by time into splits, so that no row that a policy was trained on is held out."""

from functools import partial
from itertools import pairwise

import numpy as np
import torch

from litpolicy.data.readers.tables import Table
from litpolicy.data.splits import SPLITS, UNSTATED, stated_splits
from litpolicy.data.trained_rows import RowRecord, TrainedRows
from litpolicy.errors import UsageError, require
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Array

from .market import Market
from .reading.table import Reading
from .settings import MarketSettings

RECORDED_ROWS = 2000  # spread over the training rows, and as many at their end


def cut(
    table: Table, reading: Reading, settings: MarketSettings, trained: TrainedRows, warnings: Warnings
) -> dict[str, range]:
    """Cut the rows into the splits that were asked for: train first, then validation, then test."""
    count = len(reading.market)
    val_start, test_start, stop = _usual_cuts(table, reading, settings)

    def labels(val_start: int, test_start: int) -> Array:
        return np.repeat(np.arange(len(SPLITS)), np.diff([0, val_start, test_start, stop]))

    def split_again(is_trained: Array) -> Array:
        first_new = int(np.flatnonzero(is_trained)[-1]) + 1
        cause = f"{table.where(reading.rows[first_new - 1])}: the weights were already trained on rows up to this one"
        require(first_new < count, f"{cause}, so none is left to score. Add later rows, or unset model.init_from.")
        require(settings.folds == 1, f"{cause}, which a fold holds out. Set data.folds to 1.")
        require("split" not in reading.roles, f"{cause}, which is held out. Set data.columns.split to null.")
        val_share = (test_start - val_start) / (count - val_start)
        return labels(first_new, max(test_start, first_new + round(val_share * (count - first_new))))

    split = trained.kept_out_of(
        labels(val_start, test_start),
        partial(_recognise, reading.market, stop),
        split_again,
        warnings,
        scores_all=1 in (settings.val_fraction, settings.test_fraction),
    )
    cuts = np.searchsorted(split, np.arange(len(SPLITS) + 1)).tolist()
    return {name: range(start, end) for name, (start, end) in zip(SPLITS, pairwise(cuts), strict=True) if start < end}


def _usual_cuts(table: Table, reading: Reading, settings: MarketSettings) -> tuple[int, int, int]:
    """Find where this fold's validation rows start, where its test rows start, and where those end."""
    count = len(reading.market)
    if "split" in reading.roles:
        val_start, test_start = _stated_cuts(table, reading)
        if val_start == test_start:
            val_start = round(test_start * (1 - settings.val_fraction))
    else:
        test_start = round(count * (1 - settings.test_fraction))
        val_start = max(0, test_start - round(count * settings.val_fraction))

    # Each fold moves both cuts on by one test period, so its training rows grow.
    test_rows = count - test_start
    shift = test_rows * (settings.current_fold - 1) // settings.folds
    return val_start + shift, test_start + shift, test_start + test_rows * settings.current_fold // settings.folds


def _stated_cuts(table: Table, reading: Reading) -> tuple[int, int]:
    """Find the first validation row and the first test row, as the table's split column has them."""
    stated = stated_splits(table, reading.roles["split"])[reading.rows]
    empty = reading.rows[stated == UNSTATED]
    if len(empty):
        raise UsageError(f"{table.where(empty[0])}: the split is empty. Use train, val or test.")
    out_of_order = reading.rows[1:][np.diff(stated) < 0]
    if len(out_of_order):
        raise UsageError(
            f"{table.where(out_of_order[0])}: the splits are not in time order (train, val, test), which would leak "
            "the future. Correct them, or set data.columns.split to null."
        )
    return int(np.sum(stated < SPLITS.index("val"))), int(np.sum(stated < SPLITS.index("test")))


def record_rows(market: Market, rows: range) -> RowRecord:
    """Record a period by the times and the outcomes of some of its rows, the first and the last among them."""
    sample = np.union1d(rows[:: max(1, len(rows) // RECORDED_ROWS)], rows[-RECORDED_ROWS:])
    return {"time": torch.from_numpy(market.time[sample]), "is_up": torch.from_numpy(market.outcome[sample] > 0)}


def _recognise(market: Market, stop: int, record: RowRecord) -> Array:
    """Flag which of the first rows lie in a recorded period, unless their outcomes show them to be another market's.

    Features are not compared, because a new download may have revised or rounded them.
    """
    time = record["time"].numpy()
    is_up = record["is_up"].numpy()
    as_up = np.isin(time, market.time[market.outcome > 0])
    as_down = np.isin(time, market.time[market.outcome < 0])
    agrees = np.where(is_up, as_up, as_down)[as_up | as_down]
    by_chance = is_up.mean() ** 2 + (1 - is_up.mean()) ** 2
    if not len(agrees) or agrees.mean() < (1 + by_chance) / 2:
        return np.zeros(stop, bool)
    flags: Array = (market.time[:stop] >= time[0]) & (market.time[:stop] <= time[-1])
    return flags

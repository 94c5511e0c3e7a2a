"""Tell what became of each row of a table of markets or bars."""

from collections.abc import Collection

import numpy as np

from litpolicy.data.account import Account, Entry
from litpolicy.data.readers.tables import Table
from litpolicy.errors import require
from litpolicy.runtime.types import Array
from litpolicy.tasks.market.series.settings import SeriesSettings

from .rows import TableReading
from .table import MarketReading

MIN_DECISIONS = 10  # in each split
Reason = tuple[Array, str, str]  # flags on the rows of a series, why those are not used, and the remedy


def require_decisions(table: Table, rows: int, split: str, decisions: int, settings: SeriesSettings) -> None:
    """Refuse a split with too few decisions."""
    require(
        decisions >= MIN_DECISIONS,
        f"{table.name} has too few rows: of {rows:,}, the {split} split keeps {decisions} with a full "
        f"history and needs {MIN_DECISIONS}. Add rows, or change data.history_length ({settings.history_length}), "
        "data.embargo, data.max_gap, data.val_fraction, data.test_fraction or data.folds.",
    )


def market_account(
    table: Table,
    reading: MarketReading,
    settings: SeriesSettings,
    cuts: dict[str, range],
    splits: dict[str, range],
    training_episodes: list[range],
) -> Account:
    """Count the rows at which a decision is trained on or scored, and give the reason for each of the others.

    `cuts` are the splits before the embargo and the markets that straddle them were taken out.
    """
    market = reading.market
    count = len(market)
    length = settings.history_length
    ready = market.ready(length)
    in_episode = _flags(count, training_episodes)
    held_out = [rows for split, rows in splits.items() if split != "train"]
    used = int(in_episode.sum()) + sum(int(ready[rows.start : rows.stop].sum()) for rows in held_out)

    straddling = [range(rows.stop, cuts[split].stop) for split, rows in splits.items()]
    reasons = [
        in_later_folds(np.arange(count), cuts),
        (
            ~ready & (market.stretch_start == 0),
            "they are only the history of the first decision",
            f"Lower data.history_length ({length}).",
        ),
        after_gaps(~ready, market.max_gap),
        in_embargoes(np.arange(count), cuts, splits, settings),
        (_flags(count, straddling), "a market resolves after their split has ended", ""),
        (
            _flags(count, [splits.get("train", range(0))]) & ~in_episode,
            "they are in no episode of two rows or more",
            "Lower data.episode_stride_days, or raise data.max_gap.",
        ),
    ]
    return account_of(table, reading, market.columns, used, reasons)


def in_later_folds(places: Array, cuts: dict[str, range]) -> Reason:
    """Flag the rows whose places on the timeline that was cut follow all the cuts."""
    is_later = places >= max(rows.stop for rows in cuts.values())
    return is_later, "they belong to a later fold", "Unset data.fold to use them."


def in_embargoes(places: Array, cuts: dict[str, range], splits: dict[str, range], settings: SeriesSettings) -> Reason:
    """Flag the rows whose places on the timeline that was cut lie in a cut, but before its split."""
    embargoed = [range(cuts[split].start, min(rows.start, cuts[split].stop)) for split, rows in splits.items()]
    remedy = f"Lower data.embargo ({settings.walk_forward.embargo})."
    return _flags(places.max() + 1, embargoed)[places], "they lie in the embargo between two splits", remedy


def after_gaps(flags: Array, max_gap: float) -> Reason:
    """Give the reason for rows whose history a gap has cut."""
    remedy = f"Raise data.max_gap ({max_gap:g}), or lower data.history_length."
    return flags, "they follow a gap, and lack a full history", remedy


def account_of(
    table: Table, reading: TableReading, features: Collection[str], used: int, reasons: list[Reason]
) -> Account:
    """Count each row that is not used under the first reason that flags it."""
    dropped = list(reading.left_out)
    remaining = np.ones(len(reading.rows), bool)
    for flags, reason, remedy in reasons:
        rows = reading.rows[flags & remaining]
        remaining &= ~flags
        if len(rows):
            dropped.append(Entry(len(rows), reason, table.where(rows[0]), remedy))
    read_columns = {*reading.roles.values(), *features}
    unread = [name for name in table.frame.columns if name not in read_columns]
    return Account(len(table.frame), used, dropped, unread=unread)


def _flags(count: int, spans: list[range]) -> Array:
    flags = np.zeros(count, bool)
    for span in spans:
        flags[span.start : span.stop] = True
    return flags

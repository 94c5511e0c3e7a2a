"""Tell what became of each row of a market table."""

import numpy as np

from litpolicy.data.account import Account, Entry
from litpolicy.data.readers.tables import Table
from litpolicy.runtime.types import Array
from litpolicy.tasks.market.settings import MarketSettings

from .table import MarketReading


def market_account(
    table: Table,
    reading: MarketReading,
    settings: MarketSettings,
    cuts: dict[str, range],
    splits: dict[str, range],
    training_episodes: list[range],
) -> Account:
    """Count the rows at which a decision is trained on or scored, and give the reason for each of the others.

    `cuts` are the splits before the embargo and the markets that straddle them were taken out.
    """
    market = reading.market
    length = settings.history_length
    ready = market.ready(length)
    in_episode = _flags(len(market), training_episodes)
    held_out = [rows for split, rows in splits.items() if split != "train"]
    used = int(in_episode.sum()) + sum(int(ready[rows.start : rows.stop].sum()) for rows in held_out)

    embargoed = [range(cuts[split].start, min(rows.start, cuts[split].stop)) for split, rows in splits.items()]
    straddling = [range(rows.stop, cuts[split].stop) for split, rows in splits.items()]
    reasons = [
        (
            np.arange(len(market)) >= max(rows.stop for rows in cuts.values()),
            "they belong to a later fold",
            "Unset data.fold to use them.",
        ),
        (
            ~ready & (market.stretch_start == 0),
            "they are only the history of the first decision",
            f"Lower data.history_length ({length}).",
        ),
        (
            ~ready,
            "they follow a gap, and lack a full history",
            f"Raise data.max_gap ({market.max_gap:g}), or lower data.history_length.",
        ),
        (
            _flags(len(market), embargoed),
            "they lie in the embargo between two splits",
            f"Lower data.embargo ({settings.walk_forward.embargo}).",
        ),
        (_flags(len(market), straddling), "a market resolves after their split has ended", ""),
        (
            _flags(len(market), [splits.get("train", range(0))]) & ~in_episode,
            "they are in no episode of two rows or more",
            "Lower data.episode_stride_days, or raise data.max_gap.",
        ),
    ]
    dropped = list(reading.left_out)
    remaining = np.ones(len(market), bool)
    for flags, reason, remedy in reasons:
        rows = reading.rows[flags & remaining]
        remaining &= ~flags
        if len(rows):
            dropped.append(Entry(len(rows), reason, table.where(rows[0]), remedy))
    read_columns = {*reading.roles.values(), *market.columns}
    unread = [name for name in table.frame.columns if name not in read_columns]
    return Account(len(table.frame), used, dropped, unread=unread)


def _flags(count: int, spans: list[range]) -> Array:
    flags = np.zeros(count, bool)
    for span in spans:
        flags[span.start : span.stop] = True
    return flags

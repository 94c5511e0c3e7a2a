"""Read, check and split the market that the settings of `MarketData` describe."""

from dataclasses import dataclass

import numpy as np

from litpolicy.data.account import Account
from litpolicy.data.readers.files import column_key
from litpolicy.data.readers.tables import Table, read_table
from litpolicy.data.splits import stated_splits
from litpolicy.data.trained_rows import TrainedRows
from litpolicy.errors import require
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Array

from . import generator
from .market import ASSUMED_ASK, Market
from .reading.accounting import market_account, require_decisions
from .reading.discovery import discover_market
from .reading.headerless import with_bar_names
from .reading.schema import MarketSchema
from .reading.table import MarketReading
from .series.states import States
from .series.walk_forward import episodes
from .settings import MarketSettings


@dataclass(frozen=True)
class PreparedMarket:
    """A market that is ready to simulate."""

    settings: MarketSettings
    reading: MarketReading
    account: Account
    schema: MarketSchema
    states: States
    ready: Array  # which rows have a full history
    splits: dict[str, range]
    episodes: dict[str, list[range]]
    true_probability: Array | None  # known for the generated market only

    @property
    def market(self) -> Market:
        """The usable rows, in time order."""
        return self.reading.market

    def ready_rows(self, split: str) -> Array:
        """List a split's rows that have a full history."""
        rows = self.splits[split]
        return rows.start + np.flatnonzero(self.ready[rows.start : rows.stop])


def market_table(settings: MarketSettings, schema: MarketSchema | None) -> tuple[Table, Array | None]:
    """Read the user's table, or else generate one and return it with its true probabilities."""
    options = settings.file_options
    if settings.path is None:
        options.warnings.add("data.path is not set, so the market is generated. Its results say nothing of real ones.")
        frame, probability = generator.generate(settings.generated_rows, settings.planted_edge, settings.seed)
        return Table.of(frame, "The generated market"), probability
    if schema is not None:
        return schema.table(settings.path, settings.time_format, options), None
    mapped = [column_key(name) for name in settings.columns.values() if name is not None]
    return with_bar_names(read_table(settings.path, options), mapped, settings.time_format, options), None


def prepare_market(settings: MarketSettings, schema: MarketSchema | None, trained: TrainedRows) -> PreparedMarket:
    """Read, check and split the market. With a schema, read it as a trained policy saw its own."""
    warnings = settings.file_options.warnings
    table, probability = market_table(settings, schema)
    if schema is None:
        reading = discover_market(table, settings)
    else:
        reading = schema.read(table, settings.time_format, warnings, to_act=False)
    _warn_of_assumptions(reading, warnings)
    market = reading.market
    ready = market.ready(settings.history_length)

    plan = settings.walk_forward
    stated = stated_splits(table, reading.roles["split"])[reading.rows] if "split" in reading.roles else None
    cuts = plan.cut(market, trained, lambda row: table.where(reading.rows[row]), warnings, stated)
    splits = {split: plan.purge(market, rows) for split, rows in cuts.items()}
    for split, rows in splits.items():
        require_decisions(table, len(market), split, int(ready[rows.start : rows.stop].sum()), settings)
    if schema is None:
        require("train" in splits, "No rows are left to train on. Lower data.val_fraction or data.test_fraction.")
        schema = MarketSchema.choose(reading, splits["train"].stop, settings)

    windows = {
        split: list(episodes(market, rows, ready, settings.episode_span_days, settings.episode_stride_days))
        for split, rows in splits.items()
    }
    account = market_account(table, reading, settings, cuts, splits, windows.get("train", []))
    states = schema.layout.states(market)
    return PreparedMarket(settings, reading, account, schema, states, ready, splits, windows, probability)


def _warn_of_assumptions(reading: MarketReading, warnings: Warnings) -> None:
    reading.state_unit(warnings)
    if not reading.asks:
        warnings.add(f"The table has no asks, so every share is assumed to cost {ASSUMED_ASK}.")
    if reading.market.time[0] > 20_000e9 and reading.market.time[-1] < 80_000e9:
        warnings.add(
            f"The numbers in '{reading.roles['time']}' are read as seconds. If they are a spreadsheet's day numbers, "
            "call the column date."
        )

"""Read, check and split the bars that the settings of `PositionData` describe."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import torch

from litpolicy.data.account import Account, Entry
from litpolicy.data.readers.tables import Table
from litpolicy.data.splits import stated_splits
from litpolicy.data.trained_rows import RowRecord, TrainedRows
from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.messages import Warnings, counted
from litpolicy.runtime.types import Array
from litpolicy.tasks.market.reading import accounting
from litpolicy.tasks.market.series.states import States
from litpolicy.tasks.market.series.walk_forward import RECORDED_ROWS, is_recorded, record_rows

from . import generator
from .panel import VOLATILITY_BARS, Panel
from .reading import PanelReading, discover_panel, read_bars
from .schema import PositionSchema
from .settings import PositionSettings

RECORDED_BARS = 50  # at least, of each asset
LARGEST_COST = 10  # in the units of `reward_unit`
JUMP_FACTOR = 1.4  # under that of a split of three for two
JUMP_VOLATILITIES = 10


@dataclass(frozen=True)
class PreparedPanel:
    """A panel that is ready to trade."""

    settings: PositionSettings
    reading: PanelReading
    account: Account
    schema: PositionSchema
    states: States
    ready: Array  # which bars have a full history
    splits: dict[str, range]  # of the panel's clock

    @property
    def panel(self) -> Panel:
        """The usable bars."""
        return self.reading.panel

    def traded_rows(self, split: str, share: float = 1.0) -> Array:
        """List the bars at which a position is taken in the first `share` of a split. A split may be missing."""
        ticks = self.splits.get(split, range(0))
        rows = _traded(self.panel, ticks[: max(2, round(len(ticks) * share))])
        return rows if len(rows) else _traded(self.panel, ticks)

    def learned_rows(self, split: str) -> Array:
        """List those that make transitions: with a full history, and with no gap before the next bar."""
        return _learned(self.panel, self.splits.get(split, range(0)), self.ready)

    def record_training_rows(self) -> RowRecord:
        """Record the training period of each asset, as a market's is."""
        panel = self.panel
        count = max(RECORDED_BARS, RECORDED_ROWS // len(panel.names))
        is_trained = _within(panel, self.splits["train"])
        records = []
        for name, span, timeline in zip(panel.names, panel.spans, panel.timelines, strict=True):
            if is_trained[span.start]:
                record = record_rows(timeline, range(int(is_trained[span].sum())), count)
                records.append(record | {"asset": torch.full_like(record["time"], _code(name))})
        return {key: torch.cat([record[key] for record in records]) for key in records[0]}


def reward_unit(panel: Panel, settings: PositionSettings) -> Array:
    """Return what rewards are divided by at each bar: the volatility, unless a price hardly moves beside the cost."""
    return np.maximum(panel.volatility, settings.cost / LARGEST_COST)


def panel_table(settings: PositionSettings, schema: PositionSchema | None) -> Table:
    """Read the user's table, or else generate one."""
    options = settings.file_options
    if settings.path is None:
        options.warnings.add("data.path is not set, so the bars are generated. Their results say nothing of real ones.")
        frame = generator.generate(settings.generated_rows, settings.planted_edge, settings.seed)
        return Table.of(frame, "The generated table")
    return read_bars(settings.path, settings.columns if schema is None else schema.roles, settings.time_format, options)


def prepare_panel(settings: PositionSettings, schema: PositionSchema | None, trained: TrainedRows) -> PreparedPanel:
    """Read, check and split the bars. With a schema, read them as a trained policy saw its own."""
    warnings = settings.file_options.warnings
    table = panel_table(settings, schema)
    reading = discover_panel(table, settings) if schema is None else schema.read(table, settings.time_format, warnings)
    panel = reading.panel
    ready = panel.ready(settings.history_length)
    require(
        panel.move.any() or len(panel) <= VOLATILITY_BARS,
        f"{table.name}: the price in '{reading.roles['close']}' never moves within an asset. Name the right columns "
        "with data.columns.close and .asset.",
    )
    warn_of_jumps(table, reading, warnings)

    def where(tick: int) -> str:
        return table.where(reading.rows[np.argmax(panel.tick == tick)])

    plan = settings.walk_forward
    stated = _stated_splits(table, reading, where) if "split" in reading.roles else None
    cuts = plan.cut(panel.clock, trained, where, warnings, stated, partial(_has_recorded_asset, panel))
    splits = {split: plan.purge(panel.clock, ticks) for split, ticks in cuts.items()}
    for split, ticks in splits.items():
        accounting.require_decisions(table, len(panel), split, len(_learned(panel, ticks, ready)), settings)
    if schema is None:
        require("train" in splits, "No rows are left to train on. Lower data.val_fraction or data.test_fraction.")
        schema = PositionSchema.choose(reading, np.flatnonzero(_within(panel, splits["train"])), settings)
    account = _account(table, reading, settings, cuts, splits)
    return PreparedPanel(settings, reading, account, schema, schema.states(panel), ready, splits)


def warn_of_jumps(table: Table, reading: PanelReading, warnings: Warnings) -> None:
    """Point out the moves that look like a stock split or a wrong price. They could be real, so they are kept."""
    panel = reading.panel
    usual = np.roll(panel.volatility, 1)
    jumps = np.flatnonzero((abs(panel.move) > np.maximum(np.log(JUMP_FACTOR), JUMP_VOLATILITIES * usual)) & (usual > 0))
    if len(jumps):
        row = jumps[abs(panel.move[jumps]).argmax()]
        warnings.add(
            f"'{reading.roles['close']}' has {counted(len(jumps), 'jump')} far beyond its volatility, such as from "
            f"{panel.price[row - 1]:g} to {panel.price[row]:g} at {table.where(reading.rows[row])}. A jump counts as "
            "a real return: if it is a stock split or a wrong price, give adjusted closes."
        )


def _within(panel: Panel, ticks: range) -> Array:
    flags: Array = (panel.tick >= ticks.start) & (panel.tick < ticks.stop)
    return flags


def _traded(panel: Panel, ticks: range) -> Array:
    """List the bars of a period whose asset has a further one in it, so that no return reaches into the next."""
    is_within = _within(panel, ticks)
    return np.flatnonzero(is_within[:-1] & is_within[1:] & ~panel.is_first[1:])


def _learned(panel: Panel, ticks: range, ready: Array) -> Array:
    rows = _traded(panel, ticks)
    learned: Array = rows[ready[rows] & ready[rows + 1]]
    return learned


def _stated_splits(table: Table, reading: PanelReading, where: Callable[[int], str]) -> Array:
    """Give each time of the clock the split that its rows state."""
    by_tick = pd.Series(stated_splits(table, reading.roles["split"])[reading.rows]).groupby(reading.panel.tick)
    lowest, highest = by_tick.min().to_numpy(), by_tick.max().to_numpy()
    differing = np.flatnonzero(lowest != highest)
    if len(differing):
        raise UsageError(
            f"{where(differing[0])}: the assets' rows at this time are in different splits, which would leak, since "
            "assets move together. Correct them, or set data.columns.split to null."
        )
    return lowest


def _code(name: str) -> int:
    """Stand for an asset's name in a record. The empty name gives 0."""
    return zlib.crc32(name.encode("utf-8", "replace"))


def _has_recorded_asset(panel: Panel, record: RowRecord) -> bool:
    """Whether any asset has bars that were recorded under its name. One asset alone is tried under any name."""
    codes = record["asset"].unique().tolist()
    for name, timeline in zip(panel.names, panel.timelines, strict=True):
        for code in codes if 1 in (len(codes), len(panel.names)) else {_code(name)}.intersection(codes):
            if is_recorded(timeline, {key: values[record["asset"] == code] for key, values in record.items()}):
                return True
    return False


# The account


def _account(
    table: Table, reading: PanelReading, settings: PositionSettings, cuts: dict[str, range], splits: dict[str, range]
) -> Account:
    """Count the bars of the splits that have a full history, and give the reason for each of the others."""
    panel = reading.panel
    ready = panel.ready(settings.history_length)
    used = sum(int(ready[_within(panel, ticks)].sum()) for ticks in splits.values())
    is_early = (panel.volatility == 0) | panel.is_first[panel.stretch_start]
    first_bars = f"they are only the history of an asset's first decision, which needs {VOLATILITY_BARS} moves"
    reasons = [
        accounting.in_later_folds(panel.tick, cuts),
        (~ready & is_early, first_bars, ""),
        accounting.after_gaps(~ready, panel.max_gap),
        accounting.in_embargoes(panel.tick, cuts, splits, settings),
    ]
    account = accounting.account_of(table, reading, panel.columns, used, reasons)
    return replace(account, partly_used=_uneven_assets(table, reading))


def _uneven_assets(table: Table, reading: PanelReading) -> list[Entry]:
    """Count the assets that start late, end early, lack some of the others' bars or may be misspelt, and the gaps."""
    panel = reading.panel
    is_last = np.append(panel.is_first[1:], True)
    skips = np.flatnonzero(~panel.is_first & (np.diff(panel.tick, prepend=0) > 1))
    is_alike = pd.Series([name.casefold().rstrip(".") for name in panel.names]).duplicated().to_numpy()
    kinds = [
        (np.flatnonzero(panel.is_first & (panel.tick > 0)), "asset", "they start late, and are traded from then on"),
        (
            np.flatnonzero(is_last & (panel.tick < len(panel.clock) - 1)),
            "asset",
            "they end early, and their positions are closed at their last bar",
        ),
        (
            skips[np.unique(panel.asset[skips], return_index=True)[1]],
            "asset",
            "they lack bars that others have, and their positions are held meanwhile",
        ),
        (
            np.flatnonzero(panel.is_first)[is_alike],
            "asset",
            "they are traded by themselves, though another's name differs only in case or in a final point",
        ),
        (
            np.flatnonzero(panel.starts_stretch & ~panel.is_first),
            "gap",
            "a position that is held over one earns its move, which is not trained on",
        ),
    ]

    def place(row: int) -> str:
        name = panel.names[panel.asset[row]]
        return table.where(reading.rows[row]) + (f", {brief(name, 40)}" if name else "")

    return [Entry(len(rows), reason, place(rows[0]), unit=unit) for rows, unit, reason in kinds if len(rows)]

"""Act on new bars: a policy's positions along a whole table, or the observation for the bar that has just closed."""

from pathlib import Path

import numpy as np
import pandas as pd

from litpolicy.data.decisions import TrainedPolicy
from litpolicy.data.readers.files import FileOptions
from litpolicy.errors import listing, require
from litpolicy.runtime.types import Array
from litpolicy.tasks.market.acting import action_values, exported_schema

from .panel import VOLATILITY_BARS, latest
from .prepared import panel_table, reward_unit, warn_of_jumps
from .reading import PanelReading, asset_name, read_bars
from .schema import TREND_HALF_LIVES, PositionSchema
from .settings import PositionSettings, position_names
from .trading import before, follow

REMEMBERED_BARS = 5 * max(TREND_HALF_LIVES)  # older ones have 3% of the weight in the slowest trend


def decide(settings: PositionSettings, schema: PositionSchema, policy: TrainedPolicy) -> pd.DataFrame:
    """Follow the policy through the table, from flat. A row that it cannot act on says why, and has no values."""
    table = panel_table(settings, schema)
    warnings = settings.file_options.warnings
    reading = schema.read(table, settings.time_format, warnings)
    reading.warn(warnings)
    warn_of_jumps(table, reading, warnings)
    panel = reading.panel
    ready = panel.ready(schema.layout.history_length)
    require(ready.any(), f"{table.name} is too short: {_needs(schema)}.")
    states = schema.states(panel)
    actions = follow(policy.act, schema, states, np.arange(len(panel)), panel.is_first, ready)

    held = schema.held(before(actions, panel.is_first, schema.positions.index(0)))
    values = action_values(policy, states, np.flatnonzero(ready), held)
    values = values.mul(reward_unit(panel, settings)[ready], axis=0).set_axis(reading.rows[ready])
    count = len(table.frame)
    note = np.full(count, "row left out", object)
    note[reading.rows] = np.where(ready, "", "too little history")
    position = _for_every_row(reading, np.take(schema.positions, actions))
    return pd.DataFrame(reading.identify(np.arange(count)) | {"position": position, "note": note}).join(values)


def _needs(schema: PositionSchema) -> str:
    length = schema.layout.history_length
    return f"a decision needs {max(VOLATILITY_BARS, length) + 1} bars, the last {length + 1} of them without a gap"


def _for_every_row(reading: PanelReading, position: Array) -> Array:
    """Give each of the table's rows its bar's position. One that was left out has that which its asset then holds."""
    count = len(reading.time)
    taken = np.zeros(count)
    taken[reading.rows] = position
    is_bar = np.zeros(count, bool)
    is_bar[reading.rows] = True
    asset = pd.factorize(reading.symbols)[0]
    order = np.lexsort((~is_bar, reading.time, asset))
    taken[order] = taken[order][latest(is_bar[order] | (np.diff(asset[order], prepend=-1) > 0))]
    return taken


def position_observation(
    export: str | Path,
    table: str | Path | pd.DataFrame,
    position: float = 0.0,
    *,
    asset: str | None = None,
    time_format: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
) -> Array:
    """Build the raw observation for the decision at the close of the table's newest bar.

    Args:
        export: A run's `export/` folder.
        table: The latest bars that have closed, with the columns that the policy was trained on.
        position: The one that is held now, among `data.positions`.
        asset: Whose bar it is, where the table has several assets.
        time_format: As `data.time_format`.
        encoding: The encoding of text files, such as cp1250. Unset: it is detected.
        decimal: As `data.decimal`.
    """
    schema = PositionSchema.from_dict(exported_schema(export, "position_schema", "positions"))
    known = listing(position_names(schema.positions))
    require(position in schema.positions, f"position: the policy knows {known}, and not {position!r}.")
    options = FileOptions(encoding, decimal=decimal)
    rows = read_bars(table if isinstance(table, pd.DataFrame) else str(table), schema.roles, time_format, options)
    reading = schema.read(rows, time_format, options.warnings)
    reading.warn(options.warnings)
    warn_of_jumps(rows, reading, options.warnings)
    panel = reading.panel

    name = panel.names[0] if asset is None and len(panel.names) == 1 else asset_name(asset)
    require("asset" in reading.roles or asset is None, f"asset: {rows.name} has no column of assets.")
    require(name in panel.names, f"asset: name one of those in {rows.name}, which are {listing(panel.names, 10)}.")
    span = panel.spans[panel.names.index(name)]
    bar = span.stop - 1
    own = np.flatnonzero(reading.symbols == name)
    newest = own[reading.time[own].argmax()]
    require(
        panel.time[bar] == reading.time[newest],
        f"{rows.where(newest)}: this row is unusable. Leave out a bar that has not closed yet.",
    )
    require(panel.ready(schema.layout.history_length)[bar], f"{rows.name} is too short: {_needs(schema)}.")
    if span.stop - span.start < REMEMBERED_BARS:
        options.warnings.add(
            f"{rows.name} has {span.stop - span.start:,} bars, so the trends and the volatility differ from those that "
            f"a longer table would give. Pass at least {REMEMBERED_BARS}."
        )
    return schema.states(panel).at(bar, tuple(schema.held(np.array(schema.positions.index(position)))))

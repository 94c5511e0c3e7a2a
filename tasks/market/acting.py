"""Act on new rows: a policy's decisions along a whole table, or the observation for the market that is open now."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from litpolicy.data.decisions import TrainedPolicy
from litpolicy.data.offline_splits import ROWS_AT_ONCE
from litpolicy.data.readers.files import FileOptions
from litpolicy.errors import listing, require
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.storage.migrations import upgrade
from litpolicy.runtime.types import Array, Json

from .market import Market
from .prepared import market_table
from .reading.schema import MarketSchema
from .series.states import States
from .settings import MarketSettings
from .simulator import as_trader, simulate


def decide(settings: MarketSettings, schema: MarketSchema, policy: TrainedPolicy) -> pd.DataFrame:
    """Run one account through the table. A row that cannot be acted on stays out, and says why. It has no values."""
    table, _ = market_table(settings, schema)
    warnings = settings.file_options.warnings
    reading = schema.read(table, settings.time_format, warnings, to_act=True)
    reading.warn(warnings)
    market = reading.market
    rules = settings.rules
    length = schema.layout.history_length
    ready = market.ready(length)
    require(ready.any(), f"{table.name} is too short: a decision needs {length} resolved markets before it.")
    states = schema.layout.states(market)
    trace = simulate(market, rules, range(len(market)), ready, as_trader(states, policy.act))

    count = len(table.frame)
    action = np.zeros(count, np.int64)
    stake = np.zeros(count)
    note = np.full(count, "row left out", object)
    action[reading.rows] = trace.action
    stake[reading.rows] = trace.outlay
    note[reading.rows] = np.where(ready, "", "too little history")
    values = action_values(policy, states, np.flatnonzero(ready), trace.account).set_axis(reading.rows[ready])
    decisions = pd.DataFrame(
        {
            "row": np.arange(count),
            "time": pd.to_datetime(reading.time.view("datetime64[ns]"), utc=True),
            "action": action,
            "side": np.array([side for side, _ in rules.actions])[action],
            "stake": stake.round(6),
            "note": note,
        }
    )
    return decisions.join(values)


def action_values(policy: TrainedPolicy, states: States, rows: Array, accounts: Array) -> pd.DataFrame:
    """Value each action at some ready rows, each with the account that the policy had there."""
    tables = []
    for part in np.split(rows, range(ROWS_AT_ONCE, len(rows), ROWS_AT_ONCE)):
        observations = np.hstack([states.features(part), accounts[part]])
        tables.append(pd.DataFrame(policy.value_columns(observations), index=part))
    return pd.concat(tables)


def market_observation(
    export: str | Path,
    table: str | Path | pd.DataFrame,
    *,
    drawdown: float = 0.0,
    max_drawdown: float = 0.0,
    staked_up: float = 0.0,
    staked_down: float = 0.0,
    time_format: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
) -> Array:
    """Build the raw observation for the market that is to be traded now.

    That is the table's newest row while its outcome, or its bar's close, is empty. Once that is filled in, it is the
    market that comes next. A policy that sees asks or other columns at its decision needs a row for that market.

    Args:
        export: A run's `export/` folder.
        table: The latest rows, with the columns that the policy was trained on.
        drawdown: How far the account is below its peak, from 0 to 1.
        max_drawdown: The largest drawdown so far.
        staked_up: The share of equity held on Up in markets that have not resolved.
        staked_down: The same for Down.
        time_format: As `data.time_format`.
        encoding: The encoding of text files, such as cp1250. Unset: it is detected.
        decimal: As `data.decimal`.
    """
    schema = MarketSchema.from_dict(exported_schema(export, "schema", "a market"))
    options = FileOptions(encoding, decimal=decimal)
    rows = schema.table(table if isinstance(table, pd.DataFrame) else str(table), time_format, options)
    reading = schema.read(rows, time_format, options.warnings, to_act=True)
    reading.warn(options.warnings)
    market = reading.market
    newest = reading.time.argmax()
    require(market.time[-1] == reading.time[newest], f"{rows.where(newest)}: this row is unusable.")
    if market.outcome[-1]:
        market = _with_open_market(market, schema, rows.where(newest), options.warnings)
    # One market more than the history, because its oldest return is measured from the market before.
    needed = schema.layout.history_length + 1
    require(market.ready(needed)[-1], f"{rows.name} needs {needed} resolved markets, without a long gap.")
    account = (drawdown, max(drawdown, max_drawdown), staked_up, staked_down)
    return schema.layout.states(market).at(len(market) - 1, account)


def _with_open_market(market: Market, schema: MarketSchema, place: str, warnings: Warnings) -> Market:
    """Add the next market to a table whose newest one is over, unless its state needs values that only a row has."""
    if not schema.layout.known:
        return market.with_next_market()
    remedy = f"To act on the next, add a row with its time and {listing(schema.layout.known)}, and nothing else."
    require("outcome" in schema.roles, f"{place}: the newest bar has already closed. {remedy}")
    warnings.add(f"{place}: the observation is for this market, which already has an outcome. {remedy}")
    return market


def exported_schema(export: str | Path, key: str, task: str) -> Json:
    """Read what an export's DataModule stored under a key. An export that was not trained on the `task` is refused."""
    file = Path(export) / "config.json"
    require(file.is_file(), f"{export} is not an export: it has no config.json.")
    config = json.loads(file.read_text("utf-8"))
    upgrade("export", config, file)
    require(key in config["data"], f"{export} was not trained on {task}.")
    schema: Json = config["data"][key]
    return schema

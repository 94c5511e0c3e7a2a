"""From the settings of `MarketData` to a market that is read, checked and split."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from litpolicy.datamodules.base import SPLITS
from litpolicy.datamodules.readers.files import column_key
from litpolicy.datamodules.readers.splits import UNSTATED, stated_splits
from litpolicy.datamodules.readers.tables import Table, read_table
from litpolicy.errors import UsageError, require
from litpolicy.runtime.messages import Warnings
from litpolicy.tasks.market import generator
from litpolicy.tasks.market.market import ASSUMED_ASK, Array, Market
from litpolicy.tasks.market.splits import episodes, split_rows
from litpolicy.tasks.market.states import States

from .layout import choose_layout, refuse_leaks
from .schema import Schema
from .table import ROLES, Reading, drop_payouts, find_features, find_roles, need_columns, read_market

Keys = Mapping[str, Any]  # the arguments of `MarketData`
MIN_DECISIONS = 10  # in each split


@dataclass(frozen=True)
class Prepared:
    """A market that is ready to simulate."""

    market: Market
    schema: Schema
    states: States
    ready: Array
    splits: dict[str, range]
    episodes: dict[str, list[range]]
    true_probability: Array | None  # known for the generated market only


def market_table(keys: Keys, seed: int, warnings: Warnings) -> tuple[Table, Array | None]:
    """The user's table, or else a generated one with its true probabilities."""
    if keys["path"] is not None:
        return read_table(keys["path"]), None
    warnings.add("data.path is not set, so the market is generated. Its results say nothing of real ones.")
    frame, probability = generator.generate(keys["generated_rows"], keys["planted_edge"], seed)
    return Table.of(frame, "The generated market"), probability


def _names(keys: Keys, key: str) -> list[str] | None:
    return None if keys[key] is None else [column_key(name) for name in keys[key]]


def _read(table: Table, keys: Keys, warnings: Warnings) -> tuple[Reading, list[str]]:
    """A table that no policy has been trained on yet, and which of its features are known at the decision."""
    for key in ("features", "known_at_decision", "trusted_columns", "level_columns"):
        need_columns(table, _names(keys, key) or [], f"data.{key} names")
    known = _names(keys, "known_at_decision")
    features = _names(keys, "features")
    if known is None:
        known = [] if keys["path"] else list(generator.KNOWN_AT_DECISION)
    roles = find_roles(table, keys["columns"] or {})
    if features is None:
        features = find_features(table, roles, warnings)
    roles = drop_payouts(table, roles, warnings)
    # Times and asks are known by nature. Any other listed column is a feature, and is checked as one.
    given = [*ROLES["time"], *(roles.get(role) for role in ("time", "end", "market", "up_ask", "down_ask"))]
    require(roles.get("outcome") not in known, f"'{roles.get('outcome')}' is the outcome: it is not known in time.")
    features = [name for name in dict.fromkeys([*features, *known]) if name not in (*given, roles.get("outcome"))]
    roles = {r: name for r, name in roles.items() if r not in ("high", "low", "volume") or name in features}
    settings = {key: keys[key] for key in ("time_format", "max_gap")}
    return read_market(table, roles, features, warnings, **settings), known


def prepare(keys: Keys, seed: int, schema: Schema | None, warnings: Warnings) -> Prepared:
    """Read, check and split the market. With a schema, read it as a trained policy saw its own."""
    (table, probability) = market_table(keys, seed, warnings)
    length = keys["history_length"]
    if schema is None:
        reading, known = _read(table, keys, warnings)
    else:
        reading = schema.read(table, warnings, keys["time_format"], to_act=False)
        known = []
    market = reading.market
    ready = reading.market.ready(length)
    if "up_ask" not in reading.roles:
        warnings.add(f"The table has no asks, so every share is assumed to cost {ASSUMED_ASK}.")
    embargo = length if keys["embargo"] is None else keys["embargo"]
    splits = _split(table, reading, keys, embargo)
    for split, rows in splits.items():
        usable = int(ready[rows.start : rows.stop].sum())
        require(
            usable >= MIN_DECISIONS,
            f"{table.name} has too few rows: of {len(market):,}, the {split} split keeps {usable} with a full "
            f"history and needs {MIN_DECISIONS}. Add rows, or change data.history_length ({length}), data.max_gap, "
            "data.val_fraction, data.test_fraction or data.folds.",
        )
    if schema is None:
        require("train" in splits, "No rows are left to train on. Lower data.val_fraction or data.test_fraction.")
        stop = splits["train"].stop
        layout = choose_layout(reading, stop, length, known, _names(keys, "level_columns"))
        refuse_leaks(reading, layout, stop, _names(keys, "trusted_columns") or [])
        schema = Schema(reading.roles, layout, market.max_gap)
    days = keys["episode_span_days"], keys["episode_stride_days"]
    parts = {split: list(episodes(market, rows, ready, *days)) for split, rows in splits.items()}
    return Prepared(market, schema, States(market, schema.layout), ready, splits, parts, probability)


def _split(table: Table, reading: Reading, keys: Keys, embargo: int) -> dict[str, range]:
    """The rows of each split that was asked for: train first, then validation, then test."""
    count = len(reading.market)
    val_fraction = keys["val_fraction"]
    test_start = round(count * (1 - keys["test_fraction"]))
    val_start = max(0, test_start - round(count * val_fraction))
    if "split" in reading.roles:
        val_start, test_start = _stated_cuts(table, reading)
        if val_start == test_start:
            val_start = round(test_start * (1 - val_fraction))
    # Each fold moves both cuts on by one test period, so its training rows grow.
    folds = keys["folds"]
    fold = keys["fold"] or keys["folds"]
    tested = count - test_start
    moved = tested * (fold - 1) // folds
    end = test_start + tested * fold // folds
    edges = (0, val_start + moved, test_start + moved, end)
    cuts = zip(SPLITS, edges, edges[1:], strict=False)
    return {split: split_rows(reading.market, start, stop, embargo) for split, start, stop in cuts if start < stop}


def _stated_cuts(table: Table, reading: Reading) -> tuple[int, int]:
    order = stated_splits(table, reading.roles["split"])[reading.rows]
    for row in reading.rows[order == UNSTATED][:1]:
        raise UsageError(f"{table.where(row)}: the split is empty. Use train, val or test.")
    for row in reading.rows[1:][np.diff(order) < 0][:1]:
        raise UsageError(
            f"{table.where(row)}: the splits are not in time order (train, val, test), which would leak the future. "
            "Correct them, or set data.columns.split to null."
        )
    return int(np.sum(order < 1)), int(np.sum(order < 2))

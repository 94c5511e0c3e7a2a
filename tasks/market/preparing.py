"""Read, check and split the market that the settings of `MarketData` describe."""

from dataclasses import dataclass, replace

from litpolicy.data.account import Account
from litpolicy.data.readers.files import FileOptions, column_key
from litpolicy.data.readers.tables import Table, read_table
from litpolicy.data.roles import require_columns
from litpolicy.data.trained_rows import TrainedRows
from litpolicy.errors import listing, require
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Array

from . import generator
from .cuts import cut
from .guards import refuse_leaks, refuse_overlap
from .layout import choose_layout
from .market import ASSUMED_ASK, Market
from .reading.accounting import market_account
from .reading.headerless import with_bar_names
from .reading.roles import ASKS, ROLES, Roles, drop_payouts, find_features, find_roles
from .reading.table import Reading, read_market
from .reading.unmapped import hides_outcomes, later_times, named_end, refuse_unread_quotes, with_asks
from .schema import Schema
from .settings import MarketSettings
from .splits import episodes, split_rows
from .states import States

MIN_DECISIONS = 10  # in each split


@dataclass(frozen=True)
class PreparedMarket:
    """A market that is ready to simulate."""

    reading: Reading
    account: Account
    schema: Schema
    states: States
    ready: Array  # which rows have a full history
    splits: dict[str, range]
    episodes: dict[str, list[range]]
    true_probability: Array | None  # known for the generated market only

    @property
    def market(self) -> Market:
        """The usable rows, in time order."""
        return self.reading.market


def market_table(settings: MarketSettings, schema: Schema | None, options: FileOptions) -> tuple[Table, Array | None]:
    """Read the user's table, or else generate one and return it with its true probabilities."""
    if settings.path is not None and schema is not None:
        table = read_table(settings.path, schema.file_options(options))
        return schema.named(table, settings.time_format, options), None
    if settings.path is not None:
        table = read_table(settings.path, options)
        return with_bar_names(table, _named_columns(settings), settings.time_format, options), None
    options.warnings.add("data.path is not set, so the market is generated. Its results say nothing of real ones.")
    frame, probability = generator.generate(settings.generated_rows, settings.planted_edge, settings.seed)
    return Table.of(frame, "The generated market"), probability


def _named_columns(settings: MarketSettings) -> list[str]:
    return [column_key(name) for name in settings.columns.values() if name is not None]


def prepare_market(
    settings: MarketSettings, schema: Schema | None, options: FileOptions, trained: TrainedRows
) -> PreparedMarket:
    """Read, check and split the market. With a schema, read it as a trained policy saw its own."""
    warnings = options.warnings
    table, probability = market_table(settings, schema, options)
    if schema is None:
        reading = _read_without_schema(table, settings, warnings)
    else:
        reading = schema.read(table, settings.time_format, to_act=False)
    market = reading.market
    ready = market.ready(settings.history_length)
    if "up_ask" not in reading.roles:
        warnings.add(f"The table has no asks, so every share is assumed to cost {ASSUMED_ASK}.")
    if market.time[0] > 20_000e9 and market.time[-1] < 80_000e9:
        warnings.add(
            f"The numbers in '{reading.roles['time']}' are read as seconds. If they are a spreadsheet's day numbers, "
            "call the column date."
        )

    cuts = cut(table, reading, settings, trained, warnings)
    splits = {split: split_rows(market, rows.start, rows.stop, settings.embargo_length) for split, rows in cuts.items()}
    for split, rows in splits.items():
        usable = int(ready[rows.start : rows.stop].sum())
        require(
            usable >= MIN_DECISIONS,
            f"{table.name} has too few rows: of {len(market):,}, the {split} split keeps {usable} with a full "
            f"history and needs {MIN_DECISIONS}. Add rows, or change data.history_length ({settings.history_length}), "
            "data.embargo, data.max_gap, data.val_fraction, data.test_fraction or data.folds.",
        )
    if schema is None:
        require("train" in splits, "No rows are left to train on. Lower data.val_fraction or data.test_fraction.")
        schema = _choose_schema(reading, splits["train"].stop, settings, warnings)

    windows = {
        split: list(episodes(market, rows, ready, settings.episode_span_days, settings.episode_stride_days))
        for split, rows in splits.items()
    }
    account = market_account(table, reading, settings, cuts, splits, windows.get("train", []))
    return PreparedMarket(reading, account, schema, States(market, schema.layout), ready, splits, windows, probability)


def _known_at_decision(settings: MarketSettings) -> list[str]:
    if settings.known_at_decision is not None:
        return settings.known_at_decision
    return [] if settings.path else list(generator.KNOWN_AT_DECISION)


def _read_without_schema(table: Table, settings: MarketSettings, warnings: Warnings) -> Reading:
    """Find the roles and features of a table that no policy has been trained on yet, and read it."""
    listed = {
        "features": settings.features,
        "known_at_decision": settings.known_at_decision,
        "trusted_columns": settings.trusted_columns,
        "level_columns": settings.level_columns,
    }
    for key, names in listed.items():
        require_columns(table, names or [], f"data.{key} names")
    given = settings.columns
    roles = with_asks(table, find_roles(table, given), given)
    require(
        ("up_ask" in roles) == ("down_ask" in roles),
        f"{table.name} has an ask for one side only; set data.columns.up_ask and data.columns.down_ask. It has: "
        f"{listing(table.frame.columns)}.",
    )
    candidates = find_features(table, roles) if settings.features is None else settings.features
    asks = [roles[role] for role in ASKS if role in roles]
    roles = drop_payouts(table, roles, warnings)
    refuse_unread_quotes(table, roles, given, asks)
    return _read_with_its_end(table, roles, candidates, settings, warnings)


def _read_with_its_end(
    table: Table, roles: Roles, candidates: list[str], settings: MarketSettings, warnings: Warnings
) -> Reading:
    """Read a table so that no outcome is seen early. A later time is taken as the end, or else asked about."""
    time_format = settings.time_format
    later = [] if "end" in settings.columns else later_times(table, roles, time_format)
    end = None if "end" in roles else named_end(later)
    reading = _read(table, roles | {"end": end} if end and "outcome" in roles else roles, candidates, settings)
    if reading.are_consecutive_bars:
        return reading
    if end and "outcome" not in roles and hides_outcomes(table, reading, end, time_format):  # overlapping bars
        reading = _read(table, roles | {"end": end}, candidates, settings)

    still_later = [name for name in later if hides_outcomes(table, reading, name, time_format)]
    if still_later:
        doubt = f"{table.name}: markets are still open at later rows if they resolve only at {listing(still_later, 4)}."
        require("end" in reading.roles, f"{doubt} Set data.columns.end to that column or, if they do not, to null.")
        warnings.add(f"{doubt} Their end is taken from '{reading.roles['end']}'; data.columns.end chooses another.")
    if still_later or "end" not in reading.roles:
        refuse_overlap(reading, settings.history_length, settings.trusted_columns or [])
    return reading


def _read(table: Table, roles: Roles, candidates: list[str], settings: MarketSettings) -> Reading:
    known = _known_at_decision(settings)
    outcome = roles.get("outcome")
    require(outcome not in known, f"'{outcome}' is the outcome: it is not known in time.")

    # Times and asks are known by nature. Any other listed column is a feature, and is checked as one.
    not_features = {roles.get(role) for role in ("time", "date", "end", "market", "up_ask", "down_ask", "outcome")}
    not_features.update(ROLES["time"])
    features = [name for name in dict.fromkeys([*candidates, *known]) if name not in not_features]
    roles = {role: name for role, name in roles.items() if role not in ("high", "low", "volume") or name in features}
    return read_market(table, roles, features, time_format=settings.time_format, max_gap=settings.max_gap)


def _choose_schema(reading: Reading, train_stop: int, settings: MarketSettings, warnings: Warnings) -> Schema:
    known = _known_at_decision(settings)
    layout = choose_layout(reading, train_stop, settings.history_length, known, settings.level_columns)
    refuse_leaks(reading, layout, train_stop, settings.trusted_columns or [], warnings)
    if settings.show_costs:
        layout = replace(layout, fee=settings.shown_fee)
    return Schema(reading.roles, layout, reading.market.max_gap, reading.market.closures)

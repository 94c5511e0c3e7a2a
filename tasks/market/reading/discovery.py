"""Read a table that no policy has been trained on: find its roles, its features and when its markets end."""

from litpolicy.data.readers.tables import Table
from litpolicy.data.roles import require_columns
from litpolicy.errors import listing, require
from litpolicy.tasks.market.settings import MarketSettings

from .roles import ASKS, ROLES, Roles, drop_payouts, find_features, find_roles
from .table import MarketReading, read_market
from .unmapped import hides_outcomes, later_times, named_end, refuse_unread_quotes, with_asks


def discover_market(table: Table, settings: MarketSettings) -> MarketReading:
    """Find the roles and the features of a table, and read it."""
    settings.require_listed_columns(table)
    require_columns(table, settings.known_at_decision or [], "data.known_at_decision names")
    given = settings.columns
    roles = with_asks(table, find_roles(table, given), given)
    require(
        ("up_ask" in roles) == ("down_ask" in roles),
        f"{table.name} has an ask for one side only; set data.columns.up_ask and data.columns.down_ask. It has: "
        f"{listing(table.frame.columns)}.",
    )
    candidates = find_features(table, roles) if settings.features is None else settings.features
    asks = [roles[role] for role in ASKS if role in roles]
    roles = drop_payouts(table, roles, settings.file_options.warnings)
    refuse_unread_quotes(table, roles, given, asks)
    return _read_with_its_end(table, roles, candidates, settings)


def _read_with_its_end(table: Table, roles: Roles, candidates: list[str], settings: MarketSettings) -> MarketReading:
    """Read a table so that no outcome is seen early. A later time is taken as the end, or else asked about."""
    time_format = settings.time_format
    warnings = settings.file_options.warnings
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
        reading.guard(settings.trusted_columns).refuse_overlap(settings.history_length)
    return reading


def _read(table: Table, roles: Roles, candidates: list[str], settings: MarketSettings) -> MarketReading:
    known = settings.known_columns
    outcome = roles.get("outcome")
    require(outcome not in known, f"'{outcome}' is the outcome: it is not known in time.")

    # Times and asks are known by nature. Any other listed column is a feature, and is checked as one.
    not_features = {roles.get(role) for role in ("time", "date", "end", "market", "up_ask", "down_ask", "outcome")}
    not_features.update(ROLES["time"])
    features = [name for name in dict.fromkeys([*candidates, *known]) if name not in not_features]
    roles = {role: name for role, name in roles.items() if role not in ("high", "low", "volume") or name in features}
    return read_market(table, roles, features, time_format=settings.time_format, max_gap=settings.max_gap)

"""Decide what a market's state is made of, from the training rows alone."""

from collections.abc import Collection

from litpolicy.errors import UsageError, require
from litpolicy.tasks.market.leaks import giveaway, outcome_runs
from litpolicy.tasks.market.states import OUTCOME, Layout, stationary, wanders

from .table import Reading


def choose_layout(
    reading: Reading, stop: int, history_length: int, known: Collection[str], levels: Collection[str] | None
) -> Layout:
    """Sort the columns into those known at once and those known later, and give each a stationary form."""
    market = reading.market
    roles = reading.roles
    role_of = {column: role for role, column in roles.items()}
    open_column = roles["open"] if roles.get("open") in market.columns else None
    forms: dict[bool, dict[str, str]] = {True: {}, False: {OUTCOME: "value"}}
    for name, column in sorted(market.columns.items()):
        role = role_of.get(name)
        is_ask = role in ("up_ask", "down_ask")
        values = column[:stop] if name in known else column[market.last_row[market.last_row < stop]]
        positive = bool((values > 0).all())
        if is_ask:
            form = "value"
        elif role in ("high", "low", "close") and open_column and positive:
            form = "vs_open"
        elif role == "volume" and (values >= 0).all():
            form = "log_change"
        elif role in ("open", "close") or (wanders(values) if levels is None else name in levels):
            form = "return" if positive else "change"
        else:
            form = "value"
        forms[is_ask or name in known][name] = form
    layout = Layout(history_length, forms[True], forms[False], open_column)
    if "vs_open" in layout.known.values():
        require(open_column in known, f"List '{open_column}' in data.known_at_decision too: prices are relative to it.")
    return layout


def refuse_leaks(reading: Reading, layout: Layout, stop: int, trusted: Collection[str]) -> None:
    """Refuse a table in which the state would give the outcome away."""
    market = reading.market
    roles = reading.roles
    asks = (roles.get("up_ask"), roles.get("down_ask"))
    way_out = "Take it off data.known_at_decision or, if it really is known in time, add it to data.trusted_columns."
    for name, form in layout.known.items():
        if name in trusted or name in asks:
            continue
        if "outcome" not in roles and name in (roles.get(role) for role in ("high", "low", "close", "volume")):
            raise UsageError(f"A bar's '{name}' is known only once the bar has ended. {way_out}")
        # A value can leak by itself, or through its step from the row before, which the history also shows.
        for view in (form, "change"):
            if share := giveaway(stationary(market, name, view, slice(stop), layout.open_column), market):
                raise UsageError(f"Column '{name}' by itself gives away {share:.0%} of the outcomes. {way_out}")
    outcome = roles.get("outcome")
    if outcome and outcome not in trusted and "market" not in roles and (share := outcome_runs(market, stop)):
        raise UsageError(
            f"{share:.0%} of the rows repeat the outcome before them, as if one market filled several rows. Name the "
            f"market with data.columns.market or, if each row is a market, add '{outcome}' to data.trusted_columns."
        )

"""Decide what a market's state is made of, from the training rows alone."""

from collections.abc import Collection

from litpolicy.errors import require
from litpolicy.runtime.types import Array

from .reading.roles import ASKS
from .reading.table import Reading
from .states import OUTCOME, Layout, wanders


def choose_layout(
    reading: Reading, stop: int, history_length: int, known: Collection[str], levels: Collection[str] | None
) -> Layout:
    """Sort the columns into those known at once and those known later, and give each a stationary form.

    Only the rows before `stop` are looked at. `known` and `levels` are `data.known_at_decision` and `.level_columns`.
    """
    market = reading.market
    roles = reading.roles
    role_of = {column: role for role, column in roles.items()}
    open_column = roles["open"] if roles.get("open") in market.columns else None
    last_rows = market.last_row[market.last_row < stop]
    known_forms = {}
    past_forms = {OUTCOME: "value"}
    for name, column in sorted(market.columns.items()):
        role = role_of.get(name)
        if role in ASKS:
            known_forms[name] = "value"
            continue
        is_level = None if levels is None else name in levels
        if name in known:
            known_forms[name] = _form(column[:stop], role, is_level, has_open=bool(open_column))
        else:
            past_forms[name] = _form(column[last_rows], role, is_level, has_open=bool(open_column))
    if "vs_open" in known_forms.values():
        require(open_column in known, f"List '{open_column}' in data.known_at_decision too: prices are relative to it.")
    return Layout(history_length, known_forms, past_forms, open_column)


def _form(values: Array, role: str | None, is_level: bool | None, *, has_open: bool) -> str:
    """Choose one of `Layout`'s forms for a column. Where `is_level` is None, its values decide that."""
    positive = bool((values > 0).all())
    if role in ("high", "low", "close") and has_open and positive:
        return "vs_open"
    if role == "volume" and (values >= 0).all():
        return "log_change"
    if role in ("open", "close") or is_level or (is_level is None and wanders(values)):
        return "return" if positive else "change"
    return "value"

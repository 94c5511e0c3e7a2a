"""Check what a policy sees for knowledge of the future: before training, and again before a verdict of `edge`."""

from collections.abc import Collection

import numpy as np

from litpolicy.data.decisions import Act
from litpolicy.errors import UsageError
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Array

from .foresight import foresight
from .leaks import Reliance, giveaway, outcome_runs
from .reading.roles import ASKS
from .reading.table import Reading
from .states import OUTCOME, Layout, States, stationary

# The shares of a column that later prices may explain.
SUSPECT_SHARE = 0.4
REFUSED_SHARE = 0.55  # a real signal that lasts stays under a half, since earlier prices show it as later ones do
# How far columns may raise the hit rate. One that the user has listed as known in time is given more credit.
UNLISTED_GAIN = 0.15
LISTED_GAIN = 0.3
LATE_GAIN = 0.1  # further than at a market's first row, where a single ask is assumed for all of its rows
_WAY_OUT = "Take it off data.known_at_decision or, if it really is known in time, add it to data.trusted_columns."


def refuse_overlap(reading: Reading, history_length: int, trusted: Collection[str]) -> None:
    """Refuse markets that show their outcome to others which share it. This is for tables without a sure end."""
    roles = reading.roles
    outcome = roles.get("outcome") or roles["close"]
    if outcome in trusted:
        return
    share = outcome_runs(reading.market, history_length)
    if share is None:
        return
    if "market" in roles:
        cause = "markets overlapped. Name the time at which each resolves with data.columns.end"
    else:
        cause = "markets overlapped or one filled several rows. Set data.columns.end or data.columns.market"
    raise UsageError(
        f"{share:.0%} of the outcomes repeat an earlier one, as if {cause}. If each is over before the next begins, "
        f"add '{outcome}' to data.trusted_columns."
    )


def refuse_leaks(reading: Reading, layout: Layout, stop: int, trusted: Collection[str], warnings: Warnings) -> None:
    """Refuse a column that gives the outcome away, or that was computed from later rows."""
    asks = [reading.roles.get(role) for role in ASKS]
    for name in layout.known:
        if name not in trusted and name not in asks:
            _refuse_giveaway(reading, layout, stop, name)
    for name, share in _foreseeing(reading, layout, stop, trusted).items():
        cause = f"Column '{name}' seems to be computed from later rows: later prices explain {share:.0%} of it."
        way_out = "Shift it, leave it out of data.features or, if it is known in time, add it to data.trusted_columns."
        if share >= REFUSED_SHARE:
            raise UsageError(f"{cause} {_WAY_OUT if name in layout.known else way_out}")
        warnings.add(f"{cause} With it, the verdict will probably not be edge.")


def _refuse_giveaway(reading: Reading, layout: Layout, stop: int, name: str) -> None:
    market = reading.market
    roles = reading.roles
    if "outcome" not in roles and name in [roles.get(role) for role in ("high", "low", "close", "volume")]:
        raise UsageError(f"A bar's '{name}' is known only once the bar has ended. {_WAY_OUT}")
    # A value can leak by itself, or through its step from the row before, which the history also shows.
    for form in (layout.known[name], "change"):
        share = giveaway(stationary(market, name, form, slice(stop), layout.open_column), market)
        if share:
            raise UsageError(f"Column '{name}' by itself gives away {share:.0%} of the outcomes. {_WAY_OUT}")


def _foreseeing(reading: Reading, layout: Layout, stop: int, trusted: Collection[str]) -> dict[str, float]:
    """Find the columns of which later prices explain too much, the worst first. The market's own prices are none."""
    prices = [reading.roles.get(role) for role in ("open", "close", *ASKS)]
    names = [name for name in (*layout.known, *layout.past) if name not in (OUTCOME, *prices, *trusted)]
    shares = foresight(reading.market, layout, stop, names)
    return {
        name: shares[name] for name in sorted(shares, key=shares.__getitem__)[::-1] if shares[name] >= SUSPECT_SHARE
    }


def suspects(
    reading: Reading, layout: Layout, states: States, stakes: int, policy: Act, rows: Array, trusted: Collection[str]
) -> dict[str, str]:
    """Name the columns that a policy's gain at some rows may owe to a leak, each with the reason."""
    shares = _foreseeing(reading, layout, int(np.max(rows)) + 1, trusted)
    if shares:
        return {name: f"later prices explain {share:.0%} of it" for name, share in shares.items()}

    roles = reading.roles
    outcome = roles.get("outcome") or roles["close"]
    sound = {*trusted, *[OUTCOME] * (outcome in trusted)}
    if reading.are_consecutive_bars:  # each is over when the next begins
        sound |= {OUTCOME, *(roles.get(role, "") for role in ("open", "high", "low", "close"))}
    unlisted = [name for name in layout.past if name not in sound]
    listed = [name for name in layout.known if name not in sound]
    reliance = Reliance(reading.market, layout, states, policy, rows, stakes)
    for names, limit in ((unlisted, UNLISTED_GAIN), (listed + unlisted, LISTED_GAIN)):
        alone = {name: reliance.of_a_simple_rule(name) for name in names}
        gain = max(alone.values(), default=0.0)
        if gain <= limit and names:  # columns may also leak together, or through their history
            gain = reliance.of_the_policy(names)
            alone = {name: reliance.of_the_policy([name]) for name in names if gain > limit}
        if gain > limit:
            blamed = [name for name in names if alone[name] >= min(max(alone.values()), limit / 2)]
            reason = f"it raises the hit rate by more than {100 * limit:.0f} points"
            return {outcome if name == OUTCOME else name: reason for name in blamed}

    is_first = np.isin(rows, reading.market.first_row)
    if listed and "up_ask" not in roles and 0 < is_first.mean() < 1:
        early, late = (
            Reliance(reading.market, layout, states, policy, rows[part], stakes) for part in (is_first, ~is_first)
        )
        if late.of_the_policy(listed) > max(0, early.of_the_policy(listed)) + LATE_GAIN:
            name = max(listed, key=lambda name: late.of_the_policy([name]))
            return {name: "it shows how a market has moved since it opened, which the assumed ask ignores"}
    return {}

"""Check what a policy sees for knowledge of the future: before training, and again before a verdict of `edge`."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from litpolicy.errors import UsageError, require
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Array

from .foresight import foresight, lead
from .leaks import Features, Reliance, Sides, giveaway, outcome_runs
from .states import OUTCOME, Layout, stationary
from .timeline import Timeline

# The shares of a column that later prices may explain.
SUSPECT_SHARE = 0.4
REFUSED_SHARE = 0.55  # a real signal that lasts stays under a half, since earlier prices show it as later ones do
# How far columns may raise the hit rate. One that the user has listed as known in time is given more credit.
UNLISTED_GAIN = 0.15
LISTED_GAIN = 0.3
LATE_GAIN = 0.1  # further than at an event's first row, where a single ask is assumed for all of its rows
_WAY_OUT = "Take it off data.known_at_decision or, if it really is known in time, add it to data.trusted_columns."
_SHIFT_IT = "Shift it, leave it out of data.features or, if it is known in time, add it to data.trusted_columns."


@dataclass(frozen=True)
class LeakGuard:
    """The checks on one table.

    Attributes:
        roles: The column that plays each role, such as `close` or `outcome`.
        trusted: Columns to accept although they seem to know the future.
        quotes: The columns that hold the prices on offer at a row. They may know as much as they do.
        are_consecutive_bars: Whether each event is a bar that is over when the next begins.
        signals_last: Whether the task trades on signals that last for many events, which later prices explain in part.
    """

    timeline: Timeline
    roles: dict[str, str]
    trusted: Collection[str] = ()
    quotes: Collection[str] = ()
    are_consecutive_bars: bool = False
    signals_last: bool = False

    @property
    def _outcome_column(self) -> str:
        return self.roles.get("outcome") or self.roles["close"]

    def refuse_overlap(self, history_length: int) -> None:
        """Refuse events that show their outcome to others which share it. This is for tables without a sure end."""
        share = None if self._outcome_column in self.trusted else outcome_runs(self.timeline, history_length)
        if share is None:
            return
        if "market" in self.roles:
            cause = "markets overlapped. Name the time at which each resolves with data.columns.end"
        else:
            cause = "markets overlapped or one filled several rows. Set data.columns.end or data.columns.market"
        raise UsageError(
            f"{share:.0%} of the outcomes repeat an earlier one, as if {cause}. If each is over before the next "
            f"begins, add '{self._outcome_column}' to data.trusted_columns."
        )

    def refuse_leaks(self, layout: Layout, stop: int, warnings: Warnings) -> None:
        """Refuse a column that gives the outcome away, or was computed from later rows, in the rows before `stop`."""
        for name in layout.known:
            if name not in (*self.trusted, *self.quotes):
                self._refuse_giveaway(layout, stop, name)
        for name, share in self._foreseeing(layout, stop).items():
            cause = f"Column '{name}' seems to be computed from later rows: later prices explain {share:.0%} of it."
            if share >= REFUSED_SHARE:
                raise UsageError(f"{cause} {_WAY_OUT if name in layout.known else _SHIFT_IT}")
            warnings.add(f"{cause} With it, the verdict will probably not be edge.")

    def _refuse_giveaway(self, layout: Layout, stop: int, name: str) -> None:
        roles = self.roles
        if "outcome" not in roles and name in [roles.get(role) for role in ("high", "low", "close", "volume")]:
            raise UsageError(f"A bar's '{name}' is known only once the bar has ended. {_WAY_OUT}")
        # A value can leak by itself, or through its step from the row before, which the history also shows.
        for form in (layout.known[name], "change"):
            share = giveaway(stationary(self.timeline, name, form, slice(stop), layout.open_column), self.timeline)
            if share:
                raise UsageError(f"Column '{name}' by itself gives away {share:.0%} of the outcomes. {_WAY_OUT}")

    def _foreseeing(self, layout: Layout, stop: int) -> dict[str, float]:
        """Find the columns of which later prices explain too much, the worst first. The prices themselves are none."""
        exempt = (OUTCOME, self.roles.get("open"), self.roles.get("close"), *self.quotes, *self.trusted)
        names = [name for name in (*layout.known, *layout.past) if name not in exempt]
        shares = foresight(self.timeline, layout, stop, names, signals_last=self.signals_last)
        worst_first = sorted(shares, key=shares.__getitem__)[::-1]
        return {name: shares[name] for name in worst_first if shares[name] >= SUSPECT_SHARE}

    def suspects(self, layout: Layout, features: Features, policy: Sides, rows: Array) -> dict[str, str]:
        """Name the columns that a policy's gain at some rows may owe to a leak, each with the reason."""
        shares = self._foreseeing(layout, int(np.max(rows)) + 1)
        if shares:
            return {name: f"later prices explain {share:.0%} of it" for name, share in shares.items()}

        outcome = self._outcome_column
        sound = {*self.trusted, *[OUTCOME] * (outcome in self.trusted)}
        if self.are_consecutive_bars:
            sound |= {OUTCOME, *(self.roles.get(role, "") for role in ("open", "high", "low", "close"))}
        unlisted = [name for name in layout.past if name not in sound]
        listed = [name for name in layout.known if name not in sound]
        reliance = Reliance(self.timeline, layout, features, policy, rows)
        for names, limit in ((unlisted, UNLISTED_GAIN), (listed + unlisted, LISTED_GAIN)):
            blamed = _raising_the_hit_rate(reliance, names, limit)
            if blamed:
                reason = f"it raises the hit rate by more than {100 * limit:.0f} points"
                return {outcome if name == OUTCOME else name: reason for name in blamed}

        is_first = np.isin(rows, self.timeline.first_row)
        if listed and not self.quotes and 0 < is_first.mean() < 1:
            early, late = (Reliance(self.timeline, layout, features, policy, rows[at]) for at in (is_first, ~is_first))
            if late.of_the_policy(listed) > max(0, early.of_the_policy(listed)) + LATE_GAIN:
                name = max(listed, key=lambda name: late.of_the_policy([name]))
                return {name: "it shows how a market has moved since it opened, which the assumed ask ignores"}
        return {}


def refuse_far_sight(columns: dict[str, Array], moves: Array) -> None:
    """Refuse a column of one asset's bars that steps with one later move, however far ahead that lies."""
    if lead(np.cumsum(moves), moves):  # a price that repeats itself makes its past look like its future
        return
    for name, values in columns.items():
        bars = lead(values, moves)
        require(
            not bars,
            f"Column '{name}' seems to be computed from later rows: it moves with the price {bars:,} bars later. "
            f"{_SHIFT_IT}",
        )


def _raising_the_hit_rate(reliance: Reliance, names: list[str], limit: float) -> list[str]:
    """If some columns raise the hit rate beyond a limit, list those that do most of it."""
    alone = {name: reliance.of_a_simple_rule(name) for name in names}
    if max(alone.values(), default=0.0) <= limit:
        if not names or reliance.of_the_policy(names) <= limit:  # they may also leak together, or through their history
            return []
        alone = {name: reliance.of_the_policy([name]) for name in names}
    return [name for name in names if alone[name] >= min(max(alone.values()), limit / 2)]

"""How a trained policy reads a table of bars, and what its states are made of."""

import math
from dataclasses import asdict, dataclass, replace

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from litpolicy.data.readers.files import column_key
from litpolicy.data.readers.tables import Table
from litpolicy.data.roles import first_of, require_columns
from litpolicy.errors import listing, require
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Array, Json
from litpolicy.tasks.market.reading.roles import ASSET_NAMES, Roles
from litpolicy.tasks.market.series.calendar import Closure
from litpolicy.tasks.market.series.guards import LeakGuard, refuse_far_sight
from litpolicy.tasks.market.series.states import OUTCOME, Layout, States, choose_layout, stationary, wanders
from litpolicy.tasks.market.series.timeline import Timeline, warn_of_new_closures

from .panel import Panel, spans_from
from .reading import PanelReading, read_panel
from .settings import PositionSettings, position_names

TREND_HALF_LIVES = (2, 4, 8, 16, 32, 64, 128)  # in bars
PRICE_FORMS = ("return", "vs_open")  # of the columns that are divided by the asset's volatility
JUDGED_ASSETS = 25  # those with the most bars decide whether a column is a level
JUDGED_POINTS = 200
OTHER_BAR_LENGTH = 1.5  # times longer or shorter
WALK_REVERSION = 10  # a little over the median `_reversion` of random walks


@dataclass(frozen=True)
class PositionSchema:
    """All that is needed to turn another table into the same states. It is stored with the weights.

    A state has the latest bars, the trends, the volatility and the position that is held.

    Attributes:
        layout: The columns' forms. All are `past`: a bar is seen once it has closed.
        volatility_range: That of the training bars. A state shows none beyond it, since the policy has seen none.
        closures: Those of the training table.
        bar_length: That of the training table, in nanoseconds.
        is_one_asset: Whether symbols are ignored, as those of futures contracts that follow each other may be.
    """

    roles: Roles
    layout: Layout
    positions: tuple[float, ...]
    volatility_range: tuple[float, float]
    max_gap: float
    closures: tuple[Closure, ...]
    bar_length: float
    is_one_asset: bool

    @classmethod
    def choose(cls, reading: PanelReading, rows: Array, settings: PositionSettings) -> "PositionSchema":
        """Decide on the states from the training bars, and refuse columns that know the future there."""
        panel, roles = reading.panel, reading.roles
        timeline = panel.stacked(rows)
        levels = _levels(panel, rows) if settings.level_columns is None else settings.level_columns
        layout = choose_layout(timeline, roles, len(rows), settings.history_length, levels=levels)
        layout = replace(layout, past=layout.past | {roles["close"]: "return"})
        leak_guard(timeline, roles, settings).refuse_leaks(layout, len(rows), settings.file_options.warnings)
        longest = _longest_first(panel, rows)[0]
        checked = {
            name: values[longest] for name, values in panel.columns.items() if name not in settings.trusted_columns
        }
        refuse_far_sight(checked, panel.move[longest])
        volatility = panel.volatility[rows]
        low, high = np.quantile(volatility[volatility > 0], [0.001, 0.999]).tolist()
        return cls(
            roles,
            layout,
            settings.positions,
            (low, high),
            panel.max_gap,
            panel.closures,
            panel.bar_length,
            settings.is_one_asset,
        )

    def under(self, settings: PositionSettings) -> "PositionSchema":
        """Refuse a later command's settings where they do not fit the trained policy. They may name other assets."""
        settings.require_history_length(self.layout.history_length)
        trained = listing(position_names(self.positions))
        require(self.positions == settings.positions, f"The checkpoint was trained with data.positions=[{trained}].")
        column = settings.columns.get("asset")
        if column is None:
            return self
        return replace(self, roles=self.roles | {"asset": column_key(column)}, is_one_asset=False)

    def as_dict(self) -> Json:
        """Convert to plain values, for a checkpoint or an export."""
        return {**asdict(self), "closures": [closure._asdict() for closure in self.closures]}

    @classmethod
    def from_dict(cls, stored: Json) -> "PositionSchema":
        """Restore what `as_dict` returned."""
        low, high = stored["volatility_range"]
        restored: Json = {
            "layout": Layout(**stored["layout"]),
            "positions": tuple(stored["positions"]),
            "volatility_range": (low, high),
            "closures": tuple(Closure(**closure) for closure in stored["closures"]),
        }
        return cls(**stored | restored)

    def read(self, table: Table, time_format: str | None, warnings: Warnings) -> PanelReading:
        """Read a table as the training table was read. It may hold other assets, and more or fewer of them."""
        columns = table.frame.columns
        features = [name for name in self.layout.past if name != OUTCOME]
        roles = {role: name for role, name in self.roles.items() if role not in ("split", "asset") or name in columns}
        symbols = first_of(ASSET_NAMES, set(columns) - set(features))
        if "asset" not in roles and symbols and not self.is_one_asset:
            roles["asset"] = symbols[0]
        require_columns(table, list(dict.fromkeys([*roles.values(), *features])), "the policy was trained with")
        reading = read_panel(
            table,
            roles,
            features,
            time_format=time_format,
            max_gap=self.max_gap,
            is_one_asset=self.is_one_asset,
            trained_closures=self.closures,
        )
        warn_of_new_closures(reading.panel.timelines, warnings)
        length = reading.panel.bar_length
        if length and not 1 / OTHER_BAR_LENGTH < length / self.bar_length < OTHER_BAR_LENGTH:
            found, trained = (pd.Timedelta(int(one)).to_pytimedelta() for one in (length, self.bar_length))
            warnings.add(
                f"{table.name} has bars of {found}, but the policy was trained on bars of {trained}, so its verdict "
                "says nothing of these. Resample them, or train anew."
            )
        return reading

    # States

    @property
    def _shown(self) -> Layout:
        """The layout as a decision sees it, whose own bar has closed."""
        return Layout(self.layout.history_length, known=self.layout.past, past={})

    @property
    def names(self) -> list[str]:
        """The name of each number in a state. `[0]` is the bar that has just closed."""
        trends = [f"trend_{half_life}" for half_life in TREND_HALF_LIVES]
        return [*self._shown.names, *trends, "volatility", *(f"held={name}" for name in position_names(self.positions))]

    @property
    def is_past(self) -> list[bool]:
        """For each number in a state, whether a later value of its column is in the state too."""
        flags = self._shown.is_past
        return flags + [False] * (len(self.names) - len(flags))

    def held(self, actions: Array) -> Array:
        """Make the ends of states (rows, positions) from the actions that took the positions which are held."""
        flags: Array = np.eye(len(self.positions), dtype=np.float32)[actions]
        return flags

    def states(self, panel: Panel) -> States:
        """Make the states of a panel's bars, but for the position."""
        timeline = panel.stacked()
        per_volatility = np.divide(1, panel.volatility, out=np.zeros(len(panel)), where=panel.volatility > 0)
        shown = {}
        for name, form in self.layout.past.items():
            values = stationary(timeline, name, form, slice(None), self.layout.open_column)
            shown[name] = values * per_volatility if form in PRICE_FORMS else values
        trends = _trends(shown[self.roles["close"]], panel.starts_stretch)
        volatility = np.log(panel.volatility.clip(*self.volatility_range))
        as_they_are = replace(self._shown, known=dict.fromkeys(shown, "value"))
        return States(replace(timeline, columns=shown), as_they_are, np.column_stack([trends, volatility]))


def leak_guard(timeline: Timeline, roles: Roles, settings: PositionSettings) -> LeakGuard:
    """Make the checks for knowledge of the future, on some of a panel's bars as `Panel.stacked` gives them."""
    return LeakGuard(timeline, roles, settings.trusted_columns, are_consecutive_bars=True, signals_last=True)


def _trends(returns: Array, starts_stretch: Array) -> Array:
    """Average the returns over each half-life (bars, half-lives). An average starts at 0, and does again after a gap.

    Each is scaled to the variance of one return, were the returns independent.
    """
    trends = np.empty((len(returns), len(TREND_HALF_LIVES)), np.float32)
    for span in spans_from(starts_stretch):
        for index, half_life in enumerate(TREND_HALF_LIVES):
            decay = 0.5 ** (1 / half_life)
            trends[span, index] = lfilter([math.sqrt(1 - decay**2)], [1, -decay], returns[span])
    return trends


def _longest_first(panel: Panel, rows: Array) -> list[Array]:
    """Cut some ascending bars into those of each asset."""
    by_asset = [rows[span] for span in spans_from(np.diff(panel.asset[rows], prepend=-1) > 0)]
    return sorted(by_asset, key=len, reverse=True)


def _levels(panel: Panel, rows: Array) -> list[str]:
    """List the columns that wander as a price does. A slow signal wanders too, but keeps coming back to its mean."""
    judged = _longest_first(panel, rows)[:JUDGED_ASSETS]
    # The median of so many random walks stays below this 99 times in 100.
    limit = WALK_REVERSION * 4 ** (1 / math.sqrt(len(judged)))
    levels = []
    for name, values in panel.columns.items():
        is_centred = 0.1 < np.mean(values[rows] > 0) < 0.9  # as signals are, and few levels
        if np.mean([wanders(values[own]) for own in judged]) >= 0.5:
            reversion = np.median([_reversion(values[own]) for own in judged])
            if reversion < (WALK_REVERSION if is_centred else limit):
                levels.append(name)
    return levels


def _reversion(values: Array) -> float:
    """Compare a series' squared steps with its variance (Sargan and Bhargava)."""
    points = values[:: -(-len(values) // JUDGED_POINTS)]
    return float(np.square(np.diff(points)).sum() / points.var()) if points.var() > 0 else math.inf

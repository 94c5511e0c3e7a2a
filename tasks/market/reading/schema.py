"""How a trained policy reads a market table, and what its states are made of."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from litpolicy.data.readers.files import FileOptions
from litpolicy.data.readers.tables import Table, read_table
from litpolicy.data.roles import require_columns
from litpolicy.errors import listing
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Json
from litpolicy.tasks.market.market import ASSUMED_ASK, Market
from litpolicy.tasks.market.series.calendar import Closure
from litpolicy.tasks.market.series.states import OUTCOME, Layout, States, choose_layout
from litpolicy.tasks.market.series.timeline import warn_of_new_closures
from litpolicy.tasks.market.settings import MarketSettings
from litpolicy.tasks.market.simulator import ACCOUNT, share_cost

from .headerless import with_bar_names
from .roles import ASKS, Roles
from .table import MarketReading, read_market

COSTS = ("up_cost", "down_cost")


@dataclass(frozen=True)
class MarketLayout(Layout):
    """A whole state: the history, what a share of each side costs now, and the account."""

    fee: list[float] | None = None  # the fee's rate and exponent. Without them, a state shows no costs

    @property
    def names(self) -> list[str]:
        """The name of each number in a state."""
        return [*super().names, *(COSTS if self.fee else ()), *ACCOUNT]

    def states(self, market: Market) -> States:
        """Make the states of a market's rows."""
        costs = share_cost(np.column_stack([market.up_ask, market.down_ask]), *self.fee) if self.fee else None
        return States(market, self, costs)


@dataclass(frozen=True)
class MarketSchema:
    """All that is needed to turn another table into the same states. It is stored with the weights.

    Attributes:
        closures: Those of the training table.
        decimal: The decimal mark of every column that does not have the other mark in it. None: each file decides.
    """

    roles: Roles
    layout: MarketLayout
    max_gap: float
    closures: tuple[Closure, ...] = ()
    decimal: str | None = None

    @classmethod
    def choose(cls, reading: MarketReading, stop: int, settings: MarketSettings) -> "MarketSchema":
        """Decide on the states from the rows before `stop`, and refuse columns that know the future there."""
        market = reading.market
        history = choose_layout(
            market,
            reading.roles,
            stop,
            settings.history_length,
            quotes=reading.asks,
            known=settings.known_columns,
            levels=settings.level_columns,
        )
        reading.guard(settings.trusted_columns).refuse_leaks(history, stop, settings.file_options.warnings)
        layout = MarketLayout(**vars(history), fee=settings.shown_fee if settings.show_costs else None)
        return cls(reading.roles, layout, market.max_gap, market.closures)

    def under(self, settings: MarketSettings) -> "MarketSchema":
        """Fit a trained policy's schema to a later command. The costs in its states are those of today's fee."""
        settings.require_history_length(self.layout.history_length)
        return replace(self, layout=replace(self.layout, fee=settings.shown_fee)) if self.layout.fee else self

    @property
    def assumed_ask(self) -> float | None:
        """What a share is taken to cost, where the table has no asks."""
        return None if "up_ask" in self.roles else ASSUMED_ASK

    def as_dict(self) -> Json:
        """Convert to plain values, for a checkpoint or an export."""
        return {**asdict(self), "closures": [closure._asdict() for closure in self.closures]}

    @classmethod
    def from_dict(cls, stored: Json) -> "MarketSchema":
        """Restore what `as_dict` returned."""
        closures = tuple(Closure(**closure) for closure in stored.get("closures") or ())
        layout = MarketLayout(**stored["layout"])
        return cls(stored["roles"], layout, stored["max_gap"], closures, stored.get("decimal"))

    def table(self, source: str | pd.DataFrame, time_format: str | None, options: FileOptions) -> Table:
        """Read a file or a frame. Columns without a header are named, unless the policy knows them by their numbers."""
        read = partial(read_table, source) if isinstance(source, str) else partial(Table.of, source, "The table")
        table = _with_mark(read, self.decimal, options) if self.decimal and not options.decimal else read(options)
        return with_bar_names(table, self.roles.values(), time_format, options)

    def read(self, table: Table, time_format: str | None, warnings: Warnings, *, to_act: bool) -> MarketReading:
        """Read a table as the training table was read. With `to_act`, rows without an outcome are kept."""
        asks = [self.roles.get(role) for role in ASKS]
        features = [name for name in (*self.layout.known, *self.layout.past) if name not in (OUTCOME, *asks)]
        roles = {role: name for role, name in self.roles.items() if role != "split" or name in table.frame.columns}
        require_columns(table, list(dict.fromkeys([*roles.values(), *features])), "the policy was trained with")
        reading = read_market(
            table,
            roles,
            features,
            time_format=time_format,
            max_gap=self.max_gap,
            trained_closures=self.closures,
            needed_now=list(self.layout.known) if to_act else None,
        )
        reading.state_unit(warnings)
        warn_of_new_closures([reading.market], warnings)
        return reading


def _with_mark(read: Callable[[FileOptions], Table], mark: str, options: FileOptions) -> Table:
    """Read a table with a decimal mark. The columns that have the other mark in them are read as the file shows."""
    table = read(replace(options, decimal=mark))
    text = table.frame.select_dtypes(["object", "string"]).astype("string")
    other_mark = r"\d,\d" if mark == "." else r"\d\.\d"
    others = [name for name in text if text[name].str.contains(other_mark).any()]
    if not others:
        return table
    as_shown = read(options).frame
    frame = table.frame.assign(**{str(name): as_shown[name] for name in others})
    differing = [name for name in frame if not frame[name].equals(as_shown[name])]
    if differing:
        options.warnings.add(
            f"{table.name}: {listing(differing)} is read with the decimal mark '{mark}', as in the policy's training, "
            "though the file has the other. Train anew, or set data.decimal."
        )
    return replace(table, frame=frame)

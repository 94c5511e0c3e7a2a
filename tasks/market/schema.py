"""How a trained policy reads a market table."""

from dataclasses import asdict, dataclass, replace

from litpolicy.data.readers.files import FileOptions
from litpolicy.data.readers.tables import Table
from litpolicy.data.roles import require_columns
from litpolicy.runtime.types import Json

from .calendar import Closure
from .market import ASSUMED_ASK
from .reading.headerless import with_bar_names
from .reading.roles import Roles
from .reading.table import Reading, read_market
from .states import OUTCOME, Layout


@dataclass(frozen=True)
class Schema:
    """All that is needed to turn another table into the same states.

    Attributes:
        closures: Those of the training table. The first release knew of none, and its policies have None here.
    """

    roles: Roles
    layout: Layout
    max_gap: float
    closures: tuple[Closure, ...] | None

    @property
    def assumed_ask(self) -> float | None:
        """What a share is taken to cost, where the table has no asks."""
        return None if "up_ask" in self.roles else ASSUMED_ASK

    def as_dict(self) -> Json:
        """Convert to plain values, for a checkpoint or an export."""
        closures = None if self.closures is None else [closure._asdict() for closure in self.closures]
        return {**asdict(self), "closures": closures}

    @classmethod
    def from_dict(cls, stored: Json) -> "Schema":
        """Restore what `as_dict` returned."""
        listed = stored.get("closures")
        closures = None if listed is None else tuple(Closure(**closure) for closure in listed)
        return cls(stored["roles"], Layout(**stored["layout"]), stored["max_gap"], closures)

    def file_options(self, options: FileOptions) -> FileOptions:
        """Return the options under which numbers are read as they were in training."""
        return replace(options, points_are_decimal=self.closures is None)

    def named(self, table: Table, time_format: str | None, options: FileOptions) -> Table:
        """Name the columns of a table without a header, unless the policy knows them by their numbers."""
        return with_bar_names(table, self.roles.values(), time_format, options)

    def read(self, table: Table, time_format: str | None, *, to_act: bool) -> Reading:
        """Read a table as the training table was read. With `to_act`, rows without an outcome are kept."""
        asks = (self.roles.get("up_ask"), self.roles.get("down_ask"))
        features = [name for name in (*self.layout.known, *self.layout.past) if name not in (OUTCOME, *asks)]
        roles = {role: name for role, name in self.roles.items() if role != "split" or name in table.frame.columns}
        needed = list(dict.fromkeys([*roles.values(), *features]))
        require_columns(table, needed, "the policy was trained with")
        needed_now = list(self.layout.known) if to_act else None
        reading = read_market(
            table, roles, features, time_format=time_format, max_gap=self.max_gap, needed_now=needed_now
        )
        market = replace(reading.market, known_closures=self.closures or (), closures_cut_history=self.closures is None)
        return replace(reading, market=market)

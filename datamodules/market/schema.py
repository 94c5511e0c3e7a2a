"""How a trained policy reads a market table."""

from dataclasses import asdict, dataclass

from litpolicy.datamodules.readers.tables import Table
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Json
from litpolicy.tasks.market.states import OUTCOME, Layout

from .roles import Roles, require_columns
from .table import Reading, read_market


@dataclass(frozen=True)
class Schema:
    """All that is needed to turn another table into the same states."""

    roles: Roles
    layout: Layout
    max_gap: float

    def as_dict(self) -> Json:
        """Convert to plain values, for a checkpoint or an export."""
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: Json) -> "Schema":
        """Restore what `as_dict` returned."""
        return cls(stored["roles"], Layout(**stored["layout"]), stored["max_gap"])

    def read(self, table: Table, warnings: Warnings, time_format: str | None, *, to_act: bool) -> Reading:
        """Read a table as the training table was read. With `to_act`, rows without an outcome are kept."""
        asks = (self.roles.get("up_ask"), self.roles.get("down_ask"))
        features = [name for name in (*self.layout.known, *self.layout.past) if name not in (OUTCOME, *asks)]
        roles = {role: name for role, name in self.roles.items() if role != "split" or name in table.frame.columns}
        needed = list(dict.fromkeys([*roles.values(), *features]))
        require_columns(table, needed, "the policy was trained with")
        needed_now = list(self.layout.known) if to_act else None
        return read_market(
            table, roles, features, warnings, time_format=time_format, max_gap=self.max_gap, needed_now=needed_now
        )

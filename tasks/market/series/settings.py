"""The settings that every trading task has."""

from dataclasses import dataclass, replace
from typing import Self

from litpolicy.data.readers.files import FileOptions, column_key
from litpolicy.data.readers.tables import Table
from litpolicy.data.roles import require_columns
from litpolicy.errors import require

from .walk_forward import WalkForward


@dataclass(frozen=True)
class SeriesSettings:
    """Arguments of `MarketData` and `PositionData`, which document each. Lists of columns are `column_keys`."""

    path: str | None
    file_options: FileOptions
    columns: dict[str, str | None]
    features: list[str] | None
    trusted_columns: list[str]
    level_columns: list[str] | None
    time_format: str | None
    history_length: int
    evidence_level: float | None
    max_gap: float
    walk_forward: WalkForward
    generated_rows: int
    planted_edge: float
    seed: int

    def __post_init__(self) -> None:
        for key in ("history_length", "generated_rows"):
            require(getattr(self, key) > 0, f"data.{key} must be above 0.")
        require(self.walk_forward.embargo >= 0, "data.embargo must be at least 0.")
        level = self.evidence_level
        require(level is None or 0 < level <= 0.5, "data.evidence_level is above 0 and at most 0.5.")
        require(self.max_gap >= 1, "data.max_gap must be at least 1.")
        require(0 <= self.planted_edge <= 0.45, "data.planted_edge must lie between 0 and 0.45.")

    def holding_out(self, fractions: dict[str, float]) -> Self:
        """Return the settings with these shares of `val` and `test`."""
        return replace(self, walk_forward=self.walk_forward.holding_out(fractions["val"], fractions["test"]))

    def require_listed_columns(self, table: Table) -> None:
        """Refuse a table that lacks a column which one of the lists names."""
        for key in ("features", "trusted_columns", "level_columns"):
            require_columns(table, getattr(self, key) or [], f"data.{key} names")

    def require_history_length(self, trained: int) -> None:
        """Refuse another length of history than a trained policy's."""
        require(trained == self.history_length, f"The checkpoint was trained with data.history_length={trained}.")


def column_keys(names: list[str] | None) -> list[str] | None:
    """Spell a list of columns, if there is one, as tables do."""
    return None if names is None else [column_key(name) for name in names]

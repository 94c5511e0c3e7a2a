"""The settings that turn a table of bars into transitions."""

import math
from dataclasses import dataclass

from litpolicy.errors import require
from litpolicy.tasks.market.series.settings import SeriesSettings

BASIS_POINT = 1e-4
MIN_COST_BPS = 0.01  # but for 0; less is a fraction that was given by mistake
MAX_COST_BPS = 1000
MAX_POSITIONS = 21  # training takes time in proportion to their square
MAX_LEVERAGE = 10
MAX_HISTORY = 1000


@dataclass(frozen=True)
class PositionSettings(SeriesSettings):
    """The arguments of `PositionData`, which documents each. The positions are in ascending order."""

    positions: tuple[float, ...]
    cost_bps: float

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.history_length <= MAX_HISTORY, f"data.history_length must be at most {MAX_HISTORY:,}.")
        require(
            0 <= self.cost_bps <= MAX_COST_BPS,
            f"data.cost_bps is in basis points, from 0 to {MAX_COST_BPS:,}, not {self.cost_bps:g}.",
        )
        require(
            not 0 < self.cost_bps < MIN_COST_BPS,
            f"data.cost_bps is in basis points, so {self.cost_bps:g} is next to nothing. For that share of a trade, "
            f"give {self.cost_bps / BASIS_POINT:g}.",
        )
        require(
            all(math.isfinite(position) and abs(position) <= MAX_LEVERAGE for position in self.positions),
            f"data.positions are multiples of the equity, from -{MAX_LEVERAGE} to {MAX_LEVERAGE}.",
        )
        require(
            2 <= len(set(position_names(self.positions))) == len(self.positions) <= MAX_POSITIONS,
            f"data.positions takes from 2 to {MAX_POSITIONS} different numbers, such as [-1, 0, 1].",
        )
        require(0 in self.positions, "data.positions must include 0: a policy starts flat, and may have to stay so.")

    @property
    def is_one_asset(self) -> bool:
        """Whether the role of the asset is turned off, so that all rows are one series whatever their symbols."""
        return "asset" in self.columns and self.columns["asset"] is None

    @property
    def cost(self) -> float:
        """The share of a trade's size that it costs."""
        return self.cost_bps * BASIS_POINT


def position_names(positions: tuple[float, ...]) -> list[str]:
    """Name the actions that take these positions."""
    return [f"{position:g}" for position in positions]

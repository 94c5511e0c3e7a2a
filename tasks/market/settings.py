"""The settings that turn a market table into transitions."""

from dataclasses import dataclass

from litpolicy.errors import require

from . import generator
from .series.settings import SeriesSettings
from .simulator import Rules


@dataclass(frozen=True)
class MarketSettings(SeriesSettings):
    """The arguments of `MarketData`, which documents each."""

    known_at_decision: list[str] | None
    show_costs: bool
    all_actions: bool
    rules: Rules
    behavioral_temperature: float
    restart_drawdown: float
    episode_span_days: float
    episode_stride_days: float

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("behavioral_temperature", "restart_drawdown", "episode_span_days", "episode_stride_days"):
            require(getattr(self, key) > 0, f"data.{key} must be above 0.")

    @property
    def known_columns(self) -> list[str]:
        """The features that may be seen before their market resolves: as listed, or the generated market's own."""
        if self.known_at_decision is not None:
            return self.known_at_decision
        return [] if self.path else list(generator.KNOWN_AT_DECISION)

    @property
    def shown_fee(self) -> list[float]:
        """The fee's rate and exponent, for a state that shows the costs."""
        return [self.rules.fee_rate, self.rules.fee_exponent]

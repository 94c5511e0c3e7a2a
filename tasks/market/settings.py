"""The settings that turn a market table into transitions."""

from dataclasses import dataclass

from litpolicy.data.readers.files import FileOptions
from litpolicy.errors import require

from . import generator
from .series.walk_forward import WalkForward
from .simulator import Rules


@dataclass(frozen=True)
class MarketSettings:
    """The arguments of `MarketData`, which documents each. Lists of columns are spelled as `column_key` does."""

    path: str | None
    file_options: FileOptions
    columns: dict[str, str | None]
    features: list[str] | None
    known_at_decision: list[str] | None
    trusted_columns: list[str]
    level_columns: list[str] | None
    time_format: str | None
    history_length: int
    show_costs: bool
    all_actions: bool
    evidence_level: float | None
    max_gap: float
    rules: Rules
    behavioral_temperature: float
    restart_drawdown: float
    episode_span_days: float
    episode_stride_days: float
    walk_forward: WalkForward
    generated_rows: int
    planted_edge: float
    seed: int

    def __post_init__(self) -> None:
        episodes = ("behavioral_temperature", "restart_drawdown", "episode_span_days", "episode_stride_days")
        for key in ("history_length", "generated_rows", *episodes):
            require(getattr(self, key) > 0, f"data.{key} must be above 0.")
        require(self.walk_forward.embargo >= 0, "data.embargo must be at least 0.")
        level = self.evidence_level
        require(level is None or 0 < level <= 0.5, "data.evidence_level is above 0 and at most 0.5.")
        require(self.max_gap >= 1, "data.max_gap must be at least 1.")
        require(0 <= self.planted_edge <= 0.45, "data.planted_edge must lie between 0 and 0.45.")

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

"""The settings that turn a market table into transitions."""

from dataclasses import dataclass

from litpolicy.errors import require

from .simulator import Rules


@dataclass(frozen=True)
class MarketSettings:
    """The arguments of `MarketData`, which documents each. Lists of columns are spelled as `column_key` does."""

    path: str | None
    columns: dict[str, str | None]
    features: list[str] | None
    known_at_decision: list[str] | None
    trusted_columns: list[str] | None
    level_columns: list[str] | None
    time_format: str | None
    history_length: int
    show_costs: bool
    max_gap: float
    rules: Rules
    behavioral_temperature: float
    restart_drawdown: float
    episode_span_days: float
    episode_stride_days: float
    val_fraction: float
    test_fraction: float
    embargo: int | None
    folds: int
    fold: int | None
    generated_rows: int
    planted_edge: float
    seed: int

    def __post_init__(self) -> None:
        rules = self.rules
        positive = {
            "history_length": self.history_length,
            "behavioral_temperature": self.behavioral_temperature,
            "restart_drawdown": self.restart_drawdown,
            "generated_rows": self.generated_rows,
            "episode_span_days": self.episode_span_days,
            "episode_stride_days": self.episode_stride_days,
        }
        not_negative = {
            "fee_rate": rules.fee_rate,
            "fee_exponent": rules.fee_exponent,
            "risk_lambda": rules.risk_lambda,
            "soft_dd_penalty": rules.soft_dd_penalty,
            "soft_dd_limit": rules.soft_dd_limit,
            "embargo": self.embargo or 0,
        }
        for key, value in positive.items():
            require(value > 0, f"data.{key} must be above 0.")
        for key, value in not_negative.items():
            require(value >= 0, f"data.{key} must be at least 0.")
        require(1 <= self.current_fold <= self.folds <= 100, "data.fold is from 1 to data.folds, up to 100.")
        require(
            self.folds == 1 or self.test_fraction,
            "data.folds cuts up the test rows, so data.test_fraction must be above 0.",
        )
        require(self.max_gap >= 1, "data.max_gap must be at least 1.")
        require(0 <= self.planted_edge <= 0.45, "data.planted_edge must lie between 0 and 0.45.")
        require(
            rules.stakes and 0 < min(rules.stakes) <= max(rules.stakes) <= rules.max_exposure < 1,
            "data.stakes are shares of equity: above 0 and at most data.max_exposure, which is below 1.",
        )

    @property
    def shown_fee(self) -> list[float]:
        """The fee's rate and exponent, for a state that shows the costs."""
        return [self.rules.fee_rate, self.rules.fee_exponent]

    @property
    def embargo_length(self) -> int:
        """The markets that are left unused between splits."""
        return self.history_length if self.embargo is None else self.embargo

    @property
    def current_fold(self) -> int:
        """The fold that this run trains and tests, counted from 1. It is the last unless the user chose one."""
        return self.folds if self.fold is None else self.fold

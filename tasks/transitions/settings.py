"""The settings that turn a log into transitions, and what a trained policy has fixed of that."""

from dataclasses import dataclass

from litpolicy.data.decisions import Spaces
from litpolicy.data.readers.files import FileOptions
from litpolicy.errors import require
from litpolicy.runtime.types import Json

from .history import MAX_HISTORY
from .raw_columns import RawColumn, columns_as_json, stored_columns
from .reading.actions import ActionType
from .reading.time_limits import DoneMeans

DEFAULT_ENVIRONMENT = "CartPole-v1"


@dataclass(frozen=True)
class LogSettings:
    """The arguments of `TransitionData`, which documents each."""

    path: str | None
    file_options: FileOptions
    one_step: bool
    raw_columns: bool
    env_id: str | None
    use_env: bool
    columns: dict[str, str | list[str] | None]
    history_length: int
    time_format: str | None
    action_type: ActionType
    exact_actions: bool
    exact_categories: bool
    trust_columns: bool
    done_means: DoneMeans
    action_range: tuple[float, float] | None
    val_episodes: int
    test_episodes: int
    estimate_gamma: float
    generated_steps: int
    seed: int

    def __post_init__(self) -> None:
        bounds = self.action_range
        require(self.val_episodes >= 1, "data.val_episodes must be at least 1.")
        require(self.test_episodes >= 1, "data.test_episodes must be at least 1.")
        require(self.generated_steps >= 1, "data.generated_steps must be at least 1.")
        require(0 <= self.estimate_gamma < 1, "data.estimate_gamma must be at least 0 and below 1.")
        require(bounds is None or bounds[0] < bounds[1], "data.action_range must be [low, high].")
        require(1 <= self.history_length <= MAX_HISTORY, f"data.history_length must be from 1 to {MAX_HISTORY}.")
        require(
            self.history_length == 1 or not self.one_step,
            "With data.one_step each row is a whole episode, which has no earlier steps. Unset data.history_length.",
        )
        require(self.path or not self.columns.get("candidate"), "data.columns.candidate needs a table in data.path.")
        if self.raw_columns:
            require(self.path is not None, "data.one_step and data.raw_columns need a table in data.path.")
            require(self.env_id is None, "An environment gives no raw columns. Unset data.env_id.")

    @property
    def generated_in(self) -> str:
        """The environment in which random play is recorded, where there is no path."""
        return self.env_id or DEFAULT_ENVIRONMENT


@dataclass(frozen=True)
class LogSchema:
    """All that is needed to turn another log into the same observations and actions."""

    spaces: Spaces
    mask_columns: list[str]
    raw_columns: list[RawColumn]

    def as_dict(self) -> Json:
        """Convert to plain values, for a checkpoint or an export."""
        columns = columns_as_json(self.raw_columns)
        return {"spaces": list(self.spaces), "mask_columns": self.mask_columns, "raw_columns": columns}

    @classmethod
    def from_dict(cls, stored: Json) -> "LogSchema":
        """Restore what `as_dict` returned."""
        return cls(Spaces(*stored["spaces"]), stored["mask_columns"], stored_columns(stored))

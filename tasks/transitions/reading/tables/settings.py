"""How a log's table is to be read."""

from collections.abc import Callable
from dataclasses import dataclass

from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.log import Log
from litpolicy.tasks.transitions.raw_columns import RawColumn
from litpolicy.tasks.transitions.reading.actions import ActionType


@dataclass(frozen=True)
class TableSettings:
    """The keys that bear on a table, and what a trained policy has fixed.

    Attributes:
        raw: Whether observations may have categories and blanks.
        splits_of: Chooses the split of each row of a log. Raw columns are encoded as the training rows suggest.
    """

    time_format: str | None
    exact_actions: bool
    exact_categories: bool
    trust_columns: bool
    action_type: ActionType
    one_step: bool
    raw: bool
    splits_of: Callable[[Log], Array]
    warnings: Warnings
    columns: list[RawColumn]  # those of a trained policy, or none
    labels: list[str] | None = None  # the action words of a trained policy

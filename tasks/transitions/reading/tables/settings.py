"""How a log's table is to be read."""

from collections.abc import Callable
from dataclasses import dataclass

from litpolicy.data.decisions import Spaces, are_whole_numbers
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
    trained: Spaces | None

    def labels(self, column: int) -> list[str] | None:
        """List the words by which a trained policy knows the choices in an action's column. Numbers have none."""
        trained = self.trained
        if trained is None or not trained.discrete:
            return None
        if trained.parts is None:
            return trained.actions if self.one_step or not trained.numbered else None
        choices = list(trained.parts.values())[column]
        return None if are_whole_numbers(choices) else choices

    @property
    def splits_printed_actions(self) -> bool:
        """Whether whole numbers that NumPy printed, such as `[0 1]`, are an action's parts and not its name."""
        if self.trained is None:
            return self.action_type in ("auto", "continuous")
        return self.trained.parts is not None or not self.trained.discrete

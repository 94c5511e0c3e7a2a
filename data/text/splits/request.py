"""What an algorithm asks of text data."""

from collections.abc import Callable
from dataclasses import dataclass

from litpolicy.data.text.stored import Reading

from .record import NO_PROMPTS, PromptRecord


@dataclass(frozen=True)
class RowRequest:
    """How the rows are to be read and split. By default they are demonstrations, for a model without a history.

    Attributes:
        reading: What each row stands for.
        inherited: The prompts of the starting model's earlier stages, which keep the splits that they had there.
        trained: The prompts that these weights have been trained on since. None of them is scored.
        start_columns: The columns that an environment reads, which tell one episode's start from another's.
        is_given_away: Tells whether a reward or an environment gets a column, which then does not count as unread.
        split_version: The version of the rule that a stored run was split by. Unset: the data's own.
        first_rows: Split only so many rows, as a stored run did before the others were added to its file.
    """

    reading: Reading = "rows"
    inherited: PromptRecord = NO_PROMPTS
    trained: PromptRecord = NO_PROMPTS
    start_columns: frozenset[str] = frozenset()
    is_given_away: Callable[[str], bool] = lambda column: False
    split_version: int | None = None
    first_rows: int | None = None

"""The built-in reward for maths answers."""

from collections.abc import Iterable, Sequence

from litpolicy.rollouts.rewards.signature import needs_one_of

from .maths.comparison import is_equal
from .maths.extraction import given_answer, gold_answers
from .maths.notation import ParsedAnswer

GOLD_COLUMNS = ("answer", "final_answer", "solution")
ANSWER_COLUMNS = (*GOLD_COLUMNS, "ground_truth", "reference", "target")  # that may hold any kind of reference answer


@needs_one_of(*GOLD_COLUMNS)
def math_answer(
    final_answers: Sequence[str],
    answer: Sequence[object] | None = None,
    solution: Sequence[object] | None = None,
    final_answer: Sequence[object] | None = None,
) -> list[float | None]:
    """Give 1 where the boxed or else the last expression equals the row's gold answer, and otherwise 0.

    The gold answer is in the column `answer`, or else in `final_answer` or `solution`. A row without one that can be
    read gets no reward.
    """
    columns = (column or [None] * len(final_answers) for column in (answer, final_answer, solution))
    rewards: list[float | None] = []
    for text, *cells in zip(final_answers, *columns, strict=True):
        golds = row_golds(cells)
        given = given_answer(text)
        rewards.append(float(given is not None and any(is_equal(gold, given) for gold in golds)) if golds else None)
    return rewards


def row_golds(cells: Iterable[object]) -> list[ParsedAnswer]:
    """Read the answers that a row accepts, from the first of its cells of `GOLD_COLUMNS` that is not empty."""
    return gold_answers(next((cell for cell in cells if not _is_empty(cell)), None))


def _is_empty(cell: object) -> bool:
    if isinstance(cell, list):
        return all(map(_is_empty, cell))
    return cell is None or str(cell).strip().lower() in ("", "nan")

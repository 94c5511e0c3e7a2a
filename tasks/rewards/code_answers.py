"""The built-in reward for Python code."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from litpolicy.rollouts.rewards.signature import completion_text
from litpolicy.runtime.machine.cores import usable_cores

from .sandbox.bubblewrap import require_sandbox, run_tests
from .sandbox.limits import Limits

LIMITS = Limits()
MAX_SANDBOXES = 8  # at a time in one call, since each may take its whole limit of memory


def code_tests(
    final_answers: Sequence[str],
    test: Sequence[object],
    entry_point: Sequence[object] | None = None,
    prompts: Sequence[object] | None = None,
) -> list[float | None]:
    """Give 1 where the answer's Python passes the row's `test` in a sandbox, and otherwise 0.

    The code is fenced or bare, and a whole program or the body of the prompt's last function. A row gets no reward if
    its tests are missing, do not compile or never use the answer.
    """
    require_sandbox()
    blank = [""] * len(final_answers)
    texts = [completion_text(prompt or "") for prompt in prompts or blank]
    names = [_source(cell).strip() for cell in entry_point or blank]
    rows = list(zip(final_answers, texts, map(_source, test), names, strict=True))
    pool = ThreadPoolExecutor(min(usable_cores(), MAX_SANDBOXES))
    try:
        scores = {row: pool.submit(run_tests, *row, LIMITS) for row in dict.fromkeys(rows) if has_tests(row[2])}
        return [scores[row].result() if row in scores else None for row in rows]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def has_tests(cell: object) -> bool:
    """Whether a row's `test` holds any code."""
    return bool(_source(cell).strip())


def _source(cell: object) -> str:
    """Read a cell that holds code, or a list of statements. Any other is empty."""
    if isinstance(cell, list | tuple):
        return "\n".join(map(_source, cell))
    return cell if isinstance(cell, str) and cell.strip().lower() != "nan" else ""

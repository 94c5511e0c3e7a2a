"""Score a query by running it beside its own question's gold query."""

import math
import re
import time
from collections import Counter
from functools import lru_cache
from itertools import islice
from pathlib import Path

from litpolicy.errors import UsageError, brief

from .sandbox import QueryError, Result, Row, Value, file_state, run
from .ties import Tie, fills, find_ties, orders_its_result

RUNS = 0.05  # partial credit
RIGHT_WIDTH = 0.05
OVERLAP = 0.4
GOLD_PATIENCE = 10  # a gold query has passed once, and must not fail later because the machine is busy
DECIMALS = 1e-6  # numbers are equal if they agree to six decimals and to six digits
ARITHMETIC = 5e-13  # or within this share, which a long sum may lose, and which is under a millisecond of a Unix time
RESIDUE = 1e-9  # a sum that should cancel to 0 may leave this much
CLOCK_TICK_NS = 2 * 10**9  # on some file systems, two writes within this time leave the same time stamp
_FENCED = re.compile(r"```(?:[ \t]*(?:sqlite3?|sql)\b|[\w-]*[ \t]*\r?\n)?(.*?)(?:```|\Z)", re.DOTALL | re.IGNORECASE)


def bare_sql(text: str) -> str:
    """Return the first fenced block of an answer, or else all of it."""
    fenced = _FENCED.search(text)
    if fenced is None:
        return text.strip()
    return fenced[1].strip() or text[: fenced.start()].strip()  # an answer may only close a fence


def compare(found: Result, gold: Result, *, ordered: bool) -> float:
    """Score a result: 1 for the gold rows, and at most 0.5 for anything else."""
    if gold.reads and not found.reads:  # a constant is never an answer
        return 0.0
    columns = _columns_read(found)
    gold_columns = _columns_read(gold)
    same_width = found.width == gold.width
    if not found.rows:  # where the right result is empty, any dead end gives it too
        return float(not gold.rows and same_width and columns >= gold_columns)
    credit = RUNS + RIGHT_WIDTH * same_width if columns & gold_columns else 0.0
    if not same_width or not gold.rows:
        return credit
    rows = _without_rounding([*found.rows, *gold.rows])
    found_rows = rows[: len(found.rows)]
    gold_rows = rows[len(found.rows) :]
    shared = (Counter(found_rows) & Counter(gold_rows)).total()
    if shared == len(found_rows) == len(gold_rows) and (found_rows == gold_rows or not ordered):
        return 1.0
    return credit + OVERLAP * 2 * shared / len(rows)


def _fills_ties(found: Result, ties: list[Tie]) -> bool:
    """Whether a result is the gold one with its ties broken in another way."""
    rows = iter(_without_rounding([*found.rows, *(row for tie in ties for row in tie.rows)]))
    found_rows = list(islice(rows, len(found.rows)))
    return fills(found_rows, [(tie.places, list(islice(rows, len(tie.rows)))) for tie in ties])


def _columns_read(result: Result) -> set[tuple[str, str]]:
    return {(table, column) for table, column in result.reads if column}


def _without_rounding(rows: list[Row]) -> list[Row]:
    """Make numbers equal where, within a column, they differ only by rounding."""
    columns = [_snapped(column) for column in zip(*rows, strict=True)]
    return list(zip(*columns, strict=True))


def _snapped(column: tuple[Value, ...]) -> list[Value]:
    """Replace each number by the smallest that is within rounding of it."""
    anchors: dict[Value, Value] = {}
    anchor = None
    for number in sorted({value for value in column if isinstance(value, int | float)}):
        if anchor is None or not _within_rounding(anchor, number):
            anchor = number
        anchors[number] = anchor
    return [anchors.get(value, value) for value in column]


def _within_rounding(first: float, second: float) -> bool:
    """Whether two different numbers may be the same result, computed in two ways. Whole numbers never are."""
    if _is_whole(first) and _is_whole(second):
        return False
    if first == 0 or second == 0:
        return abs(first - second) <= RESIDUE
    return math.isclose(first, second, rel_tol=ARITHMETIC, abs_tol=DECIMALS * min(1, abs(first)))


def _is_whole(number: float) -> bool:
    """Whether a number is an integer, other than by being a float that is too large to have a fraction."""
    return isinstance(number, int) or (number.is_integer() and abs(number) < 2**53)


class Grader:
    """Scores answers against gold queries. It remembers recent scores, since a group's answers are often the same."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._score = lru_cache(4096)(self._run_answer)
        self._gold = lru_cache(16)(self._run_gold)
        self._ties = lru_cache(16)(self._find_ties)

    def grade(self, answer: str, gold_sql: str, database: str) -> float:
        """Score an answer on the database as it is now. One that cannot be read gives a `UsageError`, not a score."""
        file = Path(database)
        return self._score(answer, gold_sql, file, _version(file))

    def ties(self, gold_sql: str, database: str) -> list[Tie]:
        """Cut the result of a gold query with an ORDER BY into the parts within which the order is free."""
        file = Path(database)
        return self._ties(gold_sql, file, _version(file))

    def _run_answer(self, answer: str, gold_sql: str, database: Path, version: object) -> float:
        try:
            found = run(database, bare_sql(answer), self.seconds)
        except QueryError:
            return 0.0
        gold = self._gold(gold_sql, database, version)
        is_ordered = orders_its_result(gold_sql)
        score = compare(found, gold, ordered=is_ordered)
        has_its_shape = (found.width, len(found.rows)) == (gold.width, len(gold.rows))
        if score < 1 and is_ordered and has_its_shape and found.rows and found.reads:
            return 1.0 if _fills_ties(found, self._ties(gold_sql, database, version)) else score
        return score

    def _find_ties(self, sql: str, database: Path, version: object) -> list[Tie]:
        return find_ties(database, sql, self._gold(sql, database, version), GOLD_PATIENCE * self.seconds)

    def _run_gold(self, sql: str, database: Path, version: object) -> Result:
        try:
            return run(database, sql, GOLD_PATIENCE * self.seconds)
        except QueryError as error:
            raise UsageError(f"A gold query no longer runs on {database} ({brief(error)}): {brief(sql)}") from error


def _version(database: Path) -> object:
    """Return a key under which a database's results can be remembered. Just after a write, it equals no other."""
    state = file_state(database)
    is_fresh = any(abs(time.time_ns() - written) < CLOCK_TICK_NS for _, written in state)
    return object() if is_fresh else state

"""Find the rows that a query's ORDER BY leaves tied, and which may therefore come in any order.

The sort keys are never parsed. The query is run twice, with its ties broken by the selected columns, once upwards and
once downwards. A tie ends wherever the two runs have returned the same rows so far.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from .sandbox import QueryError, Result, Row, run
from .worker import MAX_ROWS

GROWTH = 16  # of the rows that are fetched, while the tie at a LIMIT has not ended
_TOKENS = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|--[^\n]*|/\*.*?(?:\*/|\Z)|(\w+|[(),;])""", re.DOTALL)


class Tie(NamedTuple):
    """Neighbouring places of a result, and the rows that may fill them. A LIMIT may leave fewer places than rows."""

    places: int
    rows: list[Row]


def orders_its_result(sql: str) -> bool:
    """Whether a query has an ORDER BY of its own: not one in a subquery, a window, a string or a comment."""
    return any(word == "order" for word, _ in _outer_words(sql))  # a reserved word, so it is never a name


def find_ties(database: Path, sql: str, result: Result, seconds: float) -> list[Tie]:
    """Cut the result of a query with an ORDER BY into its ties. If they cannot be found, each row keeps its place."""
    ties: list[Tie] = []
    ordered, offset = _without_limit(sql)
    try:
        start = max(0, int(str(run(database, f"SELECT CAST(({offset}\n) AS INTEGER)", seconds).rows[0][0])))
        end = start + len(result.rows)
        count = end
        while count <= MAX_ROWS:
            upwards = _tie_broken(database, ordered, result.width, "ASC", count, seconds)
            downwards = _tie_broken(database, ordered, result.width, "DESC", count, seconds)
            ends = list(_ends_of_ties(upwards, downwards))
            ties = _ties_between(start, end, upwards, downwards, ends)
            if len(upwards) < count or count == MAX_ROWS or (ends and ends[-1] >= end):
                break
            count = min(GROWTH * count, MAX_ROWS)
    except QueryError:  # it is over a limit, so the ties of the last round must do
        pass
    return ties if fills(result.rows, ties) else [Tie(1, [row]) for row in result.rows]


def fills(rows: Sequence[Hashable], ties: Sequence[tuple[int, Sequence[Hashable]]]) -> bool:
    """Whether rows fill the places of each tie in turn, with rows of that tie."""
    rest = iter(rows)
    has_as_many = len(rows) == sum(places for places, _ in ties)
    return has_as_many and all(Counter(islice(rest, places)) <= Counter(tied) for places, tied in ties)


def _outer_words(sql: str) -> Iterator[tuple[str, re.Match[str]]]:
    """Yield the words, commas and semicolons outside all brackets, in lower case."""
    depth = 0
    for token in _TOKENS.finditer(sql):
        depth += (token[1] == "(") - (token[1] == ")")
        if token[1] and depth == 0:
            yield token[1].lower(), token


def _without_limit(sql: str) -> tuple[str, str]:
    """Return a query up to the end of its ORDER BY, and the expression for the number of rows that it skips."""
    sql = sql[: next((token.start() for word, token in _outer_words(sql) if word == ";"), None)]
    limit = next((token for word, token in _outer_words(sql) if word == "limit"), None)
    if limit is None:
        return sql, "0"
    clause = sql[limit.end() :]
    for word, token in _outer_words(clause):
        if word in ("offset", ","):  # LIMIT count OFFSET skipped, or LIMIT skipped, count
            return sql[: limit.start()], clause[token.end() :] if word == "offset" else clause[: token.start()]
    return sql[: limit.start()], "0"


def _tie_broken(database: Path, ordered: str, width: int, direction: str, count: int, seconds: float) -> list[Row]:
    keys = "".join(f", {column} COLLATE BINARY {direction}" for column in range(1, width + 1))
    return run(database, f"{ordered}\n{keys} LIMIT {count}", seconds).rows


def _ends_of_ties(upwards: list[Row], downwards: list[Row]) -> Iterator[int]:
    """Yield each number of rows after which both runs have returned the same ones."""
    surplus: Counter[Row] = Counter()
    for count, pair in enumerate(zip(upwards, downwards, strict=False), 1):
        for row, change in zip(pair, (1, -1), strict=True):
            surplus[row] += change
            if not surplus[row]:
                del surplus[row]
        if not surplus:
            yield count


def _ties_between(start: int, end: int, upwards: list[Row], downwards: list[Row], ends: list[int]) -> list[Tie]:
    """List the ties that have places from `start` to `end`. One that has not ended has the rows seen so far."""
    ties = []
    for first, last in zip([0, *ends], [*ends, len(upwards)], strict=True):
        places = min(last, end) - max(first, start)
        if places > 0:
            ties.append(Tie(places, list((Counter(upwards[first:last]) | Counter(downwards[first:last])).elements())))
    return ties

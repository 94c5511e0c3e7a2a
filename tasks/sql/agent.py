"""Answer a question about a database by querying it: the tools, a demonstration, and the check of an answer."""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from litpolicy.rollouts.agents.tools import InvalidCallError
from litpolicy.runtime.types import Json, Messages

from .sandbox import QueryError, Row, Value, run
from .ties import Tie, fills

INSTRUCTION = "Answer the question. Give only the values, with a line for each row and | between its columns."
SHOWN_ROWS = 20
DECIMALS = 4
NO_ROWS = "no rows"
_AT_ONCE = threading.Semaphore(4)  # each running query has a process


class Database:
    """One episode's view of a database. Its public methods are the model's tools, and their docstrings are its prompt.

    Attributes:
        queries: Those that the model has run without an error.
    """

    def __init__(self, describe: Callable[[Path], str], seconds: float, shown_rows: int) -> None:
        self._describe = describe
        self._seconds = seconds
        self._shown_rows = max(shown_rows, SHOWN_ROWS)
        self._file = Path()
        self.queries: list[str] = []

    def reset(self, database: str) -> None:
        """Turn to a question's database."""
        self._file = Path(database)
        self.queries = []

    def tables(self) -> str:
        """List the database's tables and columns."""
        with _AT_ONCE:
            return self._describe(self._file)

    def query(self, sql: str) -> str:
        """Run a query that only reads.

        Args:
            sql: One SQLite statement.
        """
        try:
            with _AT_ONCE:
                rows = run(self._file, str(sql), self._seconds).rows
        except QueryError as error:
            raise InvalidCallError(str(error)) from None
        self.queries.append(str(sql))
        hidden = len(rows) - self._shown_rows
        return rows_text(rows[: self._shown_rows]) + (f"\nand {hidden:,} more rows" if hidden > 0 else "")


def rows_text(rows: Sequence[Row]) -> str:
    """Write a result as the tool shows it, and as an answer is to give it."""
    return "\n".join(" | ".join(map(_cell_text, row)) for row in rows) if rows else NO_ROWS


def is_right(answer: str, gold: str, *, ordered: bool) -> bool:
    """Whether an answer has the gold rows, whatever its case, its spacing and its way of writing numbers."""
    found = _cells(answer)
    wanted = _cells(gold)
    return found == wanted if ordered else sorted(found) == sorted(wanted)


def fills_ties(answer: str, ties: Sequence[Tie]) -> bool:
    """Whether an answer has the gold rows with their ties broken in any way."""
    return bool(ties) and fills(_cells(answer), [(tie.places, _cells(rows_text(tie.rows))) for tie in ties])


def demonstration(schema: str, sql: str, result: str) -> Messages:
    """Write the turns that look at the tables, run the gold query, and give its result."""
    return [
        *_exchange(0, "tables", {}, schema),
        *_exchange(1, "query", {"sql": sql}, result),
        {"role": "assistant", "content": result},
    ]


def _exchange(turn: int, name: str, arguments: Json, result: str) -> Messages:
    call = {"id": f"c{turn:04}0000", "type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": name, "tool_call_id": call["id"], "content": result},
    ]


def _cell_text(cell: Value) -> str:
    if cell is None:
        return "NULL"
    if isinstance(cell, float):
        return _number_text(cell)
    text = cell.hex() if isinstance(cell, bytes) else " ".join(str(cell).split())
    return text.encode(errors="replace").decode() or "''"


def _number_text(number: float) -> str:
    """Round a number to `DECIMALS` places, or a small one to so many digits."""
    if not math.isfinite(number) or abs(number) < 1:
        return f"{number + 0.0:.{DECIMALS}g}"
    return f"{number:.{DECIMALS}f}".rstrip("0").rstrip(".")


def _cells(text: str) -> list[tuple[str, ...]]:
    return [tuple(map(_comparable, line.split("|"))) for line in text.splitlines() if line.strip()]


def _comparable(cell: str) -> str:
    text = " ".join(cell.split()).casefold()
    if "." in text:  # a long whole number would lose digits as a float
        with suppress(ValueError):
            return _number_text(float(text))
    return text

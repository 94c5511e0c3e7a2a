"""Run untrusted SQL on a SQLite file: reading only, and within limits on time, rows and size."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.process_pool import ProcessPool
from litpolicy.runtime.time_limits import TimeLimitError
from litpolicy.runtime.types import Json

from . import worker

Value = int | float | str | bytes | None
Row = tuple[Value, ...]
GRACE_SECONDS = 0.5  # for the worker to stop a query by itself, before it is killed
LOCK_SECONDS = 5.0  # the wait for a writer, which does not count against a query's time


class QueryError(Exception):
    """A query that is wrong, refused or over a limit."""


@dataclass(frozen=True)
class Result:
    """What a query returned."""

    width: int
    rows: list[Row]
    reads: frozenset[tuple[str, str]]  # (table, column); the column is empty where only the rows are counted


_workers = ProcessPool(worker.__file__, options=["-I", "-S"])


def _ask_worker(file: Path, sql: str | None, seconds: float) -> Json:
    try:
        return dict(_workers.call(str(file.resolve()), sql, seconds, seconds=seconds + GRACE_SECONDS))
    except TimeLimitError:
        raise QueryError("it is over the time limit") from None


def _request(file: Path, sql: str | None, seconds: float) -> Json:
    """Have a worker run a query, or without one describe the database."""
    deadline = time.monotonic() + LOCK_SECONDS
    reply = _ask_worker(file, sql, seconds)
    while _is_locked(reply) and time.monotonic() < deadline:
        time.sleep(0.05)
        reply = _ask_worker(file, sql, seconds)
    if "fault" in reply:
        raise UsageError(f"data.database: {file} {_fault(reply)}")
    if "error" in reply:
        raise QueryError(reply["error"])
    return reply


def _is_locked(reply: Json) -> bool:
    return str(reply.get("fault")).startswith(("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_PROTOCOL"))


def _fault(reply: Json) -> str:
    """Say why a database could not be opened."""
    if _is_locked(reply):
        return "is locked by a program that is writing to it. Let that program commit or close it, or use a copy."
    if reply["fault"].startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT")):
        return f"is not a SQLite database, or is damaged ({brief(reply['reason'])})."
    if reply["fault"].startswith("SQLITE_READONLY"):
        return "has an unfinished write, which a reader cannot settle. Open it once with the right to write to it."
    return f"cannot be opened ({brief(reply['reason'])})."


def run(file: Path, sql: str, seconds: float) -> Result:
    """Run one reading statement. Anything else raises `QueryError`, and a file that cannot be read `UsageError`."""
    reply = _request(file, sql, seconds)
    # JSON has no bytes, so a blob arrives as a list that holds its hexadecimal digits.
    rows = [tuple(bytes.fromhex(cell[0]) if isinstance(cell, list) else cell for cell in row) for row in reply["rows"]]
    return Result(reply["width"], rows, frozenset(map(tuple, reply["reads"])))


def schema(file: Path) -> worker.DatabaseSchema:
    """Describe a file, which must be a database that has tables."""
    try:
        reply = _request(file, None, 60)
    except QueryError as error:
        raise UsageError(f"data.database: the tables of {file} cannot be listed ({brief(error)}).") from error
    require(reply["tables"], f"data.database: {file} has no tables that can be read.")
    return {"tables": reply["tables"], "unreadable": reply["unreadable"]}


def file_state(file: Path) -> tuple[tuple[int, int], ...]:
    """Return the sizes and times that change with a database's content, some of which may be in its WAL file."""
    state = []
    for ending in ("", "-wal"):
        with suppress(FileNotFoundError):
            stat = Path(f"{file.resolve()}{ending}").stat()
            state.append((stat.st_size, stat.st_mtime_ns))
    return tuple(state)

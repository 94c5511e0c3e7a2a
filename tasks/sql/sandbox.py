"""Run untrusted SQL on a SQLite file: reading only, and within limits on time, rows and size."""

import json
import subprocess
import sys
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue

from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.types import Json

from . import worker

Value = int | float | str | bytes | None
Row = tuple[Value, ...]
GRACE_SECONDS = 0.5  # for the worker to stop a query by itself, before it is killed


class QueryError(Exception):
    """A query that is wrong, refused or over a limit."""


@dataclass(frozen=True)
class Result:
    """What a query returned."""

    width: int
    rows: list[Row]
    reads: frozenset[tuple[str, str]]  # (table, column); the column is empty where only the rows are counted


class _Worker:
    """A process that runs `worker.py`, and ends with this object."""

    def __init__(self) -> None:
        command = [sys.executable, "-I", "-S", worker.__file__]
        pipe = subprocess.PIPE
        quiet = subprocess.DEVNULL
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=quiet, text=True)
        self.close = weakref.finalize(self, _end, self.process)
        self.send((__file__, None, 0), 60)  # so that starting up never counts against a query's time

    def send(self, request: tuple[str, str | None, float], seconds: float) -> str:
        """Return the reply to a file, a query and a time limit. The line is incomplete if the worker was killed."""
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        killer = threading.Timer(seconds, self.process.kill)
        killer.daemon = True
        killer.start()
        try:
            print(json.dumps(request), file=self.process.stdin, flush=True)
            return str(self.process.stdout.readline())
        finally:
            killer.cancel()


def _end(process: "subprocess.Popen[str]") -> None:
    process.kill()
    process.communicate()


_idle: SimpleQueue[_Worker] = SimpleQueue()


def _take_worker() -> _Worker:
    """Take an idle worker that is still alive, or else start one."""
    try:
        idle = _idle.get_nowait()
    except Empty:
        return _Worker()
    return idle if idle.process.poll() is None else _Worker()


def _request(file: Path, sql: str | None, seconds: float) -> Json:
    """Have a worker run a query, or without one list the tables."""
    taken = _take_worker()
    line = taken.send((str(file.resolve()), sql, seconds), seconds + GRACE_SECONDS)
    if not line.endswith("\n"):
        taken.close()
        raise QueryError("it is over the time limit")
    _idle.put(taken)
    reply: Json = json.loads(line)
    if "error" in reply:
        raise QueryError(reply["error"])
    return reply


def run(file: Path, sql: str, seconds: float) -> Result:
    """Run one reading statement. Anything else raises `QueryError`."""
    reply = _request(file, sql, seconds)
    # JSON has no bytes, so a blob arrives as a list that holds its hexadecimal digits.
    rows = [tuple(bytes.fromhex(cell[0]) if isinstance(cell, list) else cell for cell in row) for row in reply["rows"]]
    return Result(reply["width"], rows, frozenset(map(tuple, reply["reads"])))


def tables(file: Path) -> list[worker.TableSchema]:
    """List the tables of a file, which must be a database that has some."""
    try:
        found: list[worker.TableSchema] = _request(file, None, 60)["tables"]
    except QueryError as error:
        raise UsageError(f"data.database: {file} is not a SQLite database, or is damaged ({brief(error)}).") from error
    require(found, f"data.database: {file} has no tables.")
    return found

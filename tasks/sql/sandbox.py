"""Run untrusted SQL on a SQLite file: reading only, and within limits on time, rows and size."""

import json
import subprocess
import sys
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from litpolicy.errors import UsageError, brief, require

from . import worker

GRACE_SECONDS = 0.5  # for the worker to stop a query by itself, before it is killed


class QueryError(Exception):
    """A query that is wrong, refused or over a limit."""


@dataclass(frozen=True)
class Result:
    """What a query returned."""

    width: int
    rows: list[tuple[Any, ...]]
    reads: frozenset[tuple[str, str]]  # (table, column); the column is empty where only the rows are counted


class _Worker:
    def __init__(self) -> None:
        command = [sys.executable, "-I", "-S", worker.__file__]
        pipe = subprocess.PIPE
        quiet = subprocess.DEVNULL
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=quiet, text=True)
        self.close = weakref.finalize(self, _end, self.process)
        self.ask([__file__, None, 0], 60)  # so that starting up never counts against a query's time

    def ask(self, request: list[Any], seconds: float) -> str:
        """The reply, or an incomplete line if the worker had to be killed."""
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


def _ask(file: Path, sql: str | None, seconds: float) -> Any:
    try:
        helper = _idle.get_nowait()
    except Empty:
        helper = _Worker()
    if helper.process.poll() is not None:
        helper = _Worker()
    line = helper.ask([str(file.resolve()), sql, seconds], seconds + GRACE_SECONDS)
    if not line.endswith("\n"):
        helper.close()
        raise QueryError("it is over the time limit")
    _idle.put(helper)
    reply = json.loads(line)
    if "error" in reply:
        raise QueryError(reply["error"])
    return reply


def run(file: Path, sql: str, seconds: float) -> Result:
    """One reading statement's result. Anything else raises `QueryError`."""
    reply = _ask(file, sql, seconds)
    rows = [tuple(bytes.fromhex(v[0]) if isinstance(v, list) else v for v in row) for row in reply["rows"]]
    return Result(reply["width"], rows, frozenset(map(tuple, reply["reads"])))


def tables(file: Path) -> list[dict[str, Any]]:
    """The tables of a file that must be a database."""
    try:
        found: list[dict[str, Any]] = _ask(file, None, 60)["tables"]
    except QueryError as error:
        raise UsageError(f"data.database: {file} is not a SQLite database, or is damaged ({brief(error)}).") from error
    require(found, f"data.database: {file} has no tables.")
    return found

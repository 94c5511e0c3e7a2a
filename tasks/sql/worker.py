"""The process that runs untrusted SQL. It reads a JSON request from each line, and answers on one.

SQLite cannot be interrupted inside a single function call, and its memory limit holds for a whole process. So
queries run here, where they can be killed. This file is run as a script, and imports only the standard library.
"""

import json
import signal
import sqlite3
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import TypedDict

MAX_ROWS = 100_000
MAX_VALUE_BYTES = 1 << 20
MAX_RESULT_BYTES = 32 << 20
MAX_SQL_BYTES = 100_000
MAX_HEAP_BYTES = 512 << 20
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE, sqlite3.SQLITE_FUNCTION)
_REFUSED_FUNCTIONS = ("load_extension", "fts3_tokenizer")


class TableSchema(TypedDict):
    """A table or a view."""

    name: str
    definition: str
    columns: list[str]
    links: dict[str, str]  # column -> the table that it refers to


def connect(file: str) -> sqlite3.Connection:
    """Open a read-only connection that leaves no file behind."""
    # Unless it is called immutable, a database in WAL mode gets two more files even from a reader.
    in_use = any(Path(file + ending).exists() for ending in ("-wal", "-journal"))
    options = "mode=ro" if in_use else "mode=ro&immutable=1"
    connection = sqlite3.connect(f"{Path(file).as_uri()}?{options}", uri=True)
    connection.text_factory = lambda raw: raw.decode(errors="replace")
    for pragma in ("query_only=1", "trusted_schema=0", "temp_store=MEMORY", f"hard_heap_limit={MAX_HEAP_BYTES}"):
        connection.execute(f"PRAGMA {pragma}")
    if sys.version_info >= (3, 12):  # older data sets put strings in double quotes
        connection.setconfig(sqlite3.SQLITE_DBCONFIG_DQS_DML, True)
    return connection


def tables(connection: sqlite3.Connection) -> list[TableSchema]:
    """Describe each table and view."""
    listed = "SELECT name, sql FROM sqlite_master WHERE type IN ('table', 'view') AND substr(name, 1, 7) != 'sqlite_'"
    found: list[TableSchema] = []
    for name, definition in connection.execute(listed).fetchall():
        with suppress(sqlite3.OperationalError):  # a broken view, or a table that needs an extension
            columns = [row[0] for row in connection.execute("SELECT name FROM pragma_table_info(?)", [name])]
            links = dict(connection.execute('SELECT "from", "table" FROM pragma_foreign_key_list(?)', [name]))
            found.append({"name": name, "definition": definition, "columns": columns, "links": links})
    return found


def query(connection: sqlite3.Connection, sql: str, seconds: float) -> dict[str, object]:
    """Run one reading statement, and reply with its rows and the columns that it reads."""
    reads = set()
    deadline = time.monotonic() + seconds

    def authorise(action: int, first: str | None, second: str | None, *_: object) -> int:
        if action == sqlite3.SQLITE_READ:
            reads.add((str(first).lower(), str(second).lower()))
        refused = action not in _READING or (action == sqlite3.SQLITE_FUNCTION and second in _REFUSED_FUNCTIONS)
        return sqlite3.SQLITE_DENY if refused else sqlite3.SQLITE_OK

    with suppress(sqlite3.OperationalError):  # on first use these declare themselves, which would count as writing
        connection.execute("SELECT 1 FROM json_each('[]'), json_tree('[]')")
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
    connection.setlimit(sqlite3.SQLITE_LIMIT_SQL_LENGTH, MAX_SQL_BYTES)
    connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
    connection.set_authorizer(authorise)
    connection.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
    cursor = connection.execute(sql)
    if cursor.description is None:
        return {"error": "it is not a query"}
    rows = []
    size = 0
    for row in cursor:
        rows.append(row)
        size += sum(len(value) if isinstance(value, str | bytes) else 8 for value in row)
        if len(rows) > MAX_ROWS or size > MAX_RESULT_BYTES:
            return {"error": f"its result is over the limit of {MAX_ROWS:,} rows or {MAX_RESULT_BYTES >> 20} MiB"}
    return {"width": len(cursor.description), "rows": rows, "reads": sorted(reads)}


def serve() -> None:
    """Answer until the other side closes the pipe."""
    for name in ("SIGINT", "SIGTERM", "SIGUSR1"):  # sent to a whole job, whose last update still needs its rewards
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    reply: dict[str, object]
    for line in sys.stdin:
        file, sql, seconds = json.loads(line)
        try:
            with closing(connect(file)) as connection:
                reply = {"tables": tables(connection)} if sql is None else query(connection, sql, seconds)
        except (sqlite3.Error, sqlite3.Warning, ValueError, MemoryError) as error:
            reply = {"error": str(error).replace("interrupted", "it is over the time limit") or "out of memory"}
        print(json.dumps(reply, default=lambda blob: [blob.hex()]), flush=True)


if __name__ == "__main__":
    serve()

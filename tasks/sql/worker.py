"""The script of the `ProcessPool` that runs untrusted SQL.

SQLite cannot be interrupted inside a single function call, and its memory limit holds for a whole process. So
queries run here, where they can be killed. This file imports only the standard library.
"""

import re
import sqlite3
import sys
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import TypedDict

MAX_ROWS = 100_000
MAX_VALUE_BYTES = 1 << 20
MAX_RESULT_BYTES = 32 << 20
MAX_SQL_BYTES = 100_000
MAX_HEAP_BYTES = 512 << 20
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE)
_REFUSED_FUNCTIONS = ("load_extension", "fts3_tokenizer")
_READING_PRAGMAS = ("data_version", "page_size")  # full-text tables ask for these while they are searched
_WAL_VERSION = b"\x02"  # in byte 18 of a database's header


class TableSchema(TypedDict):
    """A table or a view."""

    name: str
    definition: str
    columns: list[str]
    links: dict[str, str]  # column -> the table that it refers to


class DatabaseSchema(TypedDict):
    """What a database holds."""

    tables: list[TableSchema]
    unreadable: list[str]  # broken views, and tables that need an extension


def connect(file: str) -> sqlite3.Connection:
    """Open a read-only connection that leaves no file behind. Once it is open, no writer can be in its way."""
    in_use = any(Path(file + ending).exists() for ending in ("-wal", "-journal"))
    with open(file, "rb") as stream:
        is_wal = stream.read(19)[18:] == _WAL_VERSION
    try:
        # Unless it is called immutable, a database in WAL mode gets two more files even from a reader.
        return _begin(file, immutable=is_wal and not in_use)
    except sqlite3.OperationalError as error:
        if in_use or not error.sqlite_errorname.startswith("SQLITE_IOERR"):
            raise
    return _begin(file, immutable=True)  # some clusters' file systems have no locks


def _begin(file: str, *, immutable: bool) -> sqlite3.Connection:
    """Start a reading transaction, without waiting for a lock."""
    connection = sqlite3.connect(f"{Path(file).as_uri()}?mode=ro&immutable={immutable:d}", timeout=0, uri=True)
    try:
        for pragma in ("query_only=1", "temp_store=MEMORY", f"hard_heap_limit={MAX_HEAP_BYTES}"):
            connection.execute(f"PRAGMA {pragma}")
        connection.execute("BEGIN")
        connection.execute("SELECT count(*) FROM sqlite_master").fetchall()
    except sqlite3.Error:
        connection.close()
        raise
    connection.text_factory = lambda raw: raw.decode(errors="replace")
    if sys.version_info >= (3, 12):  # older data sets put strings in double quotes
        connection.setconfig(sqlite3.SQLITE_DBCONFIG_DQS_DML, True)
    return connection


def schema(connection: sqlite3.Connection) -> DatabaseSchema:
    """Describe each table and view, with its generated columns but without a virtual table's hidden ones."""
    listed = "SELECT name, sql FROM sqlite_master WHERE type IN ('table', 'view') AND substr(name, 1, 7) != 'sqlite_'"
    visible = "SELECT name FROM pragma_table_xinfo(?) WHERE hidden != 1"
    shadows = _shadow_tables(connection)
    found: DatabaseSchema = {"tables": [], "unreadable": []}
    for name, definition in connection.execute(listed).fetchall():
        if name.lower() in shadows:
            continue
        try:
            columns = [row[0] for row in connection.execute(visible, [name])]
            links = dict(connection.execute('SELECT "from", "table" FROM pragma_foreign_key_list(?)', [name]))
        except sqlite3.OperationalError:
            found["unreadable"].append(name)
        else:
            found["tables"].append({"name": name, "definition": definition, "columns": columns, "links": links})
    return found


def _virtual_tables(connection: sqlite3.Connection) -> dict[str, str]:
    """Return the definition of each virtual table, such as a full-text index or an R-tree."""
    return dict(connection.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table' AND rootpage = 0"))


def _shadow_tables(connection: sqlite3.Connection) -> set[str]:
    """Name, in lower case, the tables in which virtual tables keep their data."""
    definitions = " ".join(_virtual_tables(connection).values())
    if not definitions:
        return set()
    # SQLite goes by the name alone, and so takes a user's `notes_content` for a shadow of the index `notes` on it.
    indexed = re.findall(r"""content\s*=\W*(\w+)""", definitions.lower())
    listed = connection.execute("PRAGMA table_list").fetchall()
    return {name.lower() for _, name, kind, *_ in listed if kind == "shadow"} - set(indexed)


def _declare_virtual_tables(connection: sqlite3.Connection) -> None:
    """Use each virtual table once. On first use it declares itself, which the authorizer would take for writing."""
    for name in ("json_each", "json_tree", *_virtual_tables(connection)):
        quoted = name.replace('"', '""')
        with suppress(sqlite3.OperationalError):  # its extension is missing, which a query on it will say
            connection.execute(f'SELECT 1 FROM "{quoted}" LIMIT 0')


def query(connection: sqlite3.Connection, sql: str, seconds: float) -> dict[str, object]:
    """Run one reading statement, and reply with its rows and the columns that it reads."""
    reads = set()
    deadline = time.monotonic() + seconds
    shadows = _shadow_tables(connection)

    def authorise(action: int, first: str | None, second: str | None, *_: object) -> int:
        if action == sqlite3.SQLITE_READ and str(first).lower() not in shadows:
            reads.add((str(first).lower(), str(second).lower()))
        return sqlite3.SQLITE_OK if _is_reading(action, first, second) else sqlite3.SQLITE_DENY

    _declare_virtual_tables(connection)
    connection.text_factory = lambda raw: raw.decode(errors="surrogateescape")  # texts that differ must stay different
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


def _is_reading(action: int, first: str | None, second: str | None) -> bool:
    if action == sqlite3.SQLITE_PRAGMA:
        return first in _READING_PRAGMAS and second is None
    if action == sqlite3.SQLITE_FUNCTION:
        return second not in _REFUSED_FUNCTIONS
    return action in _READING


def answer(file: str, sql: str | None, seconds: float) -> Mapping[str, object]:
    """Run a query, or without one describe the database. A `fault` is the file's, and an `error` the query's."""
    try:
        connection = connect(file)
    except (sqlite3.Error, OSError, ValueError) as error:
        return {"fault": getattr(error, "sqlite_errorname", ""), "reason": str(error)}
    try:
        with closing(connection):
            return schema(connection) if sql is None else query(connection, sql, seconds)
    except (sqlite3.Error, sqlite3.Warning, ValueError, MemoryError) as error:
        return {"error": str(error).replace("interrupted", "it is over the time limit") or "out of memory"}

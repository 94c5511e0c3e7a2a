"""The text-to-SQL prompt."""

import re
import sqlite3
from contextlib import closing
from typing import Literal

from litpolicy.runtime.types import Messages
from litpolicy.tasks.prompts import chat_prompt

from .worker import TableSchema

INSTRUCTION = "Answer the question with one SQLite query. Write only the query, with no explanation."
SchemaStyle = Literal["compact", "full"]
PLACEHOLDERS = {"compact": "{table}({column}, {column} -> {table it refers to})", "full": "{CREATE …}"}  # for a schema


def schema_text(tables: list[TableSchema], style: SchemaStyle) -> str:
    """Write one line for each table, as in `orders(id, customer_id -> customers)`, or else the CREATE statements."""
    if style == "full":
        return "\n".join(f"{table['definition']};" for table in tables)
    return "\n".join(_table_line(table) for table in tables)


def messages(instruction: str, schema: str, question: str, evidence: str = "") -> Messages:
    """Build a question's prompt. What is the same for every question comes first, where it is computed once."""
    request = f"SCHEMA:\n{schema}\n\nQUESTION: {question}"
    if evidence:
        request += f"\nEVIDENCE: {evidence}"
    return chat_prompt(instruction, request)


def _table_line(table: TableSchema) -> str:
    links = {column: f" -> {_identifier(target)}" for column, target in table["links"].items()}
    columns = ", ".join(_identifier(column) + links.get(column, "") for column in table["columns"])
    return f"{_identifier(table['name'])}({columns})"


def _identifier(name: str) -> str:
    """Quote a name unless it is a word that a query can use as it is."""
    if re.fullmatch(r"[^\W\d]\w*", name) and not _is_reserved(name):
        return name
    escaped = name.replace('"', '""')
    return f'"{escaped}"'


def _is_reserved(word: str) -> bool:
    """Ask SQLite whether it takes a word for something other than a name. Most keywords, such as `key`, are not."""
    table = f'WITH "{word}"("{word}") AS (SELECT 7)'
    with closing(sqlite3.connect(":memory:")) as connection:
        try:
            rows = connection.execute(f"{table} SELECT {word}, ({word}), {word}.{word} FROM {word}").fetchall()
        except sqlite3.OperationalError:
            return True
    return rows != [(7, 7, 7)]

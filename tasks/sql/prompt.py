"""The text-to-SQL prompt."""

import re
from typing import Any, Literal

INSTRUCTION = "Answer the question with one SQLite query. Write only the query, with no explanation."
SchemaStyle = Literal["compact", "full"]


def schema_text(tables: list[dict[str, Any]], style: SchemaStyle) -> str:
    """One line for each table, as in `orders(id, customer_id -> customers)`, or the CREATE statements."""
    if style == "full":
        return "\n".join(f"{table['definition']};" for table in tables)
    lines = []
    for table in tables:
        links = {column: f" -> {_name(target)}" for column, target in table["links"].items()}
        lines.append(f"{_name(table['name'])}({', '.join(_name(c) + links.get(c, '') for c in table['columns'])})")
    return "\n".join(lines)


def messages(instruction: str, schema: str, question: str, evidence: str = "") -> list[dict[str, Any]]:
    """What is the same for every question comes first, where it is computed once."""
    request = f"SCHEMA:\n{schema}\n\nQUESTION: {question}" + (f"\nEVIDENCE: {evidence}" if evidence else "")
    system = [{"role": "system", "content": instruction}] if instruction else []
    return [*system, {"role": "user", "content": request}]


def _name(name: str) -> str:
    return name if re.fullmatch(r"[^\W\d]\w*", name) else '"{}"'.format(name.replace('"', '""'))

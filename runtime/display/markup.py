"""Put untrusted text into Markdown so that it stays text."""

import re
from collections.abc import Iterable, Sequence


def code(text: str) -> str:
    """Format text as inline code on one line."""
    fence = _fence(text, 1)
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"


def block(text: str, language: str = "text") -> str:
    """Format text as a fenced block that nothing in the text can close."""
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format a table of cells that are already Markdown."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])

"""The one exception type for a user's mistake."""

from collections.abc import Iterable


class UsageError(ValueError):
    """A mistake in the config or the data. The command line prints it and exits with status 2."""


def require(condition: object, message: str) -> None:
    """Raise `UsageError` unless the condition holds."""
    if not condition:
        raise UsageError(message)


def listing(names: Iterable[object], limit: int = 25) -> str:
    """Names for a message, cut short so that the message stays one line."""
    items = [brief(name, 40) for name in names]
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more


def brief(value: object, limit: int = 200) -> str:
    """Foreign text (a cell, a library's error) as one short printable line."""
    text = " ".join(str(value)[: limit * 4].split())
    text = "".join(character if character.isprintable() else "?" for character in text)
    return text if len(text) <= limit else text[: limit - 1] + "…"

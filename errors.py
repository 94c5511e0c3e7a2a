"""The ways in which a command ends early: a user's mistake, a failure that needs no traceback, and a signal."""

import re
from collections.abc import Iterable

_LONGEST_URL = 4000
# What follows each pattern's first group is hidden.
_CREDENTIALS = [
    re.compile(pattern)
    for pattern in (
        r"(:\\?/\\?/)(?:[^\s\"/:]{0,500}:(?!\d+/)[^\s\"]{0,500}|[^\s\"/?]{1,1000})(?=@)",  # a user and a password
        r"((?<![^\s\"'(=]))[\w.-]{1,100}:[^\s\"/:@]{1,500}(?=@[\w-]+[.:/])",  # the same, without a scheme
        r"(:\\?/\\?/[^\s\"?#]{1,2000}[?#])[^\s\"]*[^\s\"'.,;:)\]}>]",  # a query or a fragment
        r"([\w/]\?)[\w.%-]{1,100}=[^\s\"]*[^\s\"'.,;:)\]}>]",  # the query of a bare path, as `requests` reports it
        r"(\bBearer )[\w.~+/=-]{8,}",
        r"(\b)hf_[A-Za-z0-9]{30,}",
    )
]


class UsageError(ValueError):
    """A mistake in the config or the data. The command line prints it and exits with status 2."""

    def __str__(self) -> str:
        return without_credentials(super().__str__())


class RunError(Exception):
    """A failure that its message explains in full, such as that of another process."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class Stopped(SystemExit):
    """The exit that a signal asks for. `together` says that all the run's processes have agreed on it."""

    def __init__(self, signal_number: int, *, together: bool = False) -> None:
        super().__init__(128 + signal_number)
        self.together = together


def stop_status(error: BaseException | None) -> int | None:
    """Find the exit status of a signal behind an error. Libraries wrap whatever passes through them."""
    seen: list[BaseException] = []
    while error is not None and error not in seen:  # a chain can be a ring
        seen.append(error)
        if isinstance(error, Stopped):
            return int(error.code or 0)
        if isinstance(error, KeyboardInterrupt):
            return 130
        error = None if summary_of(error) else error.__cause__ or error.__context__
    return None


def summarise(error: Exception, summary: str) -> None:
    """Give someone else's exception the line that the command line prints in place of its traceback."""
    vars(error)["litpolicy_summary"] = summary


def summary_of(error: BaseException) -> str | None:
    """Return the line to print in place of an error's traceback, if it has one."""
    return str(error) if isinstance(error, RunError) else vars(error).get("litpolicy_summary")


def mark_as_between_updates(error: Exception) -> Exception:
    """Note that an error stops all processes at once and between two updates, so that a checkpoint is sound."""
    vars(error)["litpolicy_between_updates"] = True
    return error


def is_between_updates(error: BaseException) -> bool:
    """Whether an error has that mark, or explains one that has."""
    return any("litpolicy_between_updates" in vars(one) for one in (error, error.__cause__) if one is not None)


def require(condition: object, message: str) -> None:
    """Raise `UsageError` unless the condition holds."""
    if not condition:
        raise UsageError(message)


def listing(names: Iterable[object], limit: int = 25) -> str:
    """Join names for a message, cut short so that the message stays one line."""
    items = [brief(name, 40) for name in names]
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more


def brief(value: object, limit: int = 200) -> str:
    """Turn foreign text, such as a cell or a library's error, into one short printable line without credentials."""
    text = " ".join(without_credentials(str(value)[: limit * 4 + _LONGEST_URL])[: limit * 4].split())
    text = "".join(character if character.isprintable() else "?" for character in text)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def without_credentials(text: str) -> str:
    """Hide the user, the password and the query of every URL in a text, and any bearer or Hub token."""
    for pattern in _CREDENTIALS:
        text = pattern.sub(r"\1…", text)
    return text

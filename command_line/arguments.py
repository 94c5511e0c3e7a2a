"""Prepare the command line's arguments for the parser."""

from collections.abc import Collection, Iterator
from pathlib import Path

from litpolicy.errors import require
from litpolicy.runtime.types import Json

from .configs import find_config, read_config
from .usage import HELP_ALL

NEEDS_NO_CONFIG = ("--model", "--data.help", "-h", "--help", "--print")


def prepare(arguments: list[str], commands: Collection[str]) -> tuple[list[str], dict[Path, Json]]:
    """Replace each config among the arguments by its text. Also returns the config files with their content."""
    prepared = []
    configs = {}
    for flag, value in _pairs(arguments):
        if value is None:
            prepared.append("--help" if flag == HELP_ALL else flag)
        elif flag in ("--config", "-c"):
            file = find_config(value)
            text, configs[file] = read_config(file, value)
            prepared += [flag, text]
        else:  # switching class keeps what both classes have, such as batch_size
            prepared += [f"{flag}:keep", value]
    if prepared and prepared[0] in commands and not configs:
        is_complete = any(argument.startswith(NEEDS_NO_CONFIG) for argument in prepared)
        example = "iql.yaml" if prepared[0] in ("preview", "fit") else "RUN/config.yaml"
        require(is_complete, f"Name a config, as in: {prepared[0]} --config {example}. See --help.")
    return prepared, configs


def _pairs(arguments: list[str]) -> Iterator[tuple[str, str | None]]:
    """Pair the flags that name a config or a class with their values. Every other argument stands alone."""
    rest = iter(arguments)
    for argument in rest:
        flag, equals, value = argument.partition("=")
        if flag in ("--config", "-c", "--model", "--data"):
            yield flag, value if equals else next(rest, None)
        else:
            yield argument, None

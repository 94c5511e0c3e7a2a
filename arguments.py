"""The command line's arguments and config files: where they are found, and what a mistake in them says."""

import difflib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import yaml
from lightning.pytorch.cli import LightningArgumentParser

from . import datamodules, lightning_modules  # short class names resolve only once imported
from .errors import UsageError, brief, listing, require
from .formats import check_version

SHIPPED = Path(__file__).parent / "configs"
MAX_CONFIG_BYTES = 1 << 20


def prepare(arguments: list[str]) -> tuple[list[str], list[Path]]:
    """The arguments with shipped configs looked up, and the config files among them."""
    prepared, configs = [], []
    for flag, value in _pairs(arguments):
        if flag in ("--config", "-c") and value is not None:
            configs.append(_find_config(value))
            value = str(configs[-1])
        elif flag in ("--model", "--data") and value is not None:
            flag += ":keep"  # switching class keeps what both classes have, such as batch_size
        prepared += [flag] if value is None else [flag, value]
    return prepared, configs


def _pairs(arguments: list[str]) -> Iterator[tuple[str, str | None]]:
    rest = iter(arguments)
    for argument in rest:
        flag, equals, value = argument.partition("=")
        if flag in ("--config", "-c", "--model", "--data"):
            yield flag, value if equals else next(rest, None)
        else:
            yield argument, None


def _find_config(name: str) -> Path:
    candidates = [Path(name).expanduser(), SHIPPED / name]
    file = next((candidate for candidate in candidates if candidate.is_file()), None)
    if file is None:
        shipped = listing(sorted(config.name for config in SHIPPED.glob("*.yaml")))
        raise UsageError(f"The config {name} does not exist. The shipped ones are: {shipped}.")
    require(file.stat().st_size <= MAX_CONFIG_BYTES, f"{name} is over the limit of 1 MiB for a config.")
    try:
        content = yaml.safe_load(file.read_text("utf-8"))
    except UnicodeDecodeError as error:
        raise UsageError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{name} is not valid YAML: {brief(error)}") from error
    require(isinstance(content, dict), f"{name} must hold keys such as model, data and trainer.")
    empty = [
        key
        for key in ("model", "data", "trainer", "early_stopping", "checkpoints", "export")
        if content.get(key, {}) is None
    ]
    require(not empty, f"{name}: {listing(empty)} has nothing under it. Remove that line, or indent its keys.")
    check_version("config", content.get("format_version", 1), name)
    return file


class Parser(LightningArgumentParser):
    """Turns the parser's pages of usage into the short error."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Name the key, and the nearest one that exists. An inner parser's message passes through here again."""
        keys = re.findall(r'(?:[Kk]ey "|^ *- (?=[\w.]+: (?:Expected|Does not)))([\w.]+)', message, re.MULTILINE)
        unknown = re.search(
            r"(?:Option|option|Key|key) '([^']+)' is not|not accept [\w ]+ '([^']+)'|Unknown key (\S+)\.(?: |$)"
            r"|nrecognized arguments: -*([^\s=]+)",
            message,
        )
        if unknown:
            key = ".".join([*keys, next(filter(None, unknown.groups()))]).replace("init_args.", "")
            nearest = difflib.get_close_matches(key, self._known_keys(), 1, 0.7)
            hint = f"Did you mean {nearest[0]}?" if nearest and nearest[0] != key else "See --help for the keys."
            raise UsageError(f"Unknown key {key}. {hint}")
        if name := re.search(r"Expected a dot import path string: (\S+)", message):
            message = f"there is no class {name[1]}. See --help for the classes."
        elif reasons := re.findall(
            r"^ *- (?:[\w.]+: (?=Expected))?(?!Expected a <class 'NoneType'>)(.*)", message, re.MULTILINE
        ):
            given = re.search(r"Given value: (.{1,40})$", message)
            message = " or ".join(reasons) + (f". Got value: {given[1]}" if given and "Got" not in message else "")
        message = re.sub(r"<class '(\w+)'>", r"\1", re.sub(r'Parser key "[\w.]+":', "", message))
        raise UsageError(brief(f"{'.'.join(keys)}: {message}" if keys else message, 300))

    def _known_keys(self) -> list[str]:
        parsers: list[Any] = [self]
        for action in self._actions:
            parsers += action.choices.values() if isinstance(action.choices, dict) else []
        keys = [action.dest for parser in parsers for action in parser._actions]
        for section, package in (("model", lightning_modules), ("data", datamodules)):
            for name in package.__all__:
                for cls in getattr(getattr(package, name), "__mro__", ()):
                    keys += [f"{section}.{key}" for key in inspect.signature(cls.__init__).parameters]
        return keys

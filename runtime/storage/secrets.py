"""What is stored of the arguments of a user's classes.

No list of names can tell which of them are secret. So their text is stored in `config.yaml` alone, and every other file
has `HIDDEN` in its place. A class is never made with that placeholder.
"""

import inspect
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import PurePath
from typing import TypeVar, cast

from litpolicy.errors import require, without_credentials
from litpolicy.runtime.types import Json

from .redaction import HIDDEN, remember_texts

T = TypeVar("T")

NULLED = "nulled"  # the key of config.yaml that lists the secrets which it holds as null
_SECRET = re.compile(r"(^|_)(api_?key|password|secret)$|^((hf|hub|auth|use_auth|access|api)_)?token$", re.IGNORECASE)
_VARIABLE = re.compile(r"\$\{env:([^{}]*)\}")


# config.yaml


def without_secrets(config: Json) -> Json:
    """Return a config as `config.yaml` stores it: keys such as a logger's `api_key` are null, and are listed."""
    nulled = [place for place, value in secret_keys(config) if value is not None and not _VARIABLE.search(str(value))]
    stored = _changed(config, "", lambda place, value: None if place in nulled else value)
    return stored | {NULLED: nulled} if nulled else stored


def with_gaps_marked(stored: Json) -> Json:
    """Return a stored config with `HIDDEN` for each secret that is still null, so that nothing takes it for unset."""
    nulled = stored.get(NULLED) or ()
    config = {key: value for key, value in stored.items() if key != NULLED}
    return _changed(config, "", lambda place, value: HIDDEN if value is None and place in nulled else value)


def secret_keys(config: Json) -> Iterator[tuple[str, object]]:
    """Yield the place and the value of each key whose name says that it is a secret."""
    for place, value in _leaves(config, ""):
        name = re.sub(r"(\.\d+)+$", "", place).rpartition(".")[2]
        is_a_field = ".json_schema." in place  # of an answer, which may well include a password
        if _SECRET.search(name) and not is_a_field and not isinstance(value, bool):
            yield place, value


# Every other file


def public(value: T) -> T:
    """Return settings with the text arguments of each class within them hidden, and URLs without credentials."""
    if isinstance(value, dict) and "class_path" in value:
        return cast(T, {key: _hidden(item) if isinstance(item, dict) else public(item) for key, item in value.items()})
    if isinstance(value, dict):
        return cast(T, {key: public(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return cast(T, [public(item) for item in value])
    if isinstance(value, str | PurePath) and "://" in str(value):
        return cast(T, without_credentials(str(value)))
    return value


def public_arguments(arguments: Json, known: Collection[str]) -> Json:
    """Do that for an algorithm's or a DataModule's arguments. Those that are not `known` are a subclass's own."""
    return {
        key: public(_plain(value)) if key in known else _hidden_value(key, value) for key, value in arguments.items()
    }


def public_config(config: Json, known: Collection[str]) -> Json:
    """Do that for a whole config, or for the arguments that a report from Python has in its place."""
    shown = public(config)
    for section in {"model", "data"} & config.keys():
        content = config[section]
        if "class_path" in content:
            shown[section] = content | {"init_args": public_arguments(content.get("init_args", {}), known)}
        else:
            shown[section] = public_arguments(content, known)
    return shown


def known_keys(*kinds: type) -> set[str]:
    """List the keys that classes have from litpolicy, and not from a user's subclass."""
    ours = [base for kind in kinds for base in kind.__mro__ if base.__module__.startswith("litpolicy.")]
    return {key for base in ours for key in inspect.signature(vars(base).get("__init__", lambda: None)).parameters}


def _hidden(arguments: Json) -> Json:
    return {key: _hidden_value(key, value) for key, value in arguments.items()}


def _hidden_value(name: str, value: object) -> object:
    """Keep numbers, flags and a bare `${env:NAME}`. A mapping goes as a whole, since its keys are text too."""
    if isinstance(value, str):
        return value if _VARIABLE.fullmatch(value) else HIDDEN
    if isinstance(value, list | tuple):
        return [_hidden_value(name, item) for item in value]
    if value is None or isinstance(value, bool) or (isinstance(value, dict) and not value):
        return value
    return value if isinstance(value, int | float) and not _SECRET.search(str(name)) else HIDDEN


def _plain(value: object) -> object:
    """Replace code by its name. A subclass that calls `save_hyperparameters` would have it stored whole."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    is_code = callable(value) or (hasattr(value, "__dict__") and not isinstance(value, PurePath))
    return name_of(value) if is_code else value


def name_of(code: object) -> str:
    """Name a function, a class, or the class of an instance."""
    named = code if hasattr(code, "__qualname__") else type(code)
    return f"{named.__module__}.{cast(type, named).__qualname__}"


# Making a class


def usable(key: str, arguments: T) -> T:
    """Return a class's arguments with each `${env:NAME}` read, and remember their text so that it can be redacted."""
    require_whole(key, arguments)

    def read(found: re.Match[str]) -> str:
        require(os.environ.get(found[1]), f"{key}: the environment variable {found[1]} is not set, or is empty.")
        remember_texts(os.environ[found[1]], "secret")
        return os.environ[found[1]]

    filled = _changed(arguments, "", lambda _, value: _VARIABLE.sub(read, value) if isinstance(value, str) else value)
    remember_texts(filled)
    return filled


def require_whole(key: str, arguments: object) -> None:
    """Refuse arguments from a stored file that has left some of them out."""
    for place, value in _leaves(arguments, ""):
        require(
            not (isinstance(value, str) and value == HIDDEN),
            f"{key}: {place} was not stored, since it may be a secret. Give it again: in a run's config.yaml, write "
            "${env:NAME} in place of its null, and set that variable.",
        )


def _leaves(value: object, place: str) -> Iterator[tuple[str, object]]:
    """Yield each value within lists and dicts, with its place, such as `rewards.0.init_args.url`."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{place}.{key}".lstrip("."))
    else:
        yield place, value


def _changed(value: T, place: str, change: Callable[[str, object], object]) -> T:
    """Change each of those values. A list or a dict in which nothing changes stays the same object."""
    if not isinstance(value, dict | list):
        return cast(T, change(place, value))
    old = value if isinstance(value, dict) else dict(enumerate(value))
    new = {key: _changed(item, f"{place}.{key}".lstrip("."), change) for key, item in old.items()}
    if all(new[key] is item for key, item in old.items()):
        return value
    return cast(T, new if isinstance(value, dict) else list(new.values()))

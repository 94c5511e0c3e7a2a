"""The one place that reaches into the private parts of jsonargparse, and of the argparse beneath it."""

from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Union, get_args, get_origin

from jsonargparse import Namespace, _typehints


def keys_of(parser: ArgumentParser) -> list[str]:
    """List the keys that a parser and its subcommands take."""
    keys = []
    for action in parser._actions:
        keys.append(action.dest)
        if isinstance(action.choices, dict):
            keys += [key for command in action.choices.values() for key in keys_of(command)]
    return keys


def prefer_whole_numbers(parser: ArgumentParser) -> None:
    """Have each key that takes an int or a float try the int first: to the Trainer, 1 is one batch and 1.0 is all.

    The parser takes the first type of a union that fits, and typing's cache lets earlier imports decide the order.
    """
    for action in parser._actions:
        hint = getattr(action, "_typehint", None)
        if get_origin(hint) is Union and {int, float} <= set(get_args(hint)):
            kinds = sorted(get_args(hint), key=lambda kind: kind is not int)
            vars(action)["_typehint"] = Union[tuple(kinds)]  # noqa: UP007


@contextmanager
def leaving_entries_alone() -> Iterator[None]:
    """Keep the parser from importing the `class_path` of a reward, a tool or an environment when it merges settings.

    Such an entry is a plain dict, and may name its class as file.py:Name. The parser's own classes are namespaces.
    """
    action = _typehints.ActionTypeHint
    name = "discard_prior_init_args_in_config"
    original = vars(action).get(name)
    if original is None:
        yield
        return

    def without_dicts(parser: object, earlier: object, later: object) -> None:
        if isinstance(earlier, Namespace):
            kept = {key: value for key, value in vars(earlier).items() if not isinstance(value, dict)}
            earlier = Namespace(**kept)
        original(parser, earlier, later)

    setattr(action, name, staticmethod(without_dicts))
    try:
        yield
    finally:
        setattr(action, name, original)

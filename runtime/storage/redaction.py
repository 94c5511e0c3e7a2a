"""Keep the text that a user's code was given out of whatever that code says.

A reward, a tool or an environment may repeat its key in an exception or in a result, and those are written to a run's
files. So the texts that it was given are remembered for the rest of the process, and are replaced on their way out.
"""

import inspect
import json
import os
import re
from collections.abc import Iterator
from functools import partial
from typing import TypeVar, cast
from urllib.parse import quote, unquote

from litpolicy.errors import without_credentials

T = TypeVar("T")

HIDDEN = "<hidden>"
SHORTEST_SECRET = 4  # hiding anything shorter would garble ordinary text
SHORTEST_KEY = 6
SHORTEST_MESSAGE = 8
MOST_ITEMS = 32  # an object's larger collections are its data, not its settings
DEEPEST = 4
_SUGGESTS_A_SECRET = re.compile(r"key$|token$|secret|passw|passphrase|credential|auth(?!or\b)|cookie", re.IGNORECASE)
_PIECE = re.compile(r"\w[\w.+~%-]*\w")
_ORDINARY = re.compile(r"[A-Z]?[a-z]{1,15}(_[a-z]{1,15})?|[A-Z]{1,9}|[\d.]{1,11}")  # a word, a column or a number

_keys: set[str] = set()  # hidden wherever they appear
_texts: set[str] = set()  # hidden only in messages, since an environment may be meant to show them to the model


def remember_texts(value: object, name: str = "") -> None:
    """Remember the texts within some arguments, or within an object that was made with them."""
    for label, text in _texts_within(value, name, DEEPEST):
        if os.path.exists(text):  # messages must still name their files
            continue
        pieces = [piece for piece in _PIECE.findall(text) if not _ORDINARY.fullmatch(piece)]
        _keys.update(_spellings(pieces, SHORTEST_KEY))
        in_urls = re.findall(r"://[^\s/:]*:([^\s/]+)@", text)
        in_urls += [found for key, found in re.findall(r"[?&](\w+)=([^\s&#]+)", text) if _SUGGESTS_A_SECRET.search(key)]
        _keys.update(_spellings(in_urls, SHORTEST_SECRET))
        if _SUGGESTS_A_SECRET.search(label):
            whole = [text, *text.split()[-1:]]  # a header's scheme comes first
            _texts.update(_spellings(whole, SHORTEST_SECRET))
            _keys.update(_spellings([part for part in whole if not re.fullmatch("[a-z_]*", part)], SHORTEST_MESSAGE))
        _texts.update(_spellings([text], SHORTEST_MESSAGE))


def remember_environment() -> None:
    """Remember the environment's variables that look like keys, which a user's code may read by itself."""
    for name, text in os.environ.items():
        if _SUGGESTS_A_SECRET.search(name) and len(text) >= SHORTEST_MESSAGE:
            remember_texts(text, name)


def redacted(value: T) -> T:
    """Return text, or lists and dicts of text, without the remembered keys."""
    if isinstance(value, str):
        return cast(T, _without(value, _keys))
    if isinstance(value, dict):
        return cast(T, {key: redacted(item) for key, item in value.items()})
    if isinstance(value, list):
        return cast(T, [redacted(item) for item in value])
    return value


def redacted_message(message: object) -> str:
    """Return what an exception of a user's code says, without any text that the code was given, or any credentials."""
    return without_credentials(_without(str(message), _keys | _texts))


def _without(text: str, hidden: set[str]) -> str:
    for found in sorted((found for found in tuple(hidden) if found in text), key=lambda found: (-len(found), found)):
        text = text.replace(found, HIDDEN)
    return text


def _spellings(texts: list[str], shortest: int) -> set[str]:
    """List texts as they are, and as a URL, `repr` and JSON write them."""
    forms = (str, unquote, partial(quote, safe="", errors="replace"), lambda text: repr(text)[1:-1])
    found = {form(text) for text in texts for form in forms} | {json.dumps(text)[1:-1] for text in texts}
    return {text for text in found if len(text) >= shortest and text not in HIDDEN}


def _texts_within(value: object, name: str, depth: int) -> Iterator[tuple[str, str]]:
    """Yield each text with the name that it goes by. Only steps into an object's parts count against the depth."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, dict | list | tuple | set):
        if depth < DEEPEST and len(value) > MOST_ITEMS:
            return
        items = value.items() if isinstance(value, dict) else ((name, item) for item in value)
        for key, item in items if depth else ():
            if isinstance(value, dict) and depth == DEEPEST and re.search(r"\d{3}", str(key)):  # a key may be one too
                yield "", str(key)
            yield from _texts_within(item, str(key), depth if depth == DEEPEST else depth - 1)
    elif depth:
        for key, item in _parts_of(value).items():
            yield from _texts_within(item, str(key), depth - 1)


def _parts_of(value: object) -> dict[str, object]:
    """Return what an object from Python may have been given: its attributes, or what a function has bound."""
    if isinstance(value, partial):
        return {"args": value.args, **value.keywords, "func": value.func}
    if inspect.ismethod(value):
        return _parts_of(value.__self__)
    if inspect.isfunction(value):
        try:
            bound = inspect.getclosurevars(value)
        except ValueError:  # a variable of its closure has no value yet
            return {}
        literals = value.__code__.co_consts if value.__name__ == "<lambda>" else ()  # as in `lambda: Shop(key="…")`
        defaults = {"defaults": value.__defaults__, **(value.__kwdefaults__ or {}), "literals": literals}
        variables: dict[str, object] = {name: item for name, item in bound.globals.items() if isinstance(item, str)}
        variables.update(bound.nonlocals)
        return {name: item for name, item in variables.items() if not _is_a_sentence(name, item)} | defaults
    if inspect.isclass(value) or inspect.ismodule(value):
        return {}
    if type(value).__module__.startswith(("litpolicy.", "transformers", "torch")):
        return {}
    return dict(getattr(value, "__dict__", {}))


def _is_a_sentence(name: str, value: object) -> bool:
    """Whether a function's variable holds plain words, such as the message of an error that the model is to read."""
    if not isinstance(value, str) or _SUGGESTS_A_SECRET.search(name):
        return False
    return " " in value and all(map(_ORDINARY.fullmatch, _PIECE.findall(value)))

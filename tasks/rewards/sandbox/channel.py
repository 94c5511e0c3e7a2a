"""Calls between the tests' process and the answer's. Only data crosses, so each side compares by its own rules."""

import builtins
import json
import os
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

PASSED, FAILED, UNTESTED = 40, 41, 42  # the exit statuses of the tests' process
MAX_MESSAGE_BYTES = 16 << 20
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}


def fail() -> NoReturn:
    """End this process in a way that no test can catch."""
    os._exit(FAILED)


class RemoteObject:
    """Stands for an object of the other process that is not data. It equals nothing but itself."""

    def __init__(self, channel: "CallChannel", number: int) -> None:
        vars(self).update(_channel=channel, _number=number)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            result, after = self._channel.ask("call", self, arguments, keywords)
        except StopIteration as error:  # which would end a test's `map` early, as if all its cases had passed
            raise RuntimeError("The call raised StopIteration") from error
        for mine, changed in zip((*arguments, *keywords.values()), after, strict=True):
            if type(mine) is type(changed) and type(mine) in (list, dict, set) and mine != changed:
                mine.clear()
                (mine.extend if isinstance(mine, list) else mine.update)(changed)
        return result

    def __getattr__(self, name: str) -> Any:
        return self._channel.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._channel.ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._channel.ask("getitem", self, key)

    def __iter__(self) -> Any:
        return self._channel.ask("iter", self)

    def __next__(self) -> Any:
        return self._channel.ask("next", self)

    def __len__(self) -> int:
        return int(self._channel.ask("len", self))

    def __bool__(self) -> bool:
        return bool(self._channel.ask("bool", self))


def call(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, list[Any]]:
    """Call a function. Return its result, and those arguments that it may have changed in place."""
    result = function(*arguments, **keywords)
    return result, [one if isinstance(one, list | dict | set) else None for one in (*arguments, *keywords.values())]


class CallChannel:
    """One end of a pair of pipes. The other end may ask it for the given operations, and for no others."""

    def __init__(self, reading: int, writing: int, operations: Mapping[str, Callable[..., Any]]) -> None:
        self._reader, self._writer = os.fdopen(reading, "rb"), os.fdopen(writing, "wb")
        self._operations = operations
        self._own: dict[int, object] = {}
        self._remote: dict[int, RemoteObject] = {}

    def ask(self, operation: str, *arguments: Any) -> Any:
        """Have the other process do something, and return its result or raise its error."""
        self._send(operation, arguments)
        return self.serve()

    def serve(self) -> Any:
        """Do what the other process asks, until it sends a result or an error."""
        while True:
            kind, content = self._receive()
            if kind == "result":
                return content
            if kind == "error":
                raise content
            try:
                result = self._operations[kind](*content)
            except Exception as error:
                name = next(base.__name__ for base in type(error).__mro__ if base.__module__ == "builtins")
                self._send("error", (name, str(error)))
            else:
                self._send("result", result)

    def _send(self, kind: str, content: Any) -> None:
        try:
            self._writer.write(json.dumps([kind, self._encoded(content)]).encode() + b"\n")
            self._writer.flush()
        except Exception:
            fail()

    def _receive(self) -> tuple[str, Any]:
        """Read a message. If the other process has ended or talks nonsense, the answer has failed."""
        try:
            kind, encoded = json.loads(self._reader.readline(MAX_MESSAGE_BYTES))
            content = self._decoded(encoded)
            if kind == "error":
                return kind, _built_in_error(*content)
            if kind == "result" or kind in self._operations:
                return kind, content
        except Exception:
            fail()
        fail()

    def _encoded(self, value: Any) -> Any:
        """Turn a value into JSON. A subclass of a type of data travels as that type, without its methods."""
        if value is None or isinstance(value, bool | float | str):
            return value
        if isinstance(value, int):
            return value if value.bit_length() < 64 else ["int", hex(value)]
        if isinstance(value, RemoteObject):
            return ["yours", value._number]
        if isinstance(value, dict):
            return ["dict", [[self._encoded(key), self._encoded(item)] for key, item in value.items()]]
        if isinstance(value, bytes | bytearray):
            return ["bytes", value.hex()]
        if isinstance(value, complex):
            return ["complex", [value.real, value.imag]]
        if isinstance(value, range):
            return ["range", [value.start, value.stop, value.step]]
        for name, kind in _COLLECTIONS.items():
            if isinstance(value, kind):
                return [name, [self._encoded(item) for item in value]]
        if (type(value).__module__, type(value).__name__) in (("decimal", "Decimal"), ("fractions", "Fraction")):
            return [type(value).__name__, str(value)]
        self._own[id(value)] = value
        return ["mine", id(value)]

    def _decoded(self, encoded: Any) -> Any:
        match encoded:
            case None | bool() | int() | float() | str():
                return encoded
            case ["int", digits]:
                return int(digits, 16)
            case ["yours", number]:
                return self._own[number]
            case ["mine", int(number)]:
                return self._remote.setdefault(number, RemoteObject(self, number))
            case ["dict", pairs]:
                return {self._decoded(key): self._decoded(item) for key, item in pairs}
            case ["bytes", digits]:
                return bytes.fromhex(digits)
            case ["complex", parts]:
                return complex(*parts)
            case ["range", parts]:
                return range(*parts)
            case ["Decimal", str(text)]:
                from decimal import Decimal

                return Decimal(text)
            case ["Fraction", str(text)]:
                from fractions import Fraction

                return Fraction(text)
        name, items = encoded
        return _COLLECTIONS[name](map(self._decoded, items))


def _built_in_error(name: str, message: str) -> Exception:
    """Make the named error, or the nearest one that a message is enough for. It is never an exit."""
    for kind in getattr(builtins, name).__mro__:
        if issubclass(kind, Exception) and not kind.__name__.startswith("Unicode") and "Group" not in kind.__name__:
            error: Exception = kind(message)
            return error
    fail()

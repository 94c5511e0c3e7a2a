"""Defaults that depend on the kind of data, which an algorithm meets only after it has been made."""

from typing import TypeVar

from litpolicy.runtime.types import Json

Value = TypeVar("Value")


class DataDefaults:
    """The settings that were left unset. Until the data is known, each has its value for logs."""

    def __init__(self) -> None:
        self._unset: dict[str, tuple[object, object]] = {}

    def choose(self, key: str, given: Value | None, *, logs: Value, markets: Value) -> Value:
        """Return the given value of the attribute `key`, or else its default for logs."""
        if given is not None:
            return given
        self._unset[key] = logs, markets
        return logs

    def settle(self, current: Json, *, for_markets: bool) -> Json:
        """Return the value of each unset setting, once. One that has been changed in the meantime stays as it is."""
        unset, self._unset = self._unset, {}
        return {
            key: markets if for_markets and current[key] == logs else current[key]
            for key, (logs, markets) in unset.items()
        }

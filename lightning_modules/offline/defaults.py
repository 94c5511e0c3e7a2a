"""Defaults that depend on the kind of data, which an algorithm meets only after it has been made."""

from typing import TypeVar

from litpolicy.data.decisions import DataKind
from litpolicy.runtime.types import Json

Value = TypeVar("Value")


class DataDefaults:
    """The settings that were left unset. Until the data is known, each has its value for logs.

    Attributes:
        unset: Their keys.
    """

    def __init__(self) -> None:
        self.unset: set[str] = set()
        self._unsettled: dict[str, dict[DataKind, object]] = {}

    def choose(self, key: str, given: Value | None, *, logs: Value, markets: Value, positions: Value) -> Value:
        """Return the given value of the attribute `key`, or else its default for logs."""
        if given is not None:
            return given
        self.unset.add(key)
        self._unsettled[key] = {"logs": logs, "markets": markets, "positions": positions}
        return logs

    def settle(self, current: Json, kind: DataKind) -> Json:
        """Return the value of each unset setting, once. One that has been changed in the meantime stays as it is."""
        unsettled, self._unsettled = self._unsettled, {}
        return {
            key: defaults[kind] if current[key] == defaults["logs"] else current[key]
            for key, defaults in unsettled.items()
        }

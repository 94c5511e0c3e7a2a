"""End a refusal with the columns that a source has, and with flags that have been tried on its first rows."""

import json
import shlex
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from litpolicy.data.readers.files import column_key
from litpolicy.data.text.layouts.dotted import ABSENT, Fields, column_name, fields_of, follow
from litpolicy.data.text.layouts.shapes import ROLES, SHAPES
from litpolicy.data.text.pairs.ratings import PAIR_ROLES
from litpolicy.data.text.pairs.winners import WinnerValue, numbered_sides, values_advice
from litpolicy.data.text.sources import PlacedRow
from litpolicy.data.text.stored import Reading
from litpolicy.errors import UsageError, brief, listing
from litpolicy.runtime.types import Json

from .guessing import Guess, guesses

ROWS_TRIED = 200
CHARACTERS_TRIED = 1 << 21
GUESSES_TRIED = 8


def first_rows(rows: Iterable[PlacedRow]) -> list[Json]:
    """Take a source's first rows, up to a bad one."""
    taken = []
    size = 0
    with suppress(UsageError):
        for _, row, _ in islice(rows, ROWS_TRIED):
            taken.append(row)
            size += len(str(row))
            if size > CHARACTERS_TRIED:
                break
    return taken


@dataclass(frozen=True)
class Advice:
    """What to tell the user of some rows that could not be read.

    Attributes:
        given: The roles that the user has mapped.
        is_source_mapped: Whether those are the source's own, in place of `data.columns`.
        can_read: Tells whether the rows can be read with some roles and `winner_values`.
    """

    rows: list[Json]
    reading: Reading
    given: dict[str, str]
    is_source_mapped: bool
    ignored: list[str]
    can_read: Callable[[dict[str, str], list[WinnerValue] | None], bool]

    @property
    def columns(self) -> str:
        """A sentence that lists the columns, and the paths within them."""
        return f"It has: {listing(self._fields)}."

    @cached_property
    def flags(self) -> str:
        """A sentence with the flags of the first guess that reads the rows. It is empty if none does."""
        left_out = set(map(column_key, self.ignored))
        fields = {
            name: cells
            for name, cells in self._fields.items()
            if left_out.isdisjoint(map(column_key, (name, name.partition(".")[0])))
        }
        kept = {role: name for role, name in self.given.items() if self._is_usable(role, name)}
        for guess in islice(guesses(fields, kept, self.reading), GUESSES_TRIED):
            guess = guess._replace(columns=self._in_the_users_shape(guess.columns))
            columns = self.given | self._needed(guess)
            if (columns != self.given or guess.winner.values) and self.can_read(columns, guess.winner.values):
                return self._sentence(guess, columns)
        return ""

    @cached_property
    def _fields(self) -> Fields:
        with suppress(UsageError):  # a cell is nested too deeply
            return fields_of(self.rows)
        return {name: [] for name in self.rows[0]}

    def _is_usable(self, role: str, name: str) -> bool:
        """Whether a mapped name leads somewhere. A text or a winner must also be more than an object around one."""
        if role in (*SHAPES, "completion", "chosen", "rejected", "winner") and "answers" not in self.given:
            inner = [field for field in self._fields if field.lower().startswith(f"{name.lower()}.")]
            if inner:
                return False
        return any(follow(row, name) is not ABSENT for row in self.rows)

    def _in_the_users_shape(self, columns: dict[str, str]) -> dict[str, str]:
        """Give the prompt the role that the user chose for it, so that the flag replaces theirs."""
        shape = next((role for role in SHAPES if role in self.given), None)
        return {shape if shape and role in SHAPES else role: name for role, name in columns.items()}

    def _needed(self, guess: Guess) -> dict[str, str]:
        """Leave out the roles that are found by their names."""
        keys = {role: column_key(column_name(name)) for role, name in guess.columns.items() if "." not in name}
        found = {role for role in ("completion", "chosen", "rejected") if keys.get(role) in ROLES[role]}
        numbered = [side.column for side in numbered_sides(map(column_key, self.rows[0]))]
        if "winner" in guess.columns:
            found = {"chosen", "rejected"} if numbered == [keys.get("chosen"), keys.get("rejected")] else set()
            found |= {"winner"} if guess.winner.values and keys.get("winner") in PAIR_ROLES["winner"] else set()
        return {role: name for role, name in guess.columns.items() if role not in found or role in self.given}

    def _sentence(self, guess: Guess, columns: dict[str, str]) -> str:
        """Write the flags. Where a winner could be meant either way, the user has to choose."""
        flags = [
            f"--data.columns.{role} {shlex.quote(name)}"
            for role, name in columns.items()
            if self.given.get(role) != name
        ]
        if self.is_source_mapped and flags:
            flags = [f"columns: {json.dumps(columns, ensure_ascii=False)} in its entry of data.path"]
        values = guess.winner.values
        if values is None or guess.winner.is_sure:
            return f"It can probably be read with {' '.join([*flags, *map(_values_flag, filter(None, [values]))])}"
        first, second = (brief(guess.columns[role], 40) for role in ("chosen", "rejected"))
        start = f"It can probably be read with {' '.join(flags)} and" if flags else "Add"
        if not guess.winner.is_either_way:
            return f"{start} --data.winner_values, which takes {values_advice(first, second)}"
        return (
            f"{start} either {_values_flag(values)} if {brief(values[0], 40)} means that {first} is better, or "
            f"{_values_flag([values[1], values[0], *values[2:]])} if it means that {second} is."
        )


def _values_flag(values: list[WinnerValue]) -> str:
    return f"--data.winner_values {shlex.quote(json.dumps(values, ensure_ascii=False))}"

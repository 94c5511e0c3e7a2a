"""Count what happened to text rows, from the notes that are stored with each."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from litpolicy.data.account import Entry
from litpolicy.runtime.messages import Remark
from litpolicy.runtime.types import Array

if TYPE_CHECKING:
    from datasets import Dataset


@dataclass(frozen=True)
class Notes:
    """What reading or tokenising has to say about one row."""

    problem: Remark | None = None  # why it is dropped or cut
    remarks: Iterable[Remark] = ()
    unread: Iterable[str] = ()

    def stored(self) -> str:
        """Write the notes as a short text, of which a file has few distinct ones."""
        return json.dumps([self.problem, list(Counter(self.remarks).items()), list(self.unread)])


class Tally:
    """The notes of some stored rows.

    Args:
        stored: The rows, with a column `notes`.
        numbers: The number that each of them has among all the rows that were read, in rising order.
        place: Gives the place of a row with such a number.
    """

    def __init__(self, stored: "Dataset", numbers: Array, place: Callable[[int], str]) -> None:
        notes = stored.data.column("notes").combine_chunks().dictionary_encode()
        self._codes: Array = notes.indices.to_numpy()
        self._distinct = [json.loads(text) for text in notes.dictionary.to_pylist()]
        self._numbers = numbers
        self._place = place

    @property
    def has_problem(self) -> Array:
        """For each row, whether it has one."""
        flags: Array = np.array([problem is not None for problem, _, _ in self._distinct])[self._codes]
        return flags

    def problems(self, among: Array) -> list[Entry]:
        """Count the problems of the rows that a mask or a list of indices selects."""
        return self._entries(among, lambda problem, _: [(problem, 1)] if problem else [])

    def remarks(self, among: Array) -> list[Entry]:
        """Count their remarks."""
        return self._entries(among, lambda _, remarks: remarks)

    def unread(self, among: Array) -> list[str]:
        """List what nothing read in any of them."""
        return list(dict.fromkeys(name for code, _, _ in self._groups(among) for name in self._distinct[code][2]))

    def _groups(self, among: Array) -> Iterator[tuple[int, int, int]]:
        """Yield each distinct note with its first row and its number of rows, in the order of the file."""
        codes, firsts, counts = np.unique(self._codes[among], return_index=True, return_counts=True)
        numbers = self._numbers[among]
        for index in np.argsort(firsts):
            yield int(codes[index]), int(numbers[firsts[index]]), int(counts[index])

    def _entries(self, among: Array, select: Callable[..., list[tuple[list[str], int]]]) -> list[Entry]:
        entries: dict[Remark, Entry] = {}
        for code, first, rows in self._groups(among):
            for fields, times in select(*self._distinct[code][:2]):
                remark = Remark(*fields)
                entry = entries.get(remark) or Entry(0, remark.reason, self._place(first), remark.remedy, remark.unit)
                entries[remark] = replace(entry, count=entry.count + rows * times)
        return list(entries.values())

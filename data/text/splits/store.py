"""Read, split and tokenise a task's rows, each only once for each way of asking."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from litpolicy.data.cache import cached_map, column, digest
from litpolicy.data.text import tokens
from litpolicy.data.text.paths import Source
from litpolicy.data.text.stored import Reading, SourceRows, StoredRows, store
from litpolicy.data.text.tokens import Encoder, LengthLimit
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.types import Array

from .request import RowRequest
from .selection import Selection, SplitSettings
from .starts import start_contexts

if TYPE_CHECKING:
    from datasets import Dataset


class RowStore:
    """Keeps what has been made of a task's rows. Each result depends only on its arguments, so none goes out of date.

    Args:
        sources: The entries of `data.path`. Generated data has none.
        read: Finds the rows of a source, or for None the task's own, and says how they become examples.
        key: All else that the examples depend on, for the cache on disk. None if that is not known.
        complete: Adds to an example what must not be stored with it, such as a path on this machine.
    """

    def __init__(
        self,
        sources: list[Source],
        read: Callable[[Source | None, Reading], SourceRows],
        key: object = None,
        complete: Callable[[Example], Example | None] = lambda example: example,
    ) -> None:
        self.sources = sources
        self.complete = complete
        self._read = read
        self._key = key
        self._rows: dict[Reading, StoredRows] = {}
        self._selections: dict[object, Selection] = {}
        self._tokens: dict[str, Dataset] = {}

    def rows(self, reading: Reading) -> StoredRows:
        """Return the converted rows of all sources."""
        if reading not in self._rows:
            sources: Sequence[Source | None] = self.sources
            keys, parts, advisers = zip(*(self._part(source, reading) for source in sources or [None]), strict=True)
            self._rows[reading] = StoredRows(list(keys), list(parts), self.sources, list(advisers))
        return self._rows[reading]

    def selection(self, request: RowRequest, settings: SplitSettings) -> Selection:
        """Return the splits for a request's starting model."""
        key = request.reading, request.inherited, request.start_columns, repr(settings)
        if key not in self._selections:
            self._selections[key] = self._select(request, settings)
        return self._selections[key]

    def tokens(self, reading: Reading, numbers: Array, encoder: Encoder, limit: LengthLimit) -> "Dataset":
        """Return some rows as tokens."""
        stored = self.rows(reading)
        key = repr((stored.keys, digest(numbers.tobytes()), encoder.key, limit))
        if key not in self._tokens:
            encode = partial(tokens.encode_batch, encoder, limit)
            size = stored.dataset.data.table.drop_columns("embedded").nbytes * len(numbers) // len(stored)
            self._tokens[key] = cached_map(key, tokens.SCHEMA, stored.dataset.select(numbers), encode, size)
        return self._tokens[key]

    def _part(self, source: Source | None, reading: Reading) -> tuple[int, "Dataset", Callable[[], str]]:
        found = self._read(source, reading)
        own = source and (source.label, source.columns, len(self.sources) > 1)
        key = None if self._key is None else digest(repr((self._key, reading, own, found.raw.key)))
        return *store(key, found, source.label if source else "The generated data"), found.advise

    def _select(self, request: RowRequest, settings: SplitSettings) -> Selection:
        stored = self.rows(request.reading)
        stored.require_rows(np.arange(len(stored)), stored.passes)
        prompts = stored.prompts()
        if request.reading == "starts" and not stored.groups.any() and not prompts.differ_by_context():
            rows = (example.columns if example else {} for example in stored.examples())
            prompts = stored.prompts(start_contexts(rows, column(stored.dataset, "request"), request.start_columns))
        return Selection(stored, prompts, self.sources, settings, request.inherited)

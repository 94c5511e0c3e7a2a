"""A task's rows as one algorithm gets them: split, tokenised and counted."""

import hashlib
import textwrap
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from litpolicy.data.account import Account
from litpolicy.data.cache import column
from litpolicy.data.text import tokens
from litpolicy.data.text.sources import at_place
from litpolicy.data.text.stored import StoredRows
from litpolicy.data.text.tally import Tally
from litpolicy.data.text.tokens import Encoded, Encoder, LengthLimit, Row
from litpolicy.errors import require
from litpolicy.lm.pictures.processor import PictureProcessor
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.messages import Remark
from litpolicy.runtime.types import Array, Json

from .request import RowRequest
from .selection import Selection, SplitSettings
from .store import RowStore

if TYPE_CHECKING:
    from datasets import Dataset


class TextSplits:
    """The splits `train`, `val` and `test`, and as `predict` every row that was read. They never change.

    Nothing is read before it is needed, and `predict` needs no splitting.

    Args:
        encoding: How the rows are tokenised, which may drop some. Without it, they are only text.
    """

    def __init__(
        self,
        store: RowStore,
        request: RowRequest,
        settings: SplitSettings,
        encoding: tuple[Encoder, LengthLimit] | None = None,
    ) -> None:
        self.request = request
        self.encoding = encoding
        self._store = store
        self._settings = settings

    # Rows

    def size(self, split: str) -> int:
        """Count the rows in a split, or in its sample if it has one."""
        return len(self._stored) if split == "predict" else len(self.selection.used[split])

    def file_rows(self, split: str) -> Array:
        """Number a split's rows as they are counted in the input, from 0."""
        return self.selection.used[split]

    def examples(self, split: str, numbers: Sequence[int]) -> list[Example | None]:
        """Return rows of a split as text. Only `predict` has rows without a prompt."""
        return [self._example(row) for row in self._rows_of(split, numbers).tolist()]

    def all_examples(self, split: str) -> list[Example | None]:
        """Return a whole split as text."""
        return self.examples(split, range(self.size(split)))

    def token_rows(self, split: str, numbers: Sequence[int]) -> list[Row]:
        """Return rows of a split as tokens. Those of `predict` are not tokenised, and have only their numbers."""
        if split == "predict":
            return [Row(number, []) for number in numbers]
        rows = self._rows_of(split, numbers).tolist()
        return [self._token_row(number, row) for number, row in zip(numbers, rows, strict=True)]

    def prompt_groups(self, split: str) -> Array:
        """Give each row of a split a number that it shares with the rows which have its prompt."""
        groups: Array = self.selection.groups[self.file_rows(split)]
        return groups

    def source_names(self, split: str, numbers: Sequence[int]) -> list[str] | None:
        """Name the source of each of these rows, in a form fit for a metric's name. With one source, return None."""
        sources = self._store.sources
        if len(sources) < 2:
            return None
        return [sources[source].name for source in self._stored.sources[self._rows_of(split, numbers)]]

    def random_row(self, seed: int) -> int:
        """Draw the number of one training row outside an epoch's order, by the sources' weights if they have any."""
        mix = self.selection.mix
        return seed % self.size("train") if mix is None else mix.random_row(seed)

    def place(self, row: int) -> str:
        """Name the place of a row of the input in its file, for a message."""
        return self._stored.place(row)

    def encode_row(self, row: int) -> Encoded:
        """Tokenise any row of the input once more, for a preview."""
        encoder, limit = self._encoding
        example = self._example(row)
        problems = self._stored.notes.problems(np.array([row]))
        if problems or example is None:
            return Encoded(problem=Remark(problems[0].reason, problems[0].remedy))
        return encoder.encode(example, limit)

    def column_names(self, until: set[str]) -> list[str]:
        """List the columns that a reward can ask for. Rows may differ, so they are read until some have all shown."""
        columns: Json = {}
        for row in self.selection.chosen.tolist():
            example = self._example(row)
            if example is not None:
                columns.update(example.columns)
                if until <= columns.keys():
                    break
        return list(columns)

    def has_pictures(self) -> bool:
        """Whether any row that was read has a picture."""
        return bool(self._stored.has_pictures.any())

    def check_pictures(self, processor: PictureProcessor) -> None:
        """Refuse a picture that a model cannot take, as tokenising the rows would."""
        for row in np.flatnonzero(self._stored.has_pictures).tolist():
            with at_place(self.place(row)):
                for picture in self._stored.pictures(row):
                    processor.expansion(picture)

    def answers_in_an_epoch(self) -> tuple[int, int]:
        """Count the chosen and the rejected answers that the first epoch trains on."""
        mix = self.selection.mix
        rows = self.selection.used["train"][slice(None) if mix is None else mix.order(0)]
        layouts = Counter(column(self._tokens, "pairs")[self._places(rows)])
        pairs = [(pair, count) for layout, count in layouts.items() for pair in tokens.pairs_in(layout)]
        return sum(count for pair, count in pairs if pair.chosen), sum(count for pair, count in pairs if pair.rejected)

    def longest_row(self) -> int:
        """Return the most tokens in any sequence, or 0 if the rows are not tokenised."""
        return 0 if self.encoding is None else int(column(self._tokens, "longest").max())

    # What the report and the terminal say of them

    def describe(self) -> Json:
        """Count the tokenised rows, and hash those that are trained on."""
        selection = self.selection
        members = np.concatenate(list(selection.members.values()))
        cut = int(self._token_notes.has_problem[self._places(members)].sum())
        kept = len(members) - cut
        trained = column(self._tokens, "digest")[self._places(selection.used["train"])].tobytes()
        if selection.mix is not None:
            trained += selection.mix.key
        facts = {
            "fingerprint": hashlib.sha256(trained).hexdigest()[:16],
            "rows": len(self._stored),
            "kept": kept,
            "cut": cut,
            "dropped": len(self._stored) - kept - cut,
            **selection.counts(),
        }
        if len(self._store.sources) > 1:
            facts["sources"] = selection.describe_sources()
        return facts

    def account(self) -> Account:
        """Tell what became of the rows."""
        selection = self.selection
        notes = self._stored.notes
        account = Account(
            len(self._stored), sum(map(len, selection.members.values())), notes.problems(notes.has_problem)
        )
        used = selection.in_order
        if self.encoding is not None:
            is_usable = column(self._tokens, "longest") > 0
            used = selection.in_order[is_usable]
            account.dropped += self._token_notes.problems(~is_usable)
            account.partly_used += [*self._token_notes.problems(is_usable), *self._token_notes.remarks(is_usable)]
            account.unread += self._token_notes.unread(is_usable)
        account.dropped += selection.dropped()
        account.unscored += selection.unscored()
        account.partly_used += notes.remarks(used)
        account.unread += [name for name in notes.unread(used) if not self.request.is_given_away(name)]
        return account

    def first_row(self) -> str:
        """Show one row as the model sees it, under the encoder's title. It has a picture, if any row has."""
        encoder, _ = self._encoding
        chosen = self.selection.chosen
        usable = chosen[column(self._tokens, "longest")[self._places(chosen)] > 0]
        first = int(usable[self._stored.has_pictures[usable].argmax()])
        shown = tokens.marked(self._token_row(0, first).sequences[-1], encoder.tokeniser, brief=True)
        return f"{encoder.title}:\n{textwrap.indent(shown, '  | ', bool)}"

    # Making them

    @cached_property
    def selection(self) -> Selection:
        """Which rows are in each split, without those that the model was trained on or the encoder cannot use."""
        selection = self._chosen.without(self.request.trained)
        scored = self._settings.scored_split
        require(
            scored is None or not selection.has_lost(scored),
            f"The model was trained on every prompt of the {scored} split. Give it other rows, or add "
            "--data.score_all true to score trained rows.",
        )
        if self.encoding is None:
            return selection
        is_usable = column(self._tokens, "longest") > 0
        self._stored.require_rows(selection.in_order, is_usable, self._token_notes)
        return selection.keeping(is_usable[self._places(selection.chosen)])

    @property
    def _stored(self) -> StoredRows:
        return self._store.rows(self.request.reading)

    @cached_property
    def _chosen(self) -> Selection:
        return self._store.selection(self.request, self._settings)

    @property
    def _encoding(self) -> tuple[Encoder, LengthLimit]:
        assert self.encoding is not None, "these splits were prepared without an encoder"
        return self.encoding

    @cached_property
    def _tokens(self) -> "Dataset":
        """One row for each chosen one, in the order of the files."""
        return self._store.tokens(self.request.reading, self._chosen.in_order, *self._encoding)

    @cached_property
    def _token_notes(self) -> Tally:
        return Tally(self._tokens, self._chosen.in_order, self._stored.place)

    def _places(self, rows: Array) -> Array:
        """Find rows of the input among the tokenised ones."""
        return np.searchsorted(self._chosen.in_order, rows)

    def _rows_of(self, split: str, numbers: Sequence[int]) -> Array:
        """Find rows of a split among all those that were read."""
        indices = np.array(list(numbers), np.int64)
        return indices if split == "predict" else self.selection.used[split][indices]

    def _token_row(self, number: int, row: int) -> Row:
        return tokens.row_of(number, self._tokens[int(self._places(np.array(row)))], self._stored.pictures(row))

    def _example(self, row: int) -> Example | None:
        example = self._stored.example(row)
        return example and self._store.complete(example)

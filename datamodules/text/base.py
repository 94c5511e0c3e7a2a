"""What every text DataModule shares: rows on disk, splits, and tokens once an algorithm brings its encoder."""

import hashlib
import inspect
import json
import os
import textwrap
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pyarrow as pa
from torch import Tensor

from litpolicy.datamodules.account import Account, Entry
from litpolicy.datamodules.base import Data
from litpolicy.datamodules.readers.cache import cached_map, cached_rows, column, digest
from litpolicy.datamodules.readers.files import column_key
from litpolicy.datamodules.readers.records import MAX_ROW_CHARACTERS, TOO_LONG
from litpolicy.datamodules.readers.splits import SPLITS, assign_splits, split_index
from litpolicy.errors import UsageError, require
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.messages import Remark, log, progress
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Array, Json, Metrics
from litpolicy.tasks.rewards import Reward

from . import tokens
from .sources import RowSource
from .tally import Notes, Tally
from .tokens import Encoder, LengthLimit, Row

if TYPE_CHECKING:
    from datasets import Dataset

DEFAULT_MAX_LENGTH = 4096
OTHER_TEXT = "For chats or prompts of your own, add --data TextData."
_SCHEMA = pa.schema(
    {
        "example": pa.large_string(),
        "place": pa.string(),
        "group": pa.int64(),
        "split": pa.int8(),
        "notes": pa.string(),
    }
)
_NOT_IN_ROWS = ("batch_size", "val_fraction", "test_fraction", "max_length", "over_length", "max_rows", "seed")


@dataclass(frozen=True)
class Converted:
    """What a subclass makes of a raw row."""

    example: Example | None  # None: there is not even a prompt to answer
    group: str  # rows of one group are never in different splits
    problem: str = ""  # why the row is not to be trained on or scored
    remedy: str = ""  # a sentence that names the key which would keep such rows
    remarks: tuple[str | Remark, ...] = ()  # what the account of the input is to count, though the row is used
    read: Collection[str] | None = None  # the columns that were read, in lower case; None if that is not known


class TextRows(Data):
    """Rows of text. A subclass supplies `source` and `convert`, and perhaps metrics and rewards for the answers.

    Attributes:
        metric_names: What `score` and `review` return.
        stop_strings: Where an answer ends, unless the model's key is set.
        is_read_by_rewards: Tells whether a reward is given a column. The algorithm sets it.
    """

    metric_names: ClassVar[tuple[str, ...]] = ()
    stop_strings: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        path: str | None,
        *,
        max_length: int | None,
        cut: bool,
        max_rows: int | None,
        batch_size: int,
        val_fraction: float,
        test_fraction: float,
        seed: int | None,
        encoding: str | None,
    ) -> None:
        super().__init__(batch_size, val_fraction, test_fraction, seed, encoding)
        require(max_length is None or max_length >= 2, "data.max_length must be at least 2.")
        require(max_rows is None or max_rows >= 1, "data.max_rows must be at least 1.")
        self.path = path
        self.max_length = max_length
        self.cut = cut
        self.max_rows = max_rows
        self.split_seed = self.seed
        self.is_read_by_rewards: Callable[[str], bool] = lambda name: False
        self._tokenised: Dataset | None = None  # one row for each of `_chosen`, in the order of the file
        self._tokens_key: object = None

    # What a subclass supplies

    def source(self) -> RowSource:
        """Find the raw rows."""
        raise NotImplementedError

    def convert(self, row: Json) -> Converted:
        """Turn one raw row into an example. A `UsageError` gets the row's place put before it."""
        raise NotImplementedError

    def rewards(self) -> list[Reward]:
        """Return the task's own rewards, in TRL's signature."""
        return []

    def score(self, example: Example, answer: Answer) -> Metrics:
        """Compute the task's metrics for one answer."""
        return {}

    def review(self, split: str, answers: Sequence[Answer]) -> Metrics:
        """Compute the task's metrics over the answers of all processes, each of which calls this with the same."""
        return {}

    def prompt_format(self) -> Example:
        """Return a prompt with placeholders, for the model card."""
        raise NotImplementedError

    # What an algorithm calls

    def size(self, split: str) -> int:
        """Count the rows in a split. Tokenising may drop some."""
        return len(self._rows) if split == "predict" else len(self._members[split])

    def examples(self, split: str, numbers: Sequence[int]) -> list[Example | None]:
        """Return rows of a split as text. Only `predict` has rows without a prompt."""
        rows = numbers if split == "predict" else self._members[split][list(numbers)].tolist()
        return [self._example(row) for row in rows]

    def token_rows(self, split: str, numbers: Sequence[int]) -> list[Row]:
        """Return rows of a split as tokens. Those of `predict` are not tokenised, and have only their numbers."""
        if split == "predict":
            return [Row(number, []) for number in numbers]
        places = self._places(self._members[split][list(numbers)]).tolist()
        sequences = [tokens.sequences_of(self._tokens[place]) for place in places]
        return list(map(Row, numbers, sequences))

    def source_names(self, split: str, numbers: Sequence[int]) -> list[str] | None:
        """Name the source of each of these rows, in a form fit for a metric's name. With one source, return None."""
        return None

    def fetch(self, split: str, indices: Tensor) -> list[Row]:
        """Return a batch of tokenised rows."""
        return self.token_rows(split, indices.tolist())

    def column_names(self, until: set[str]) -> list[str]:
        """List the columns that a reward can ask for. Rows may differ, so they are read until some have all shown."""
        columns: Json = {}
        for row in self._chosen.tolist():
            example = self._example(row)
            if example is not None:
                columns.update(example.columns)
                if until <= columns.keys():
                    break
        return list(columns)

    def tokenise(self, encoder: Encoder) -> None:
        """Tokenise the rows as an algorithm learns from them. Drop and count those that it cannot use."""
        limit = self._length_limit(encoder.max_positions)
        key = (self._key, digest(self._in_order.tobytes()), encoder.key, limit)
        if key == self._tokens_key:
            return
        encode = partial(tokens.encode_batch, encoder, limit)
        self._tokenised = cached_map(key, tokens.SCHEMA, self._rows.select(self._in_order), encode, "Tokenising")
        self._tokens_key = key
        is_usable = column(self._tokens, "longest") > 0
        self._require_rows(is_usable.any(), self._token_notes().problems(~is_usable))
        usable = is_usable[self._places(self._chosen)]
        self._members = {name: self._chosen[(self._splits == index) & usable] for index, name in enumerate(SPLITS)}
        self._introduce(encoder, self._chosen[usable][:1])

    def longest_row(self) -> int:
        """Return the most tokens in any tokenised sequence, or 0 before there is one."""
        return 0 if self._tokenised is None else int(column(self._tokens, "longest").max())

    def describe(self) -> Json:
        """Count the rows, once they are tokenised."""
        is_usable = column(self._tokens, "longest") > 0
        cut = int((self._token_notes().has_problem & is_usable).sum())
        kept = int(is_usable.sum()) - cut
        trained = column(self._tokens, "digest")[self._places(self._members["train"])]
        return {
            "source": self.path or "generated data",
            "generated": self.path is None,
            "fingerprint": hashlib.sha256(trained.tobytes()).hexdigest()[:16],
            "rows": len(self._rows),
            "kept": kept,
            "cut": cut,
            "dropped": len(self._rows) - kept - cut,
            "splits": {split: self.size(split) for split in SPLITS},
        }

    def account(self) -> Account | None:
        """Tell what became of the rows. Tokenising them may add to that."""
        account = Account(len(self._rows), sum(self.size(split) for split in SPLITS), self._unusable_rows())
        used = self._in_order
        if self._tokenised is not None:
            is_usable = column(self._tokens, "longest") > 0
            used = self._in_order[is_usable]
            notes = self._token_notes()
            account.dropped += notes.problems(~is_usable)
            account.partly_used += [*notes.problems(is_usable), *notes.remarks(is_usable)]
            account.unread += notes.unread(is_usable)
        account.dropped += self._surplus_rows()
        account.partly_used += self._row_notes.remarks(used)
        account.unread += [name for name in self._row_notes.unread(used) if not self.is_read_by_rewards(name)]
        return account

    # Tokens

    @property
    def _tokens(self) -> "Dataset":
        assert self._tokenised is not None, "an algorithm must call `tokenise` first"
        return self._tokenised

    def _places(self, rows: Array) -> Array:
        """Find rows of the file among the tokenised ones."""
        return np.searchsorted(self._in_order, rows)

    def _length_limit(self, max_positions: int | None) -> LengthLimit:
        limit = self.max_length or min(max_positions or DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH)
        require(
            limit <= (max_positions or limit), f"data.max_length={limit} is over the model's limit of {max_positions}."
        )
        return LengthLimit(limit, self.cut)

    def _introduce(self, encoder: Encoder, row: Array) -> None:
        """Log the account and the splits, and show one row as the model sees it."""
        log.info(f"Data: {self.path or 'generated data'}")
        self.print_account()
        account = self.account()
        if account is not None:  # the report lists these with the warnings
            self.warnings.extend([line for line in account.losses() if line not in self.warnings])
        sizes = ", ".join(f"{split} {self.size(split):,}" for split in SPLITS)
        sequences = tokens.sequences_of(self._tokens[self._places(row).item()])
        shown = tokens.marked(sequences[-1], encoder.tokeniser)
        log.info(f"Splits: {sizes}. {encoder.title}:\n{textwrap.indent(shown, '  | ', bool)}")

    # Reading and splitting

    @cached_property
    def _source(self) -> RowSource:
        return self.source()

    @cached_property
    def _key(self) -> int:
        """Changes whenever the converted rows might: with the source, the settings, or a subclass's code."""
        settings = {key: value for key, value in self.arguments.items() if key not in _NOT_IN_ROWS}
        file = getattr(inspect.getmodule(type(self)), "__file__", None)
        code = Path(file).read_bytes() if file and Path(file).is_file() else os.urandom(8)
        return digest(repr((type(self).__qualname__, code, settings, self._source.key)))

    @cached_property
    def _rows(self) -> "Dataset":
        return cached_rows(self._key, _SCHEMA, self._converted, self.path or "The generated data")

    def _converted(self) -> Iterator[Json]:
        for place, raw, split in progress(self._source.rows(), "Reading", "row"):
            try:
                row = {column_key(name): value for name, value in raw.items()} | raw  # `Answer` is `answer` too
                result = self.convert(row)
                example = json.dumps(result.example and vars(result.example), ensure_ascii=False, default=str)
                require(len(example) <= 3 * MAX_ROW_CHARACTERS, f"it {TOO_LONG}")  # its text, and its columns again
                example.encode()
            except UnicodeEncodeError as error:
                raise UsageError(f"{place} holds half of a Unicode character (a lone surrogate).") from error
            except UsageError as error:
                raise UsageError(f"{place}: {error}") from error
            yield {
                "example": example,
                "place": place,
                "group": digest(result.group),
                "split": split_index(split or row.get("split"), place),
                "notes": self._notes(result, raw).stored(),
            }

    def _notes(self, result: Converted, raw: Json) -> Notes:
        problem = Remark(result.problem, result.remedy) if result.problem else None
        remarks = [Remark(remark) if isinstance(remark, str) else remark for remark in result.remarks]
        if result.read is None:
            return Notes(problem, remarks)
        filled = [name for name, cell in raw.items() if cell is not None and cell != ""]
        return Notes(problem, remarks, [name for name in filled if column_key(name) not in (*result.read, "split")])

    def _example(self, row: int) -> Example | None:
        fields = json.loads(self._rows[row]["example"])
        return None if fields is None else Example(**fields)

    @cached_property
    def _chosen(self) -> Array:
        """The rows that have no problem and are within `max_rows`, in a seeded order."""
        passes = ~self._row_notes.has_problem
        self._require_rows(passes.any(), [])
        rows = np.random.default_rng(derive_seed(self.split_seed, "rows")).permutation(np.flatnonzero(passes))
        return rows[: self.max_rows]

    @cached_property
    def _in_order(self) -> Array:
        """The chosen rows in the order of the file, so that runs with other seeds share their tokens."""
        return np.sort(self._chosen)

    @cached_property
    def _splits(self) -> Array:
        """The split of each chosen row, as an index into `SPLITS`."""
        groups = column(self._rows, "group")[self._chosen]
        stated = column(self._rows, "split")[self._chosen]
        fractions = {"val": self.val_fraction, "test": self.test_fraction}
        splits = assign_splits(groups, stated, fractions, derive_seed(self.split_seed, "splits"))
        for name, fraction in fractions.items():
            if fraction and SPLITS.index(name) not in splits:
                self.warnings.add(f"There are too few distinct prompts or episodes to hold out a {name} split.")
        shared = int(np.isin(groups[splits > 0], groups[splits == 0]).sum())
        if shared:
            self.warnings.add(f"{shared:,} held-out rows share a prompt or an episode with training rows.")
        return splits

    @cached_property
    def _members(self) -> dict[str, Array]:
        """The rows of each split."""
        return {name: self._chosen[self._splits == index] for index, name in enumerate(SPLITS)}

    # Counting

    @cached_property
    def _row_notes(self) -> Tally:
        return Tally(self._rows, np.arange(len(self._rows)), self._place)

    def _token_notes(self) -> Tally:
        return Tally(self._tokens, self._in_order, self._place)

    def _place(self, row: int) -> str:
        return str(self._rows[row]["place"])

    def _unusable_rows(self) -> list[Entry]:
        return self._row_notes.problems(self._row_notes.has_problem)

    def _surplus_rows(self) -> list[Entry]:
        surplus = np.setdiff1d(np.flatnonzero(~self._row_notes.has_problem), self._chosen)
        if not len(surplus):
            return []
        reason = f"they are beyond data.max_rows={self.max_rows}"
        return [Entry(len(surplus), reason, self._place(int(surplus[0])), "Raise or unset data.max_rows.")]

    def _require_rows(self, any_left: object, dropped: list[Entry]) -> None:
        if not any_left:
            reasons = [f"Dropped {entry.with_remedy()}" for entry in (*self._unusable_rows(), *dropped)]
            raise UsageError(f"No row is left to use. {' '.join(reasons)}")

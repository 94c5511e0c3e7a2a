"""What every text DataModule shares: rows on disk, splits, and tokens once an algorithm brings a tokenizer."""

import hashlib
import inspect
import json
import os
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from litpolicy.datamodules.base import SPLITS, Data
from litpolicy.datamodules.readers.cache import column, digest, stored
from litpolicy.datamodules.readers.files import column_key
from litpolicy.datamodules.readers.records import MAX_ROW_CHARACTERS, TOO_LONG
from litpolicy.datamodules.readers.splits import assign_splits, split_index
from litpolicy.errors import UsageError, require
from litpolicy.lm.packing import Array, Tokens
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example, Tokeniser
from litpolicy.runtime.messages import log, progress
from litpolicy.runtime.seeds import derive_seed
from litpolicy.tasks.rewards import Reward

from . import tokens as text_tokens
from .sources import RowSource

DEFAULT_MAX_LENGTH = 4096
OTHER_TEXT = "For chats or prompts of your own, add --data TextData."
_SCHEMA = pa.schema(
    {
        "example": pa.large_string(),
        "place": pa.string(),
        "group": pa.int64(),
        "split": pa.int8(),
        "problem": pa.string(),
    }
)
_NOT_IN_ROWS = ("batch_size", "val_fraction", "test_fraction", "max_length", "over_length", "max_rows", "seed")


@dataclass(frozen=True)
class Converted:
    """What a subclass makes of a raw row."""

    example: Example | None  # None: there is not even a prompt to answer
    group: str  # rows of one group are never in different splits
    problem: str = ""  # why the row is not to be trained on or scored


class TextRows(Data):
    """A subclass supplies `source` and `convert`, and perhaps metrics and rewards for the model's answers."""

    metric_names: ClassVar[tuple[str, ...]] = ()  # what `score` and `review` return
    stop_strings: ClassVar[tuple[str, ...]] = ()  # where an answer ends, unless the model's key is set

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
    ) -> None:
        super().__init__(batch_size, val_fraction, test_fraction, seed)
        require(max_length is None or max_length >= 2, "data.max_length must be at least 2.")
        require(max_rows is None or max_rows >= 1, "data.max_rows must be at least 1.")
        self.path = path
        self.max_length = max_length
        self.cut = cut
        self.max_rows = max_rows
        self._tokens: Any = None  # one row for each of `_chosen`
        self._tokens_key: object = None
        self.split_seed = self.seed
        self._prompts_only = False

    # What a subclass supplies

    def source(self) -> RowSource:
        """The raw rows."""
        raise NotImplementedError

    def convert(self, row: dict[str, Any]) -> Converted:
        """One raw row as an example. A `UsageError` gets the row's place put before it."""
        raise NotImplementedError

    def rewards(self) -> list[Reward]:
        """The task's own rewards, in TRL's signature."""
        return []

    def score(self, example: Example, answer: Answer) -> dict[str, float]:
        """The task's metrics for one answer."""
        return {}

    def review(self, split: str, answers: Sequence[Answer]) -> dict[str, float]:
        """The task's metrics over the answers of all processes, each of which calls this with the same."""
        return {}

    def prompt_format(self) -> Example:
        """A prompt with placeholders, for the model card."""
        raise NotImplementedError

    # What an algorithm calls

    def size(self, split: str) -> int:
        """Rows in a split. Tokenising may drop some."""
        return len(self._rows) if split == "predict" else len(self._members[split])

    def examples(self, split: str, indices: list[int]) -> list[Example | None]:
        """Rows of a split. Only `predict` has rows without a prompt."""
        rows = indices if split == "predict" else self._chosen[self._members[split][indices]].tolist()
        return [self._example(row) for row in rows]

    def fetch(self, split: str, indices: Tensor) -> list[Tokens] | list[int]:
        """The sequences to learn from, or where the model writes its own answers, the rows' numbers."""
        if split == "predict" or self._prompts_only:
            return indices.tolist()
        rows = self._members[split][indices.numpy()].tolist()
        return [tokens for row in rows for tokens in text_tokens.sequences_of(self._tokens[row])]

    def prompts(self, split: str, indices: list[int]) -> list[list[int]]:
        """Some rows' prompt ids, once only prompts are tokenised."""
        return [self._tokens[row]["ids"][0] for row in self._members[split][indices].tolist()]

    def column_names(self, until: set[str]) -> list[str]:
        """The columns that a reward can ask for. Rows may differ, so they are read until some names have all shown."""
        names: dict[str, Any] = {}
        for example in filter(None, map(self._example, self._chosen.tolist())):
            if until <= (names := names | example.columns).keys():
                break
        return list(names)

    def tokenise(self, tokeniser: Tokeniser, max_positions: int | None, new_tokens: int | None = None) -> None:
        """Tokenise the demonstrations, or given `new_tokens` the prompts. Drop unusable rows, and show one."""
        limit = self.max_length or min(max_positions or DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH)
        require(
            limit <= (max_positions or limit), f"data.max_length={limit} is over the model's limit of {max_positions}."
        )
        limits = text_tokens.Limits(limit, self.cut, max_positions, new_tokens)
        self._prompts_only = bool(new_tokens)
        key = (self._key, digest(self._chosen.tobytes()), tokeniser.fingerprint, limits)
        if key == self._tokens_key:
            return

        def make() -> Iterator[dict[str, Any]]:
            rows = (self._rows[row] for row in progress(self._chosen.tolist(), "Tokenising", "row"))
            examples = ((row["place"], Example(**json.loads(row["example"]))) for row in rows)
            return text_tokens.tokenised(examples, tokeniser, limits)

        self._tokens = stored(key, text_tokens.SCHEMA, make)
        self._tokens_key = key
        fate = column(self._tokens, "fate")
        for code, reason in text_tokens.fate_reasons(limits).items():
            self._count(self._chosen[fate == code], "cut" if code == text_tokens.CUT else "dropped", reason)
        usable = fate <= text_tokens.CUT
        self._require_rows(usable.any())
        self._members = {name: np.flatnonzero((self._splits == index) & usable) for index, name in enumerate(SPLITS)}
        facts = self.describe()
        sizes = ", ".join(f"{split} {count:,}" for split, count in facts["splits"].items())
        log.info(
            f"Data: {facts['source']}: {facts['kept']:,} rows kept, {facts['cut']:,} cut, {facts['dropped']:,} dropped"
        )
        shown = text_tokens.marked(text_tokens.sequences_of(self._tokens[int(usable.argmax())])[-1], tokeniser)
        title = "One prompt" if new_tokens else "One row, with what is trained between >>> and <<<"
        log.info(f"  {sizes}. {title}:\n{textwrap.indent(shown, '  | ', bool)}")

    def longest_row(self) -> int:
        """The most tokens in any tokenised sequence, or 0 before there is one."""
        if self._tokens is None:
            return 0
        return int(pc.max(pc.list_value_length(pc.list_flatten(self._tokens.data.column("ids")))).as_py() or 0)

    def describe(self) -> dict[str, Any]:
        """Counts, once the rows are tokenised."""
        fate = column(self._tokens, "fate")
        kept = int((fate == text_tokens.KEPT).sum())
        cut = int((fate == text_tokens.CUT).sum())
        trained = column(self._tokens, "digest")[self._members["train"]]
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

    # Reading and splitting

    @cached_property
    def _source(self) -> RowSource:
        return self.source()

    @cached_property
    def _key(self) -> object:
        settings = {key: value for key, value in self.hparams.items() if key not in _NOT_IN_ROWS}
        own_code = getattr(inspect.getmodule(type(self)), "__file__", None)  # a user's subclass may change
        code = Path(own_code).read_bytes() if own_code and Path(own_code).is_file() else os.urandom(8)
        return digest(repr((type(self).__qualname__, code, settings, self._source.key)))

    @cached_property
    def _rows(self) -> Any:
        rows = stored(self._key, _SCHEMA, self._converted)
        require(len(rows), f"{self.path} has no rows.")
        return rows

    def _converted(self) -> Iterator[dict[str, Any]]:
        for place, row, split in progress(self._source.rows(), "Reading", "row"):
            try:
                row = {column_key(name): value for name, value in row.items()} | row  # `Answer` is `answer` too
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
                "problem": result.problem,
            }

    def _example(self, row: int) -> Example | None:
        fields = json.loads(self._rows[row]["example"])
        return None if fields is None else Example(**fields)

    @cached_property
    def _chosen(self) -> Array:
        """The rows that pass the filter and the cap, in a seeded order."""
        problems = self._rows.data.column("problem").combine_chunks().dictionary_encode()
        codes = problems.indices.to_numpy()
        passes = np.ones(len(self._rows), bool)
        for code, problem in enumerate(problems.dictionary.to_pylist()):
            if problem:
                passes[codes == code] = False
                self._count(np.flatnonzero(codes == code), "dropped", problem)
        self._require_rows(passes.any())
        rows = np.random.default_rng(derive_seed(self.split_seed, "rows")).permutation(np.flatnonzero(passes))
        self._count(rows[self.max_rows or len(rows) :], "dropped", f"they are beyond data.max_rows={self.max_rows}")
        return rows[: self.max_rows]

    @cached_property
    def _splits(self) -> Array:
        groups, stated = (column(self._rows, name)[self._chosen] for name in ("group", "split"))
        fractions = {"val": self.val_fraction, "test": self.test_fraction}
        splits = assign_splits(groups, stated, fractions, derive_seed(self.split_seed, "splits"))
        for name, fraction in fractions.items():
            if fraction and SPLITS.index(name) not in splits:
                self.warnings.add(f"There are too few distinct prompts or episodes to hold out a {name} split.")
        if shared := int(np.isin(groups[splits > 0], groups[splits == 0]).sum()):
            self.warnings.add(f"{shared:,} held-out rows share a prompt or an episode with training rows.")
        return splits

    @cached_property
    def _members(self) -> dict[str, Array]:
        """Each split's positions within `_chosen`."""
        return {name: np.flatnonzero(self._splits == index) for index, name in enumerate(SPLITS)}

    def _count(self, rows: Array, fate: str, reason: str) -> None:
        if len(rows):
            first = self._rows[int(rows.min())]["place"]
            self.warnings.add(f"{len(rows):,} of {len(self._rows):,} rows are {fate}: {reason} (first at {first}).")

    def _require_rows(self, any_left: object) -> None:
        require(any_left, f"No row is left to use. {' '.join(w for w in self.warnings if 'dropped' in w)}")

"""What every text DataModule shares: its keys on splits and lengths, and the hooks of a text task."""

import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import pandas as pd
from torch import Tensor

from litpolicy.data.account import Account
from litpolicy.data.readers.files import DATA_FILES
from litpolicy.data.readers.in_memory import content_hash, is_in_memory, replace_tables
from litpolicy.data.readers.sources import named_split
from litpolicy.data.text.layouts.shapes import ROLES
from litpolicy.data.text.paths import KEYS, DataPath, Source, read_sources
from litpolicy.data.text.splits.request import RowRequest
from litpolicy.data.text.splits.selection import SplitSettings
from litpolicy.data.text.splits.store import RowStore
from litpolicy.data.text.splits.text_splits import TextSplits
from litpolicy.data.text.stored import Reading, SourceRows
from litpolicy.data.text.tokens import Encoder, LengthLimit, Row
from litpolicy.errors import require
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.rewards.signature import Reward
from litpolicy.runtime.messages import log
from litpolicy.runtime.storage.formats import VERSIONS
from litpolicy.runtime.storage.migrations import stored_split_rule
from litpolicy.runtime.types import Json, Metrics
from litpolicy.tasks.search import SearchTask

from .base import Data
from .loader import Loader, Shuffle

DEFAULT_MAX_LENGTH = 4096
_NOT_IN_ROWS = (
    *("path", "batch_size", "val_fraction", "test_fraction", "max_length", "over_length", "seed"),
    *("max_rows", "max_val_rows", "max_test_rows", "score_all", "max_image_size"),
)


def with_tables(path: Any) -> Any:
    """Turn each list of rows within the value of `data.path` into a DataFrame. Any other value is returned itself."""
    if isinstance(path, Mapping) and "path" in path:
        inner = with_tables(path["path"])
        return path if inner is path["path"] else {**path, "path": inner}
    if not isinstance(path, list | tuple) or not path:
        return path
    if isinstance(path[0], Mapping) and not is_in_memory(path[0]) and not _is_a_source(path[0]):
        for number, row in enumerate(path, 1):
            require(isinstance(row, Mapping), f"data.path, row {number}: a row is a dict, not {type(row).__name__}.")
        return pd.DataFrame(list(map(dict, path)), dtype=object)
    entries = list(map(with_tables, path))
    return path if all(map(operator.is_, entries, path)) else entries


def _is_a_source(entry: Mapping[str, object]) -> bool:
    """Tell the settings of a source, perhaps misspelt, from a row. Rows of code often have a `path` too."""
    if "path" not in entry:
        return entry.keys() <= set(KEYS)
    return not any(name in entry for names in ROLES.values() for name in names)


class TextRows(Data):
    """Rows of text. A subclass supplies `source_rows`, and perhaps metrics and rewards for the answers.

    An algorithm calls `prepare`, and the loaders serve the splits that were last prepared.

    Attributes:
        metric_names: What `score` and the search return.
        stop_strings: Where an answer ends, unless the model's key is set.
        max_turns: Where an episode in the task's environment ends, unless the model's key is set.
        column_roles: The keys that a source's own `columns` may have.
        max_image_size: The longest side of a picture, as the model gets it. None leaves that to its processor.
        sources: The entries of `data.path`. Generated data has none.
        path: The path of the only source, or else a description of the sources.
        split_version: The version of the rule that splits the rows. A stored run keeps its own.
    """

    metric_names: tuple[str, ...] = ()
    stop_strings: ClassVar[tuple[str, ...]] = ()
    max_turns: ClassVar[int | None] = None
    column_roles: ClassVar[Collection[str]] = ()
    max_image_size: int | None = None

    def __init__(
        self,
        path: DataPath,
        *,
        max_length: int | None,
        cut: bool,
        max_rows: int | None,
        batch_size: int,
        val_fraction: float,
        test_fraction: float,
        seed: int | None,
        encoding: str | None,
        max_val_rows: int | None = None,
        max_test_rows: int | None = None,
        score_all: bool | None = None,
    ) -> None:
        super().__init__(batch_size, val_fraction, test_fraction, seed, encoding)
        require(max_length is None or max_length >= 2, "data.max_length must be at least 2.")
        require(max_rows is None or max_rows >= 1, "data.max_rows must be at least 1.")
        self.sources = read_sources(with_tables(path), self.column_roles)
        self.path = ", ".join(source.label for source in self.sources) or None
        fewest = max(1, len(self.sources))
        for key, limit in (("max_val_rows", max_val_rows), ("max_test_rows", max_test_rows)):
            require(limit is None or limit >= fewest, f"data.{key} must be at least {fewest}, a row for each source.")
        self.max_length = max_length
        self.cut = cut
        self.max_rows = max_rows
        self.max_val_rows = max_val_rows
        self.max_test_rows = max_test_rows
        self.score_all = score_all
        self.split_seed = seed or 0
        self.split_version = VERSIONS["splits"]
        self._text_splits: TextSplits | None = None
        self._introduced: tuple[object, Json] | None = None  # the encoding and the counts that were last logged

    def as_read(self, arguments: Json) -> Json:
        """Have rows that were given as a list count as a table, which no checkpoint or report holds."""
        return {key: with_tables(value) if key == "path" else value for key, value in arguments.items()}

    # What a subclass supplies

    def source_rows(self, source: Source | None, reading: Reading) -> SourceRows:
        """Find the raw rows of one source, or without one the task's own, and say how each becomes an example."""
        raise NotImplementedError

    def with_local_columns(self, example: Example) -> Example | None:
        """Add to an example what must not be stored with it, such as a path on this machine."""
        return example

    def prompt_format(self) -> Example:
        """Return a prompt with placeholders, for the model card."""
        raise NotImplementedError

    def system_text(self) -> str | None:
        """Return the system prompt that the task gives every row, if there is one."""
        prompt = self.prompt_format().prompt
        return prompt[0]["content"] if isinstance(prompt, list) and prompt[0]["role"] == "system" else None

    def rewards(self) -> list[Reward]:
        """Return the task's own rewards, in TRL's signature."""
        return []

    def grammar(self) -> Json | None:
        """Return what the task holds its answers to, in the form of `model.grammar`."""
        return None

    def environment_factory(self) -> Callable[[], object] | None:
        """Return what makes the task's own environment, whose methods are tools, if it has one."""
        return None

    def score(self, example: Example, answer: Answer) -> Metrics:
        """Compute the task's metrics for one answer."""
        return {}

    def search_task(self) -> SearchTask | None:
        """Return what observes all sampled answers, for a task whose result is the best one rather than a policy."""
        return None

    # What an algorithm calls

    def prepare(self, encoder: Encoder | None = None, request: RowRequest | None = None) -> TextSplits:
        """Return the splits for a request. With an encoder they are tokenised, and what became of them is logged."""
        request = request or RowRequest()
        if request.split_version is None:
            request = replace(request, split_version=self.split_version)
        encoding = None if encoder is None else (encoder, self.length_limit(encoder.max_positions))
        self._text_splits = TextSplits(self._row_store, request, self._split_settings(request), encoding)
        if encoding is not None:
            self._introduce(self._text_splits, (encoding[0].key, encoding[1]))
        return self._text_splits

    @property
    def text_splits(self) -> TextSplits:
        """The splits that were last prepared, or else those of the default request."""
        return self._text_splits or self.prepare()

    def check_for_training(self) -> None:
        """Require training rows from every source."""
        super().check_for_training()
        self.text_splits.selection.check_for_training()

    def length_limit(self, max_positions: int | None) -> LengthLimit:
        """Return the most tokens in a row or an episode, given the model's own limit."""
        limit = self.max_length or min(max_positions or DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH)
        require(
            limit <= (max_positions or limit), f"data.max_length={limit} is over the model's limit of {max_positions}."
        )
        return LengthLimit(limit, self.cut)

    # What the loaders and the report call

    def size(self, split: str) -> int:
        """Count the rows in a split, or in its sample if it has one."""
        return self.text_splits.size(split)

    def fetch(self, split: str, indices: Tensor) -> list[Row]:
        """Return a batch of tokenised rows."""
        return self.text_splits.token_rows(split, indices.tolist())

    def describe(self) -> Json:
        """Count the rows, once they are tokenised."""
        return {"source": self.path or "generated data", "generated": self.path is None, **self.text_splits.describe()}

    def account(self) -> Account | None:
        """Tell what became of the rows."""
        return self.text_splits.account()

    def scoring_note(self, split: str) -> str | None:
        """Say how many of the rows `validate` or `test` scores, and how to score them all."""
        if self.path is None:
            return None
        note = f"Scoring {self.size(split):,} of the {self.size('predict'):,} rows of {self.path}"
        if not self.scores_all_rows:
            if self.size(split) == self.size("predict"):
                return f"{note}."
            return f"{note}, from its {split} split. To score them all, add --data.score_all true."
        return f"{note}. It is not split, and data.max_rows and data.max_{split}_rows do not apply."

    @property
    def scores_all_rows(self) -> bool:
        """Whether every row belongs to the split that is scored, as `score_all` or the files' names say."""
        if self.scored_split is None:
            return False
        if self.score_all is not None:
            return self.score_all
        return {named_split(source.label, DATA_FILES) for source in self.sources} == {self.scored_split}

    # Lightning's hooks

    def setup(self, stage: str) -> None:
        """Take note of the command. The rows are read once an algorithm has said what they stand for."""
        is_refused = self.score_all and stage == "fit"
        require(not is_refused, "data.score_all is for test and validate: it leaves no rows to train on.")
        super().setup(stage)

    def train_dataloader(self) -> Loader:
        """Load the training split, by the sources' weights if they have any."""
        mix = self.text_splits.selection.mix
        return self._loader("train", Shuffle(self.seed, self.training_position, mix.order if mix else None))

    # Preparing

    @cached_property
    def _row_store(self) -> RowStore:
        key = None  # a user's own class may import or read anything
        if type(self).__module__.startswith("litpolicy."):
            settings = {name: value for name, value in self._given_arguments.items() if name not in _NOT_IN_ROWS}
            key = type(self).__qualname__, replace_tables(settings, content_hash)
        return RowStore(self.sources, self.source_rows, key, self.with_local_columns)

    def _split_settings(self, request: RowRequest) -> SplitSettings:
        assert request.split_version is not None
        return SplitSettings(
            fractions={"val": self.val_fraction, "test": self.test_fraction},
            sample_sizes={"val": self.max_val_rows, "test": self.max_test_rows},
            max_rows=self.max_rows,
            split_seed=self.split_seed,
            order_seed=self.seed,
            scored_split=self.scored_split,
            scores_all_rows=self.scores_all_rows,
            scores_trained_rows=bool(self.score_all) or self.search_task() is not None,
            stored_rule=stored_split_rule(self, request.split_version, request.reading),
            first_rows=request.first_rows,
        )

    def _introduce(self, splits: TextSplits, encoding: object) -> None:
        """Log the account, the splits and one row. Of rows that were already shown, log only splits that changed."""
        selection = splits.selection
        shown, self._introduced = self._introduced, (encoding, selection.counts())
        if shown == self._introduced:
            return
        is_new = shown is None or shown[0] != encoding
        if is_new:
            log.info(f"Data: {self.path or 'generated data'}")
        for warning in selection.warnings():
            self.warnings.add(warning)
        self.print_account()
        account = self.account()
        if account is not None:  # the report lists these with the warnings
            self.warnings.extend([line for line in account.warnings() if line not in self.warnings])
        for line in selection.source_lines() if is_new else ():
            log.info(line)
        log.info(f"Splits: {selection.sizes()}." + (f" {splits.first_row()}" if is_new else ""))

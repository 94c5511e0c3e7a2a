"""What every text DataModule shares: rows on disk, splits, and tokens once an algorithm brings its encoder."""

import hashlib
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
import pandas as pd
from torch import Tensor

from litpolicy.data.account import Account
from litpolicy.data.cache import cached_map, column, digest
from litpolicy.data.readers.files import DATA_FILES
from litpolicy.data.readers.in_memory import content_hash, replace_tables
from litpolicy.data.readers.sources import named_split
from litpolicy.data.text import tokens
from litpolicy.data.text.paths import DataPath, Source, read_sources
from litpolicy.data.text.sources import RowSource
from litpolicy.data.text.splits.record import PromptRecord
from litpolicy.data.text.splits.selection import Selection, SplitSettings
from litpolicy.data.text.splits.starts import start_contexts
from litpolicy.data.text.stored import Converted as Converted
from litpolicy.data.text.stored import StoredRows, store
from litpolicy.data.text.tally import Tally
from litpolicy.data.text.tokens import Encoded, Encoder, LengthLimit, Row
from litpolicy.errors import UsageError, require
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.rewards.signature import Reward
from litpolicy.runtime.messages import Remark, log
from litpolicy.runtime.storage.formats import VERSIONS
from litpolicy.runtime.storage.migrations import stored_split_rule
from litpolicy.runtime.types import Array, Json, Metrics

from .base import Data
from .loader import Loader, Shuffle

if TYPE_CHECKING:
    from datasets import Dataset

# What a row stands for: itself, a prompt for one answer, a request to be met with tools, the start of an environment's
# episode, the pairs among its answers, or those answers to be scored.
Reading = Literal["rows", "prompts", "requests", "starts", "pairs", "answers"]
DEFAULT_MAX_LENGTH = 4096
OTHER_TEXT = "For chats or prompts of your own, add --data TextData."
_NOT_IN_ROWS = (
    *("batch_size", "val_fraction", "test_fraction", "max_length", "over_length", "seed"),
    *("max_rows", "max_val_rows", "max_test_rows", "score_all"),
)


class TextRows(Data):
    """Rows of text. A subclass supplies `raw_rows` and `convert`, and perhaps metrics and rewards for the answers.

    Attributes:
        metric_names: What `score` and `review` return.
        stop_strings: Where an answer ends, unless the model's key is set.
        max_turns: Where an episode in the task's environment ends, unless the model's key is set.
        symbols: The tokens of the model `scratch`, which starts from nothing, each with its starting odds.
        has_control: Whether the starting weights are to answer as often as the trained ones, for `review`.
        predicts_alone: Whether `predict` writes the task's `predictions`, in place of the model's answers.
        holds_out_prompts: Whether scores are of prompts. A task with one prompt holds out something else.
        column_roles: The keys that a source's own `columns` may have.
        sources: The entries of `data.path`. Generated data has none.
        path: The path of the only source, or else a description of the sources.
        is_read_by_rewards: Tells whether a reward is given a column. The algorithm sets it.
        split_version: The version of the rule that splits the rows. A stored run keeps its own.
    """

    metric_names: tuple[str, ...] = ()
    stop_strings: ClassVar[tuple[str, ...]] = ()
    max_turns: ClassVar[int | None] = None
    column_roles: ClassVar[Collection[str]] = ()
    symbols: ClassVar[Mapping[str, float]] = {}
    has_control = False
    predicts_alone = False
    holds_out_prompts = True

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
        self.sources = read_sources(path, self.column_roles)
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
        self._inherited = PromptRecord()
        self._trained = PromptRecord()
        self._start_columns: frozenset[str] = frozenset()
        self.is_read_by_rewards: Callable[[str], bool] = lambda name: False
        self.reading: Reading = "rows"
        self._source_being_read: Source | None = None
        self._tokenised: Dataset | None = None  # one row for each chosen one, in the order of the files
        self._tokens_key: object = None
        self._encoder: Encoder | None = None

    # What a subclass supplies

    def raw_rows(self, source: Source | None) -> RowSource:
        """Find the raw rows of one source, or without one the task's own."""
        raise NotImplementedError

    def convert(self, row: Json) -> Converted:
        """Turn one raw row into an example. A `UsageError` gets the row's place put before it."""
        raise NotImplementedError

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

    def review(self, split: str, answers: Sequence[Answer]) -> Metrics:
        """Compute the task's metrics over the answers of all processes, each of which calls this with the same.

        The split is `control` for answers of the starting weights.
        """
        return {}

    def is_solved(self) -> bool:
        """Whether training has nothing left to find, and is to stop."""
        return False

    def baselines(self) -> dict[str, Metrics]:
        """Score the task's baselines on the test split."""
        return {}

    def predictions(self) -> pd.DataFrame:
        """Make all of `predict`'s table, whose column `row` counts the input's rows from 0."""
        raise NotImplementedError

    def prompt_format(self) -> Example:
        """Return a prompt with placeholders, for the model card."""
        raise NotImplementedError

    # What an algorithm calls

    def read_as(self, reading: Reading) -> None:
        """Choose what each row stands for. As the start of an episode, it needs no prompt of its own."""
        if reading != self.reading:
            self.reading = reading
            vars(self).pop("_stored", None)
            self.split_anew()

    def split_for(self, inherited: PromptRecord, start_columns: frozenset[str]) -> None:
        """Split the rows for a starting model with this record, and for an environment that reads these columns."""
        if inherited is not self._inherited or start_columns != self._start_columns:
            self._inherited = inherited
            self._trained = PromptRecord()
            self._start_columns = start_columns
            self.split_anew()

    def leave_out(self, trained: PromptRecord) -> None:
        """Keep the prompts that the weights have been trained on out of every score, and say what that changes."""
        selection = self._selection
        if self.split_version != VERSIONS["splits"] and selection.is_within(trained):
            return  # a stored run keeps its own held-out rows
        self._trained = trained
        before = selection.counts()
        selection.leave_out(trained)
        if self.scored_split is not None and selection.has_lost(self.scored_split):
            raise UsageError(
                f"The model was trained on every prompt of the {self.scored_split} split. Give it other rows, or add "
                "--data.score_all true to score trained rows."
            )
        if selection.counts() != before and self._tokenised is not None:
            self._report_splits()
            log.info(f"Splits: {selection.sizes()}.")

    def keep_first(self, rows: int) -> None:
        """Split only the first rows, as a run did that was trained before the others were added."""
        self._stored.passes[rows:] = False
        self.split_anew()

    def prompt_record(self) -> PromptRecord:
        """Return the prompts of each split, for the record of a model that is trained on them."""
        return self._selection.record() if self.holds_out_prompts else PromptRecord()

    def size(self, split: str) -> int:
        """Count the rows in a split, or in its sample if it has one. Tokenising may drop some."""
        return len(self._stored) if split == "predict" else len(self._selection.used[split])

    def examples(self, split: str, numbers: Sequence[int]) -> list[Example | None]:
        """Return rows of a split as text. Only `predict` has rows without a prompt."""
        return [self._example(row) for row in self._rows_of(split, numbers).tolist()]

    def token_rows(self, split: str, numbers: Sequence[int]) -> list[Row]:
        """Return rows of a split as tokens. Those of `predict` are not tokenised, and have only their numbers."""
        if split == "predict":
            return [Row(number, []) for number in numbers]
        places = self._places(self._rows_of(split, numbers)).tolist()
        return [tokens.row_of(number, self._tokens[place]) for number, place in zip(numbers, places, strict=True)]

    def prompt_groups(self, split: str) -> Array:
        """Give each row of a split a number that it shares with the rows which have its prompt."""
        groups: Array = self._selection.groups[self.file_rows(split)]
        return groups

    def source_names(self, split: str, numbers: Sequence[int]) -> list[str] | None:
        """Name the source of each of these rows, in a form fit for a metric's name. With one source, return None."""
        if len(self.sources) < 2:
            return None
        return [self.sources[source].name for source in self._stored.sources[self._rows_of(split, numbers)]]

    def random_row(self, seed: int) -> int:
        """Draw the number of one training row outside an epoch's order, by the sources' weights if they have any."""
        mix = self._selection.mix
        return seed % self.size("train") if mix is None else mix.random_row(seed)

    def file_rows(self, split: str) -> Array:
        """Number a split's rows as they are counted in the input, from 0."""
        return self._selection.used[split]

    def encode_row(self, row: int) -> tuple[str, Encoded]:
        """Tokenise any row of the input once more, for a preview. Returns its place too."""
        assert self._encoder is not None, "an algorithm must call `tokenise` first"
        example = self._example(row)
        problems = self._stored.notes.problems(np.array([row]))
        if problems or example is None:
            return self._stored.place(row), Encoded(problem=Remark(problems[0].reason, problems[0].remedy))
        return self._stored.place(row), self._encoder.encode(example, self.length_limit(self._encoder.max_positions))

    def fetch(self, split: str, indices: Tensor) -> list[Row]:
        """Return a batch of tokenised rows."""
        return self.token_rows(split, indices.tolist())

    def column_names(self, until: set[str]) -> list[str]:
        """List the columns that a reward can ask for. Rows may differ, so they are read until some have all shown."""
        columns: Json = {}
        for row in self._selection.chosen.tolist():
            example = self._example(row)
            if example is not None:
                columns.update(example.columns)
                if until <= columns.keys():
                    break
        return list(columns)

    def tokenise(self, encoder: Encoder) -> None:
        """Tokenise the rows as an algorithm learns from them. Drop and count those that it cannot use."""
        limit = self.length_limit(encoder.max_positions)
        selection = self._selection
        key = (self._stored.keys, digest(selection.in_order.tobytes()), encoder.key, limit)
        if key == self._tokens_key:
            return
        encode = partial(tokens.encode_batch, encoder, limit)
        rows = self._stored.dataset.select(selection.in_order)
        size = self._stored.dataset.data.nbytes * len(rows) // len(self._stored)
        self._tokenised = cached_map(key, tokens.SCHEMA, rows, encode, size)
        self._tokens_key = key
        self._encoder = encoder
        is_usable = column(self._tokens, "longest") > 0
        self._stored.require_rows(selection.in_order, is_usable, self._token_notes())
        usable = is_usable[self._places(selection.chosen)]
        selection.keep(usable)
        self._introduce(encoder, selection.chosen[usable][:1])

    def longest_row(self) -> int:
        """Return the most tokens in any tokenised sequence, or 0 before there is one."""
        return 0 if self._tokenised is None else int(column(self._tokens, "longest").max())

    def describe(self) -> Json:
        """Count the rows, once they are tokenised."""
        selection = self._selection
        members = np.concatenate(list(selection.members.values()))
        cut = int(self._token_notes().has_problem[self._places(members)].sum())
        kept = len(members) - cut
        trained = column(self._tokens, "digest")[self._places(selection.used["train"])].tobytes()
        if selection.mix is not None:
            trained += selection.mix.key
        facts = {
            "source": self.path or "generated data",
            "generated": self.path is None,
            "fingerprint": hashlib.sha256(trained).hexdigest()[:16],
            "rows": len(self._stored),
            "kept": kept,
            "cut": cut,
            "dropped": len(self._stored) - kept - cut,
            **selection.counts(),
        }
        if len(self.sources) > 1:
            facts["sources"] = selection.describe_sources()
        return facts

    def account(self) -> Account | None:
        """Tell what became of the rows. Tokenising them may add to that."""
        selection = self._selection
        unusable = self._stored.notes.problems(self._stored.notes.has_problem)
        account = Account(len(self._stored), sum(map(len, selection.members.values())), unusable)
        used = selection.in_order
        if self._tokenised is not None:
            is_usable = column(self._tokens, "longest") > 0
            used = selection.in_order[is_usable]
            notes = self._token_notes()
            account.dropped += notes.problems(~is_usable)
            account.partly_used += [*notes.problems(is_usable), *notes.remarks(is_usable)]
            account.unread += notes.unread(is_usable)
        account.dropped += selection.dropped()
        account.unscored += selection.unscored()
        account.partly_used += self._stored.notes.remarks(used)
        account.unread += [name for name in self._stored.notes.unread(used) if not self.is_read_by_rewards(name)]
        return account

    # Lightning's hooks, and what they call

    def setup(self, stage: str) -> None:
        """Check that training has rows from every source."""
        is_refused = self.score_all and stage == "fit"
        require(not is_refused, "data.score_all is for test and validate: it leaves no rows to train on.")
        super().setup(stage)
        if stage == "fit":
            self._selection.check_for_training()

    def train_dataloader(self) -> Loader:
        """Load the training split, by the sources' weights if they have any."""
        mix = self._selection.mix
        return self._loader("train", Shuffle(self.seed, self.training_position, mix.order if mix else None))

    def split_anew(self) -> None:
        """Forget the splits, and the tokens of their rows."""
        vars(self).pop("_selection", None)
        self._tokenised = None
        self._tokens_key = None

    def scoring_note(self, split: str) -> str | None:
        """Say how many of the rows `validate` or `test` scores, and how to score them all."""
        if self.path is None:
            return None
        note = f"Scoring {self.size(split):,} of the {len(self._stored):,} rows of {self.path}"
        if not self.scores_all_rows:
            if self.size(split) == len(self._stored):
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

    # Tokens

    @property
    def _tokens(self) -> "Dataset":
        assert self._tokenised is not None, "an algorithm must call `tokenise` first"
        return self._tokenised

    def _token_notes(self) -> Tally:
        return Tally(self._tokens, self._selection.in_order, self._stored.place)

    def _places(self, rows: Array) -> Array:
        """Find rows of the file among the tokenised ones."""
        return np.searchsorted(self._selection.in_order, rows)

    def length_limit(self, max_positions: int | None) -> LengthLimit:
        """Return the most tokens in a row or an episode, given the model's own limit."""
        limit = self.max_length or min(max_positions or DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH)
        require(
            limit <= (max_positions or limit), f"data.max_length={limit} is over the model's limit of {max_positions}."
        )
        return LengthLimit(limit, self.cut)

    def _introduce(self, encoder: Encoder, row: Array) -> None:
        """Log the account and the splits, and show one row as the model sees it."""
        log.info(f"Data: {self.path or 'generated data'}")
        self._report_splits()
        for line in self._selection.source_lines():
            log.info(line)
        sequences = tokens.row_of(0, self._tokens[self._places(row).item()]).sequences
        shown = tokens.marked(sequences[-1], encoder.tokeniser)
        log.info(f"Splits: {self._selection.sizes()}. {encoder.title}:\n{textwrap.indent(shown, '  | ', bool)}")

    def _report_splits(self) -> None:
        for warning in self._selection.warnings():
            self.warnings.add(warning)
        self.print_account()
        account = self.account()
        if account is not None:  # the report lists these with the warnings
            self.warnings.extend([line for line in account.warnings() if line not in self.warnings])

    # Reading and splitting

    @cached_property
    def _stored(self) -> StoredRows:
        """The converted rows of all sources."""
        keys = []
        parts = []
        sources: Sequence[Source | None] = self.sources
        for source in sources or [None]:
            self._source_being_read = source
            raw = self.raw_rows(source)
            key, part = store(
                self._key(source, raw), raw, self.convert, source.label if source else "The generated data"
            )
            keys.append(key)
            parts.append(part)
        self._source_being_read = None
        return StoredRows(keys, parts, self.sources)

    def _key(self, source: Source | None, raw: RowSource) -> int | None:
        """Hash all that a source's converted rows depend on. A user's own class may import or read anything."""
        if not type(self).__module__.startswith("litpolicy."):
            return None
        left_out = (*_NOT_IN_ROWS, "path") if source else _NOT_IN_ROWS
        settings = {key: value for key, value in self._given_arguments.items() if key not in left_out}
        settings["reading"] = self.reading
        own = source and (source.label, source.columns, len(self.sources) > 1)
        return digest(repr((type(self).__qualname__, replace_tables(settings, content_hash), own, raw.key)))

    def _rows_of(self, split: str, numbers: Sequence[int]) -> Array:
        """Find rows of a split among all those that were read."""
        indices = np.array(list(numbers), np.int64)
        return indices if split == "predict" else self._selection.used[split][indices]

    def _example(self, row: int) -> Example | None:
        return self._stored.example(row)

    @cached_property
    def _selection(self) -> Selection:
        self._stored.require_rows(np.arange(len(self._stored)), self._stored.passes)
        settings = SplitSettings(
            fractions={"val": self.val_fraction, "test": self.test_fraction},
            sample_sizes={"val": self.max_val_rows, "test": self.max_test_rows},
            max_rows=self.max_rows,
            split_seed=self.split_seed,
            order_seed=self.seed,
            scored_split=self.scored_split,
            scores_all_rows=self.scores_all_rows,
            scores_trained_rows=bool(self.score_all) or not self.holds_out_prompts,
            stored_rule=stored_split_rule(self),
        )
        prompts = self._stored.prompts()
        if self.reading == "starts" and not self._stored.groups.any() and not prompts.differ_by_context():
            rows = (example.columns if example else {} for example in self._stored.examples())
            requests = column(self._stored.dataset, "request")
            prompts = self._stored.prompts(start_contexts(rows, requests, self._start_columns))
        selection = Selection(self._stored, prompts, self.sources, settings, self._inherited)
        selection.leave_out(self._trained)
        return selection

"""`TextData`: the user's own conversations, pairs or plain text."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal

from litpolicy.data.roles import require_known_roles
from litpolicy.data.text.columns.mapping import require_a_label, require_a_winner, require_no_gold, require_used_roles
from litpolicy.data.text.conversion import RowConverter, TextOptions
from litpolicy.data.text.layouts.pictures import USUAL_NAMES
from litpolicy.data.text.layouts.shapes import RESPONSE_HEADING, ROLES, RowReader
from litpolicy.data.text.pairs.ratings import PAIR_ROLES
from litpolicy.data.text.pairs.winners import WinnerValue, are_distinct_values, check_winner_values
from litpolicy.data.text.paths import DataPath, Source
from litpolicy.data.text.sources import find_rows, generated_rows
from litpolicy.data.text.stored import Reading, SourceRows
from litpolicy.errors import UsageError, require
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.types import Json
from litpolicy.tasks.outcome import Outcome
from litpolicy.tasks.preferences.wording import pair_headline, pair_remarks

from .text_rows import TextRows


class TextData(TextRows):
    """Rows with messages, prompt and completion, query, text or chosen, or in the ShareGPT or Alpaca form.

    Args:
        path: JSON Lines, JSON, CSV, Parquet or a workbook: a file, archive, folder, glob, hf:// URL or Hub data set id.
            Or a list of them, whose entries may be mappings of path, weight, columns, name and subset. From Python,
            also a list of dicts, a Dataset or a DataFrame.
        subset: The configuration of a Hub data set that has several.
        encoding: The encoding of text files, such as cp1250. Unset: it is detected.
        columns: The column for a role, where its name is not found by itself, or a dotted path into one, such as
            data.answers.0.text. The roles are messages, prompt, completion, text, instruction, input, system, history,
            tools, images, chosen, rejected, label and chat_template_kwargs. Rewards get the role answer under that
            name. The role weight names the field or column that is false or 0 in a turn or row that is not trained.
            Preferences also have answers, rating, rank, winner, chosen_rating, rejected_rating and margin. A role that
            would have no effect is refused.
        winner_values: The value of winner that says the first answer is better, that for the second, and perhaps that
            of a tie. Of two numbers the nearer wins, and halfway is a tie, so [-3, 3] reads a signed scale. Unset: the
            winner must name an answer's letter, digit or column.
        label_values: The label of a good answer, that of a bad one, and perhaps that of neither. Of two numbers the
            nearer counts, and halfway is neither, so [5, 1] reads five stars. Unset: true and false, 1 and 0 or -1,
            or words such as thumbs_up and thumbs_down.
        ignore: Columns, and fields of turns, that are not to be read as any role or mark. Rewards still get them.
        system_prompt: Replaces or adds the system message, or goes before a string prompt. Empty removes it.
        max_image_size: The longest side of a picture, in pixels, as the model gets it. A smaller one costs fewer
            tokens or less time. Unset: as the model's processor has it.
        fetch_images: Download the pictures that rows give as http or https URLs, from whatever hosts those name.
        max_length: The most tokens in a row. Unset: the model's limit, up to 4,096.
        over_length: Whether a longer row loses its end or is dropped. Both are counted. A pair is never cut.
        max_rows: Use at most this many rows, drawn at random.
        val_fraction: The share of the data that selects the best weights, unless it has that split.
        test_fraction: The share of the data that is scored once, unless it has that split.
        max_val_rows: Validate on a fixed sample of at most this many rows. Unset: on the whole split.
        max_test_rows: Test on a fixed sample of at most this many rows. Unset: on the whole split.
        score_all: Whether test and validate score every row of path, unsplit, even those that were trained on. Unset:
            if the file is named after their split, they score every row that was not.
        batch_size: Rows in one process's batch.
        seed: Seeds the order, and draws other splits. Unset: the run's seed orders the rows, and does not move a split.
    """

    column_roles = (*ROLES, *PAIR_ROLES)

    def __init__(
        self,
        path: DataPath = None,
        *,
        subset: str | None = None,
        encoding: str | None = None,
        columns: dict[str, str] | None = None,
        winner_values: list[WinnerValue] | None = None,
        label_values: list[WinnerValue] | None = None,
        ignore: list[str] | None = None,
        system_prompt: str | None = None,
        max_image_size: int | None = None,
        fetch_images: bool = False,
        max_length: int | None = None,
        over_length: Literal["cut", "drop"] = "cut",
        max_rows: int | None = None,
        val_fraction: float = 0.05,
        test_fraction: float = 0.05,
        max_val_rows: int | None = None,
        max_test_rows: int | None = None,
        score_all: bool | None = None,
        batch_size: int = 8,
        seed: int | None = None,
    ) -> None:
        super().__init__(
            path,
            max_length=max_length,
            cut=over_length == "cut",
            max_rows=max_rows,
            batch_size=batch_size,
            val_fraction=val_fraction,
            test_fraction=test_fraction,
            seed=seed,
            encoding=encoding,
            max_val_rows=max_val_rows,
            max_test_rows=max_test_rows,
            score_all=score_all,
        )
        self.remember_arguments()
        self.subset = subset
        self.columns = columns or {}
        self.winner_values = winner_values
        self.label_values = label_values
        self.ignore = ignore or []
        self.system_prompt = system_prompt
        self.max_image_size = max_image_size
        self.fetch_images = fetch_images
        require(max_image_size is None or max_image_size >= 1, "data.max_image_size must be at least 1.")
        self._converters: dict[tuple[Source | None, Reading], RowConverter] = {}
        if winner_values is not None:
            check_winner_values(winner_values)
        require(
            label_values is None or are_distinct_values(label_values),
            "data.label_values takes the label of a good answer, another of a bad one, and perhaps a third of neither.",
        )
        require_known_roles(self.columns, TextData.column_roles)

    def source_rows(self, source: Source | None, reading: Reading) -> SourceRows:
        """Recognise each row's layout. Rows with the same prompt stay in one split."""
        converter = self._converter(source, reading)
        return SourceRows(converter.rows, converter.convert, converter.advise)

    def generate(self) -> Iterable[Json]:
        """Yield a subclass's own rows, for when there is no `path`."""
        raise UsageError("TextData has no built-in rows. Set data.path.")

    def check_for_training(self) -> None:
        """Check that training uses every role that is mapped. A file that is only scored or answered may lack some."""
        super().check_for_training()
        sources: list[Source | None] = [*self.sources] or [None]
        own = {source: source.columns for source in self.sources if source.columns is not None}
        mappings: list[tuple[dict[str, str], list[Source | None]]] = [(own[source], [source]) for source in own]
        if len(own) < len(sources):
            mappings.append((self.columns, [source for source in sources if source not in own]))
        for columns, mapped in mappings:
            needed = {role: name for role, name in columns.items() if role != "system" or self.system_prompt is None}
            require_used_roles(needed, self._used_readers(mapped))
            if self._has_no_use_for_golds():
                require_no_gold(columns)
        if self.winner_values:
            require_a_winner(self._used_readers(sources))
        if self.label_values:
            require_a_label(self._used_readers(sources))

    def headline(self, outcome: Outcome) -> str:
        """Put a result on pairs beside the rule that the longer answer wins."""
        return pair_headline(outcome) or super().headline(outcome)

    def remarks(self, outcome: Outcome) -> list[str]:
        """Explain the metrics of pairs."""
        return pair_remarks(outcome)

    def prompt_format(self) -> Example:
        """Return a prompt in the form of the first row, with none of its text."""
        (first,) = self.text_splits.examples("train", [0])
        assert first is not None
        as_string = RowReader({"prompt": "{prompt}"}, {}).example(self.system_prompt if first.prompt else None)
        if not isinstance(first.prompt, list):
            return as_string
        example = RowReader({"instruction": "{prompt}"}, {}).example(self.system_prompt)
        if not first.plain_prompt:
            return replace(example, plain_prompt=None)
        is_alpaca = first.plain_prompt.endswith(RESPONSE_HEADING)
        return example if is_alpaca else replace(example, plain_prompt=str(as_string.prompt))

    def system_text(self) -> str | None:
        """Return `system_prompt`."""
        return self.system_prompt

    def _has_no_use_for_golds(self) -> bool:
        """Whether nothing reads the column `answer`. That is known once an algorithm has had the rows tokenised."""
        splits = self.text_splits
        is_known = splits.encoding is not None and self._reads_only_known_columns
        return is_known and not splits.request.is_given_away("answer")

    @property
    def _reads_only_known_columns(self) -> bool:
        """Whether no code of a user's subclass may read the other columns."""
        return type(self) is TextData

    def _converter(self, source: Source | None, reading: Reading) -> RowConverter:
        """Find a source's files, Hub data set or table, or else a subclass's own rows, once for each reading."""
        if (source, reading) in self._converters:
            return self._converters[source, reading]
        if source is None:
            rows = generated_rows(self.seed, self.generate)
        else:
            names = [*self.columns.values(), *USUAL_NAMES, *(name for names in ROLES.values() for name in names)]
            rows = find_rows(replace(source, subset=source.subset or self.subset), names, self.file_options)
        columns = self.columns if source is None or source.columns is None else source.columns
        options = TextOptions(
            columns,
            self.winner_values,
            self.ignore,
            self.system_prompt,
            tracks_columns=self._reads_only_known_columns,
            fetch_images=self.fetch_images,
            is_source_mapped=columns is not self.columns,
            label_values=self.label_values,
        )
        return self._converters.setdefault((source, reading), RowConverter(rows, reading, options))

    def _used_readers(self, sources: Iterable[Source | None]) -> Iterator[RowReader]:
        for source in sources:
            yield from self._converter(source, self.text_splits.request.reading).used_readers()

"""`TextData`: the user's own conversations, pairs or plain text."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Literal, NamedTuple

from litpolicy.data.text.layouts.completeness import check_answers, check_context, check_prompt, check_weight
from litpolicy.data.text.layouts.mapping import require_a_winner, require_used_roles
from litpolicy.data.text.layouts.marks import are_verdicts, is_good
from litpolicy.data.text.layouts.shapes import ROLES, RowReader
from litpolicy.data.text.layouts.solutions import without_solution
from litpolicy.data.text.layouts.survey import ROWS_LOOKED_AT, Survey
from litpolicy.data.text.pairs.ratings import PAIR_ROLES
from litpolicy.data.text.pairs.reader import PairReader
from litpolicy.data.text.pairs.rows import joining_rated_rows, prompt_stems
from litpolicy.data.text.pairs.winners import WinnerValue, check_winner_values
from litpolicy.data.text.paths import DataPath, Source
from litpolicy.data.text.prompts import Prompt, prompt_of
from litpolicy.data.text.sources import RowSource, find_rows, generated_rows
from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.messages import Remark
from litpolicy.runtime.types import Json
from litpolicy.tasks.outcome import Outcome
from litpolicy.tasks.preferences.wording import pair_headline, pair_remarks

from .text_rows import Converted, TextRows

_ONLY_PROMPTS = ("prompts", "requests", "starts")  # the readings under which the model writes its own answers
_REJECTED = Remark("their rejected answer is not trained")
_MAY_BE_BAD = Remark(
    "their label seems to name a class, so it does not keep them from being trained",
    "If it marks their answer as bad, set data.columns.label to its column.",
)


class _Labels(NamedTuple):
    """What the first rows of a source show of its labels."""

    are_verdicts: bool
    are_two_valued: bool


class TextData(TextRows):
    """Rows with messages, prompt and completion, query, text or chosen, or in the ShareGPT or Alpaca form.

    Args:
        path: JSON Lines, JSON, CSV or Parquet: a file, folder, glob, hf:// URL or Hub data set id. Or a list of them,
            whose entries may be mappings of path, weight, columns, name and subset. From Python, also a Dataset or a
            DataFrame.
        subset: The configuration of a Hub data set that has several.
        encoding: The encoding of text files, such as cp1250. Unset: it is detected.
        columns: The column for a role, where its name is not found by itself. The roles are messages, prompt,
            completion, text, instruction, input, system, history, tools, chosen, rejected, label and
            chat_template_kwargs. The role weight names the field or column that is false or 0 in a turn or row that
            is not trained. Preferences also have answers, rating, rank, winner, chosen_rating, rejected_rating and
            margin. A role that would have no effect is refused.
        winner_values: The value of winner that says the first answer is better, that for the second, and perhaps that
            of a tie. Of two numbers the nearer wins, and halfway is a tie, so [-3, 3] reads a signed scale. Unset: the
            winner must name an answer's letter, digit or column.
        ignore: Columns, and fields of turns, that are not to be read as any role or mark. Rewards still get them.
        system_prompt: Replaces or adds the system message, or goes before a string prompt. Empty removes it.
        max_length: The most tokens in a row. Unset: the model's limit, up to 4,096.
        over_length: Whether a longer row loses its end or is dropped. Both are counted. A pair is never cut.
        max_rows: Use at most this many rows, drawn at random.
        val_fraction: The share of rows that selects the best weights, unless the data has that split.
        test_fraction: The share of rows that is scored once, unless the data has that split.
        max_val_rows: Validate on a fixed sample of at most this many rows. Unset: on the whole split.
        max_test_rows: The same for the test.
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
        ignore: list[str] | None = None,
        system_prompt: str | None = None,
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
        self.ignore = ignore or []
        self.system_prompt = system_prompt
        self._labels_by_source: dict[Source | None, _Labels] = {}
        self._stems_by_source: dict[Source | None, dict[str, str]] = {}
        self._surveys: dict[Source | None, Survey] = {}
        if winner_values is not None:
            check_winner_values(winner_values)
        roles = TextData.column_roles
        unknown = sorted(set(self.columns) - set(roles))
        require(not unknown, f"data.columns has no role {listing(unknown)}. The roles are: {listing(roles)}.")

    def raw_rows(self, source: Source | None) -> RowSource:
        """Find a source's files, Hub data set or table, or else a subclass's own rows."""
        if source is None:
            rows = generated_rows(self.seed, self.generate)
        else:
            names = [*self.columns.values(), *(name for names in ROLES.values() for name in names)]
            rows = find_rows(replace(source, subset=source.subset or self.subset), names, self.file_options)
        self._surveys.setdefault(source, Survey(rows.rows))
        return joining_rated_rows(rows, self._pair_reader) if self.reading == "pairs" else rows

    def generate(self) -> Iterable[Json]:
        """Yield a subclass's own rows, for when there is no `path`."""
        raise UsageError("TextData has no built-in rows. Set data.path.")

    def convert(self, row: Json) -> Converted:
        """Recognise a row's shape. Rows with the same prompt stay in one split."""
        return self._convert(self._reader(row))

    def _reader(self, row: Json) -> RowReader:
        """Choose the reader. That of pairs also finds the better answer for SFT, and the prompt within two texts."""
        if self.reading in ("pairs", "answers"):
            return self._pair_reader(row)
        may_be_judged = self.winner_values or {"winner", "chosen", "chosen_rating"} & set(self._columns)
        if self.reading == "rows" and may_be_judged:
            reader = self._pair_reader(row)
            if reader.is_judged():
                return reader
        single = RowReader(row, self._columns, self.ignore, self._survey)
        is_prompt_hidden = self.reading in ("prompts", "requests") and single.has_only_two_texts()
        return self._pair_reader(row) if is_prompt_hidden else single

    def _convert(self, reader: RowReader) -> Converted:
        """Read a row, and check that nothing which it needs is left out."""
        converted = self._convert_pairs(reader) if isinstance(reader, PairReader) else self._convert_single(reader)
        converted = self._with_prompt(converted, reader)
        example = converted.example
        problem = reader.problem
        if example is not None and (self.reading != "starts" or any(_said(example))):
            problem = check_prompt(reader, example) or problem
            if self.reading in ("rows", "pairs"):
                check_answers(reader, example)
                check_context(reader, example)
        if self.reading != "answers":
            problem = check_weight(reader, by_name=self.reading not in _ONLY_PROMPTS) or problem
        if problem is not None:
            return replace(converted, problem=problem.reason, remedy=problem.remedy, remarks=(), read=None)
        return replace(converted, remarks=(*converted.remarks, *reader.remarks))

    def _convert_single(self, reader: RowReader) -> Converted:
        example = reader.start(self.system_prompt) if self.reading == "starts" else reader.example(self.system_prompt)
        if self.reading in _ONLY_PROMPTS:
            is_prompt_only = example.completion is None and not reader.peek("messages")
            example, cuts = without_solution(
                example, has_tools=self.reading != "prompts", is_prompt_only=is_prompt_only
            )
            reader.remarks += cuts
        if self.reading == "starts":
            return Converted(example, read=reader.read)
        if not "".join(_said(example)).strip():
            return Converted(None, "", "they have no prompt or text")
        remarks = [_REJECTED] if reader.cell("rejected") else []
        has_label = self.reading == "rows" and reader.peek("label") not in (None, "")
        if has_label and example.prompt is not None and example.completion:
            if "label" in self._columns or self._labels().are_verdicts:
                example = replace(example, is_bad=not _verdict(reader.cell("label")))
            elif is_good(reader.peek("label")) is False and self._labels().are_two_valued:
                remarks.append(_MAY_BE_BAD)
        return Converted(example, remarks=tuple(remarks), read=self.columns_read_by(reader))

    def _with_prompt(self, converted: Converted, reader: RowReader) -> Converted:
        """Say what a row asks, in the same way under every algorithm."""
        example = converted.example
        if example is not None and example.prompt is None and reader.peek("rejected"):
            with suppress(UsageError):  # its prompt is what the two texts share
                as_pair = self._convert_pairs(self._pair_reader(reader.row))
                return replace(converted, group=as_pair.group, prompt=as_pair.prompt or prompt_of(as_pair.example))
        system = reader.peek("system") if self.system_prompt is None else self.system_prompt
        return replace(
            converted, prompt=converted.prompt or prompt_of(example, system if isinstance(system, str) else "")
        )

    def _convert_pairs(self, reader: PairReader) -> Converted:
        example = reader.comparison(self.system_prompt)
        converted = Converted(example)
        problem = reader.problem
        if reader.opening is not None and not reader.opening.is_marked:
            group = self._prompt_stems().get(reader.opening.text) or json.dumps(reader.row, default=str)
            converted = replace(converted, group=group, prompt=Prompt([group]))
        elif example is not None and not "".join(_said(example)).strip():
            problem = problem or Remark("they have no prompt")
        if problem is not None:
            return replace(converted, problem=problem.reason, remedy=problem.remedy)
        remarks = (_REJECTED,) if self.reading == "rows" else ()
        return replace(converted, remarks=remarks, read=self.columns_read_by(reader))

    def _pair_reader(self, row: Json) -> PairReader:
        return PairReader(row, self._columns, self.ignore, self._survey, self.winner_values)

    def _prompt_stems(self) -> dict[str, str]:
        source = self._source_being_read
        if source not in self._stems_by_source:
            self._stems_by_source[source] = prompt_stems(self.raw_rows(source), self._pair_reader)
        return self._stems_by_source[source]

    def columns_read_by(self, reader: RowReader) -> set[str] | None:
        """Name the columns that were read, unless a subclass's own code may read any."""
        return reader.read if type(self) is TextData else None

    def setup(self, stage: str) -> None:
        """Check that training uses every role that is mapped. A file that is only scored or answered may lack some."""
        super().setup(stage)
        if stage != "fit" or type(self).convert is not TextData.convert:  # a subclass may read roles in its own way
            return
        sources: list[Source | None] = [*self.sources] or [None]
        own = {source: source.columns for source in self.sources if source.columns is not None}
        mappings: list[tuple[dict[str, str], list[Source | None]]] = [(own[source], [source]) for source in own]
        if len(own) < len(sources):
            mappings.append((self.columns, [source for source in sources if source not in own]))
        for columns, mapped in mappings:
            needed = {role: name for role, name in columns.items() if role != "system" or self.system_prompt is None}
            require_used_roles(needed, self._used_readers(mapped))
        if self.winner_values:
            require_a_winner(self._used_readers(sources))
        self._source_being_read = None

    def _used_readers(self, sources: Iterable[Source | None]) -> Iterator[RowReader]:
        """Read some sources once more, and yield each row's reader."""
        for source in sources:
            self._source_being_read = source
            for _, row, _ in self.raw_rows(source).rows():
                reader = self._reader(row)
                self._convert(reader)
                yield reader

    def headline(self, outcome: Outcome) -> str:
        """Put a result on pairs beside the rule that the longer answer wins."""
        return pair_headline(outcome) or super().headline(outcome)

    def remarks(self, outcome: Outcome) -> list[str]:
        """Explain the metrics of pairs."""
        return pair_remarks(outcome)

    def prompt_format(self) -> Example:
        """Return a prompt in the form of the first row, with none of its text."""
        (first,) = self.examples("train", [0])
        assert first is not None
        if not isinstance(first.prompt, list):
            return RowReader({"prompt": "{prompt}"}, {}).example(self.system_prompt if first.prompt else None)
        example = RowReader({"instruction": "{prompt}"}, {}).example(self.system_prompt)
        return example if first.plain_prompt else replace(example, plain_prompt=None)

    @property
    def _columns(self) -> dict[str, str]:
        """The mapped columns of the source that is being read."""
        source = self._source_being_read
        return self.columns if source is None or source.columns is None else source.columns

    @property
    def _survey(self) -> Survey | None:
        """What is known of the columns of the source that is being read."""
        return self._surveys.get(self._source_being_read)

    def _labels(self) -> _Labels:
        """Look at the labels of the source that is being read, once."""
        source = self._source_being_read
        if source not in self._labels_by_source:
            first = self._first_labels(self.raw_rows(source))
            are_two_valued = all(is_good(label) is not None for label, _ in first)
            self._labels_by_source[source] = _Labels(are_verdicts(first), are_two_valued)
        return self._labels_by_source[source]

    def _first_labels(self, raw: RowSource) -> list[tuple[object, str]]:
        """List the labels of the first rows, each with the text of its row's answer."""
        labelled = []
        with suppress(UsageError):  # a bad row is reported with its place, when its turn comes
            for _, row, _ in islice(raw.rows(), ROWS_LOOKED_AT):
                reader = RowReader(row, self._columns, self.ignore, self._survey)
                answer = reader.example(None).completion
                if answer and reader.peek("label") not in (None, ""):
                    text = answer if isinstance(answer, str) else answer[-1]["content"]
                    labelled.append((reader.peek("label"), text))
        return labelled


def _said(example: Example) -> list[str]:
    """List the texts of a row's prompt, without any system message."""
    asked = example.asked
    turns = asked if isinstance(asked, list) else [{"role": "user", "content": asked or ""}]
    return [turn["content"] for turn in turns if turn["role"] != "system"]


def _verdict(label: object) -> bool:
    verdict = is_good(label)
    require(
        verdict is not None,
        f"its label is {brief(label, 40)}, not true or false. If that column does not say whether the answer is good, "
        "list it in data.ignore.",
    )
    return bool(verdict)

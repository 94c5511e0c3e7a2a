"""Turn the rows of a user's source into examples, in whichever of the usual layouts each row is."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from litpolicy.data.cache import digest
from litpolicy.data.pictures.loading import PictureLoader
from litpolicy.data.roles import ColumnError
from litpolicy.errors import UsageError
from litpolicy.lm.pictures.picture import Picture
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.messages import Remark
from litpolicy.runtime.types import Json

from .columns.advice import Advice, first_rows
from .columns.named import with_named_layout
from .layouts.completeness import check_answers, check_context, check_prompt, check_weight
from .layouts.dotted import open_columns
from .layouts.pictures import marked_text, with_marks
from .layouts.shapes import RowReader
from .layouts.solutions import without_solution
from .layouts.survey import Survey
from .pairs.labels import Labels, label_column
from .pairs.reader import PairReader
from .pairs.rows import joining_rated_rows, prompt_stems
from .pairs.winners import WinnerValue
from .prompts import Prompt, prompt_of
from .sources import PlacedRow, RowSource, folder_of
from .stored import ONLY_PROMPTS, Converted, Reading

_REJECTED = Remark("their rejected answer is not trained")


@dataclass(frozen=True)
class TextOptions:
    """The keys that decide how one source's rows are read. `TextData` documents each.

    Attributes:
        tracks_columns: Whether the columns that are not read here are unread. A user's own task may read any.
        is_source_mapped: Whether `columns` are the source's own, in place of `data.columns`.
    """

    columns: dict[str, str] = field(default_factory=dict)
    winner_values: list[WinnerValue] | None = None
    ignore: list[str] = field(default_factory=list)
    system_prompt: str | None = None
    tracks_columns: bool = True
    is_source_mapped: bool = False
    fetch_images: bool = False
    label_values: list[WinnerValue] | None = None


class RowConverter:
    """Converts the rows of one source. Where a row can be read in two ways, it looks at the others.

    Attributes:
        rows: The rows to convert. Read as pairs, the rated answers to one prompt are joined into one row.
    """

    def __init__(self, rows: RowSource, reading: Reading, options: TextOptions) -> None:
        self._reading = reading
        self._options = options
        self._given = rows
        self._survey = Survey(self._opened_rows, is_generated=rows.is_generated)
        self._loader = PictureLoader(may_fetch=options.fetch_images)
        self.rows = self._surveyed = rows  # the second are read without opening any picture
        self._labels = Labels(lambda: (self._row_reader(row) for _, row, _ in rows.rows()), options.label_values)
        if reading == "pairs":
            self.rows = joining_rated_rows(rows, self._pair_reader, self._picture_tokens)
            self._surveyed = joining_rated_rows(rows, self._pair_reader, _pictures_as_given)

    def used_readers(self) -> Iterator[RowReader]:
        """Convert the rows once more, and yield each row's reader, which knows the roles that it used."""
        return (reader for reader, _ in self._read_again())

    def convert(self, row: Json) -> Converted:
        """Recognise a row's shape. Rows with the same prompt stay in one split."""
        try:
            reader = self._reader(row)
            converted = self._convert(reader)
        except UsageError as error:
            raise UsageError(self._with_advice(error, row)) from error
        if converted.example is not None and (reader.column_of("images") or reader.pictures.given):
            converted = self._with_pictures(converted, converted.example, reader)
        example = converted.example
        if example is not None and reader.gold:
            converted = replace(converted, example=replace(example, columns=example.columns | reader.gold))
        return replace(converted, parts=reader.passed_over) if reader.passed_over else converted

    def advise(self) -> str:
        """Say how the first rows might be read, unless the options as they are can read them."""
        rows = first_rows(self._given.rows())
        if not rows or self._can_read(rows, self._options.columns, None):
            return ""
        advice = self._advice(rows)
        return f"{advice.columns} {advice.flags}"

    def _with_advice(self, error: UsageError, row: Json) -> str:
        """Add flags that cure a refusal, if any are found. One about columns lists them in any case."""
        advice = self._advice([*first_rows(self._given.rows()), row])
        if isinstance(error, ColumnError):
            return f"{error.cause} {advice.columns} {advice.flags or error.remedy}".strip()
        return f"{str(error).removesuffix('.')}. {advice.columns} {advice.flags}" if advice.flags else str(error)

    def _advice(self, rows: list[Json]) -> Advice:
        options = self._options
        can_read = partial(self._can_read, rows)
        return Advice(rows, self._reading, options.columns, options.is_source_mapped, options.ignore, can_read)

    def _can_read(self, rows: list[Json], columns: dict[str, str], winner_values: list[WinnerValue] | None) -> bool:
        """Whether other keys refuse none of some rows, use every mapped role, and leave something to train on."""
        options = replace(self._options, columns=columns, winner_values=winner_values or self._options.winner_values)
        trial = RowConverter(RowSource(None, lambda: (("", row, None) for row in rows)), self._reading, options)
        unused = columns.keys() - self._options.columns.keys()
        is_usable = False
        try:
            for reader, converted in trial._read_again():
                unused -= reader.used_roles()
                example = None if converted.problem else converted.example
                is_usable |= example is not None and (self._reading in ONLY_PROMPTS or bool(example.completion))
        except UsageError:
            return False
        return is_usable and not unused

    def _read_again(self) -> Iterator[tuple[RowReader, Converted]]:
        for _, row, _ in self._surveyed.rows():
            reader = self._reader(row)
            yield reader, self._convert(reader)

    def _opened_rows(self) -> Iterator[PlacedRow]:
        """Yield the rows with a column for each dotted path, and for all else within the columns that those enter."""
        for place, row, split in self._given.rows():
            opened = open_columns(row, self._mapping(row)[0].values())
            rest = {name: cell for cells in opened.passed_over.values() for name, cell in cells.items()}
            yield place, row | rest | opened.found, split

    def _mapping(self, row: Json) -> tuple[dict[str, str], list[WinnerValue] | None]:
        """Return the roles and the winner's values for a row: the user's, and else those of a layout known by name."""
        columns, winner_values = with_named_layout(row, self._reading, self._options.columns, self._options.ignore)
        return columns, self._options.winner_values or winner_values

    def _with_pictures(self, converted: Converted, example: Example, reader: RowReader) -> Converted:
        """Read a row's pictures, and have their content in all that tells the row from others."""
        pictures = self._pictures(reader)
        prompt = converted.prompt or prompt_of(example)
        request = [marked_text(turn, pictures) for turn in prompt.request]
        return replace(
            converted,
            example=replace(with_marks(example, pictures), columns=reader.columns_for_rewards()),
            group=marked_text(converted.group, pictures),
            prompt=Prompt(request, marked_text(prompt.context, pictures)),
            files=self._loader.take_files(),
        )

    def _pictures(self, reader: RowReader) -> list[Picture]:
        return [self._loader.load(given, folder_of(reader.row)) for given in reader.pictures.given]

    def _picture_tokens(self, reader: RowReader) -> list[int]:
        return [picture.token for picture in self._pictures(reader)]

    def _reader(self, row: Json) -> RowReader:
        """Choose the reader. That of pairs also finds the better answer for SFT, and the prompt within two texts."""
        if self._reading in ("pairs", "answers"):
            return self._pair_reader(row)
        if self._reading == "labelled":
            return self._labelled_reader(row)
        columns, winner_values = self._mapping(row)
        may_be_judged = winner_values or {"winner", "chosen", "chosen_rating"} & set(columns)
        if self._reading == "rows" and may_be_judged:
            reader = self._pair_reader(row)
            if reader.is_judged():
                return reader
        single = self._row_reader(row)
        is_prompt_hidden = self._reading in ("prompts", "requests") and single.has_only_two_texts()
        return self._pair_reader(row) if is_prompt_hidden else single

    def _labelled_reader(self, row: Json) -> RowReader:
        """Choose between several answers that are compared, and one that has a label."""
        several = self._pair_reader(row)
        if several.has_two_answers:
            return several
        single = self._row_reader(row)
        return several if several.has_listed_answers and label_column(single) is None else single

    def _convert(self, reader: RowReader) -> Converted:
        """Read a row, and check that nothing which it needs is left out."""
        converted = self._convert_pairs(reader) if isinstance(reader, PairReader) else self._convert_single(reader)
        converted = self._with_prompt(converted, reader)
        example = converted.example
        problem = reader.problem
        if example is not None and (self._reading != "starts" or any(_said(example))):
            problem = check_prompt(reader, example) or problem
            if self._reading in ("rows", "pairs", "labelled"):
                check_answers(reader, example)
                check_context(reader, example)
        if self._reading != "answers":
            problem = check_weight(reader, by_name=self._reading not in ONLY_PROMPTS) or problem
        if problem is not None:
            return replace(converted, problem=problem.reason, remedy=problem.remedy, remarks=(), read=None)
        return replace(converted, remarks=(*converted.remarks, *reader.remarks))

    def _convert_single(self, reader: RowReader) -> Converted:
        example = (
            reader.start(self._options.system_prompt)
            if self._reading == "starts"
            else reader.example(self._options.system_prompt)
        )
        if self._reading in ONLY_PROMPTS:
            is_prompt_only = example.completion is None and not reader.peek("messages")
            example, cuts = without_solution(
                example, has_tools=self._reading != "prompts", is_prompt_only=is_prompt_only
            )
            reader.remarks += cuts
        if self._reading == "starts":
            return Converted(example, read=reader.read)
        if not "".join(_said(example)).strip():
            return Converted(None, "", "they have no prompt or text")
        remarks = [_REJECTED] if reader.cell("rejected") else []
        if self._reading == "labelled":
            example = replace(example, is_bad=self._labels.is_bad(reader))
        elif self._reading == "rows" and example.prompt is not None and example.completion:
            example = replace(example, is_bad=self._labels.rules_out(reader))
        return Converted(example, remarks=tuple(remarks), read=self._columns_read_by(reader))

    def _with_prompt(self, converted: Converted, reader: RowReader) -> Converted:
        """Say what a row asks, in the same way under every algorithm."""
        example = converted.example
        if example is not None and example.prompt is None and reader.peek("rejected"):
            with suppress(UsageError):  # its prompt is what the two texts share
                as_pair = self._convert_pairs(self._pair_reader(reader.row))
                return replace(converted, group=as_pair.group, prompt=as_pair.prompt or prompt_of(as_pair.example))
        system = reader.peek("system") if self._options.system_prompt is None else self._options.system_prompt
        return replace(
            converted, prompt=converted.prompt or prompt_of(example, system if isinstance(system, str) else "")
        )

    def _convert_pairs(self, reader: PairReader) -> Converted:
        example = reader.comparison(self._options.system_prompt)
        converted = Converted(example)
        problem = reader.problem
        if reader.opening is not None and not reader.opening.is_marked:
            stem = self._prompt_stems.get(reader.opening.text) or json.dumps(reader.columns_for_rewards(), default=str)
            group = "".join(reader.pictures.listed) + stem
            converted = replace(converted, group=group, prompt=Prompt([group]))
        elif example is not None and not "".join(_said(example)).strip():
            problem = problem or Remark("they have no prompt")
        if problem is not None:
            return replace(converted, problem=problem.reason, remedy=problem.remedy)
        remarks = (_REJECTED,) if self._reading == "rows" else ()
        return replace(converted, remarks=remarks, read=self._columns_read_by(reader))

    def _row_reader(self, row: Json) -> RowReader:
        return RowReader(row, self._mapping(row)[0], self._options.ignore, self._survey)

    def _pair_reader(self, row: Json) -> PairReader:
        columns, winner_values = self._mapping(row)
        return PairReader(row, columns, self._options.ignore, self._survey, winner_values)

    def _columns_read_by(self, reader: RowReader) -> set[str] | None:
        return reader.read if self._options.tracks_columns else None

    @cached_property
    def _prompt_stems(self) -> dict[str, str]:
        return prompt_stems(self._surveyed, self._pair_reader)


def _pictures_as_given(reader: RowReader) -> list[int]:
    return [digest(given if isinstance(given, str | bytes) else repr(given)) for given in reader.pictures.given]


def _said(example: Example) -> list[str]:
    """List the texts of a row's prompt, without any system message."""
    asked = example.asked
    turns = asked if isinstance(asked, list) else [{"role": "user", "content": asked or ""}]
    return [turn["content"] for turn in turns if turn["role"] != "system"]

"""What must be known of a source's other rows to read its pairs."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from litpolicy.data.cache import Spool
from litpolicy.data.readers.files import column_key
from litpolicy.data.text.layouts.completeness import check_answers, check_prompt, check_weight
from litpolicy.data.text.layouts.pictures import has_references
from litpolicy.data.text.layouts.shapes import SHAPES
from litpolicy.data.text.sources import PlacedRow, RowSource, at_place, with_cells
from litpolicy.errors import UsageError, require
from litpolicy.runtime.types import Json

from .implicit import stems
from .ratings import MAX_ANSWERS, number_in
from .reader import PairReader

ReaderFactory = Callable[[Json], PairReader]
PictureKey = Callable[[PairReader], object]  # is equal for two rows that have the same pictures
_PICTURE_IN_ANSWER = "a rated answer has a picture in a tool's result. Give such answers as chosen and rejected."


def joining_rated_rows(source: RowSource, make_reader: ReaderFactory, identify: PictureKey) -> RowSource:
    """Where each row has one rated answer, make one row of all that have the same prompt and the same pictures.

    Their answers are held in memory.
    """

    def rows() -> Iterator[PlacedRow]:
        remaining = source.rows()
        for place, row, split in remaining:
            if _can_be_joined(_reader_at(place, row, make_reader)):
                yield from _joined(chain([(place, row, split)], remaining), make_reader, identify)
            else:
                yield place, row, split

    return replace(source, rows=rows)


def _can_be_joined(reader: PairReader) -> bool:
    return reader.is_one_rated_answer and any(reader.peek(role) is not None for role in SHAPES)


def _reader_at(place: str, row: Json, make_reader: ReaderFactory) -> PairReader:
    with at_place(place):
        return make_reader(row)


def _joined(rows: Iterator[PlacedRow], make_reader: ReaderFactory, identify: PictureKey) -> Iterator[PlacedRow]:
    first_rows = Spool()  # which may have pictures in them
    joined: dict[str, tuple[int, Json]] = {}
    for place, row, split in rows:
        reader = _reader_at(place, row, make_reader)
        if not _can_be_joined(reader):
            yield place, row, split
            continue
        role = "rating" if reader.peek("rating") is not None else "rank"
        with at_place(place):
            example = reader.example(None)
            rating = number_in(reader.peek(role))
            check_answers(reader, example)
            require(not has_references(example.completion), _PICTURE_IN_ANSWER)
            problem = reader.problem or check_prompt(reader, example) or check_weight(reader, by_name=True)
            pictures = identify(reader)
        if problem is not None:  # alone, it is dropped and counted
            yield place, row, split
            continue
        cells = with_cells(row, {column_key(name): cell for name, cell in row.items()})
        key = json.dumps([example.prompt, pictures, example.tools, split, cells.get("split")], default=str)
        answers = reader.column_of("answers") or "answers"
        ratings = str(reader.column_of(role))
        if key not in joined:
            joined[key] = first_rows.put((place, cells, split)), {answers: [], ratings: []}
        lists = joined[key][1]
        lists[answers].append(example.completion)
        lists[ratings].append(rating)
        require(len(lists[answers]) <= MAX_ANSWERS, f"{place}: its prompt has more than {MAX_ANSWERS} answers.")
    for first, lists in joined.values():
        place, cells, split = first_rows.get(first)
        yield place, with_cells(cells, cells | lists), split


def prompt_stems(source: RowSource, make_reader: ReaderFactory) -> dict[str, str]:
    """Group the prompts that had to be guessed from the common start of two texts."""
    openings = set()
    for _, row, _ in source.rows():
        with suppress(UsageError):  # a bad row is reported with its place, when its turn comes
            reader = make_reader(row)
            reader.comparison(None)
            if reader.opening is not None and not reader.opening.is_marked:
                openings.add(reader.opening.text)
    return stems(openings)

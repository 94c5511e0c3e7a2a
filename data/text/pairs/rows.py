"""What must be known of a source's other rows to read its pairs."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain

from litpolicy.data.readers.files import column_key
from litpolicy.data.text.layouts.completeness import check_answers, check_prompt, check_weight
from litpolicy.data.text.sources import PlacedRow, RowSource
from litpolicy.errors import UsageError, require
from litpolicy.runtime.types import Json

from .implicit import stems
from .ratings import MAX_ANSWERS, number_in
from .reader import PairReader

ReaderFactory = Callable[[Json], PairReader]


def joining_rated_rows(source: RowSource, make_reader: ReaderFactory) -> RowSource:
    """Where each row has one rated answer, make one row of all that have the same prompt. Those are held in memory."""

    def rows() -> Iterator[PlacedRow]:
        remaining = source.rows()
        for place, row, split in remaining:
            if make_reader(row).is_one_rated_answer:
                yield from _joined(chain([(place, row, split)], remaining), make_reader)
            else:
                yield place, row, split

    return RowSource(source.key, rows)


def _joined(rows: Iterator[PlacedRow], make_reader: ReaderFactory) -> Iterator[PlacedRow]:
    joined: dict[str, PlacedRow] = {}
    for place, row, split in rows:
        reader = make_reader(row)
        if not reader.is_one_rated_answer:
            yield place, row, split
            continue
        role = "rating" if reader.peek("rating") is not None else "rank"
        try:
            example = reader.example(None)
            rating = number_in(reader.peek(role))
            check_answers(reader, example)
            problem = reader.problem or check_prompt(reader, example) or check_weight(reader, by_name=True)
        except UsageError as error:
            raise UsageError(f"{place}: {error}") from error
        if problem is not None:  # alone, it is dropped and counted
            yield place, row, split
            continue
        cells = {column_key(name): cell for name, cell in row.items()}
        key = json.dumps([example.prompt, example.tools, split, cells.get("split")], default=str)
        answers = reader.column_of("answers") or "answers"
        ratings = str(reader.column_of(role))
        _, whole, _ = joined.setdefault(key, (place, cells | {answers: [], ratings: []}, split))
        whole[answers].append(example.completion)
        whole[ratings].append(rating)
        require(len(whole[answers]) <= MAX_ANSWERS, f"{place}: its prompt has more than {MAX_ANSWERS} answers.")
    yield from joined.values()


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

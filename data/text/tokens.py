"""Rows as tokens: what an algorithm's encoder makes of them, and how that is kept on disk."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from litpolicy.data.cache import digest
from litpolicy.errors import require
from litpolicy.lm.packing import Tokens, distinct_tokens, shared_length
from litpolicy.lm.pictures.picture import FIRST_PICTURE_TOKEN, Picture, pictures_among
from litpolicy.lm.tokenising import Example, Tokeniser
from litpolicy.runtime.messages import Remark, counted
from litpolicy.runtime.types import Array, Json

from .layouts.pictures import MAX_PICTURES
from .sources import at_place
from .stored import example_at
from .tally import Notes

SCHEMA = pa.schema(
    {
        "tokens": pa.large_binary(),  # three bytes for each: twice its id, plus 1 for a target
        "spans": pa.list_(pa.int32()),  # for each sequence, how many tokens it takes from the one before, and adds
        "pairs": pa.string(),
        "longest": pa.int32(),  # 0 for a row that is dropped
        "notes": pa.string(),
        "digest": pa.int64(),
    }
)
_PLACE_VALUES = np.array([1, 1 << 8, 1 << 16], np.int64)
_FIRST_PICTURE = (1 << 23) - MAX_PICTURES  # the last ids that fit stand for a row's distinct pictures, in their order
_TOO_MANY_TOKENS = f"the tokenizer has more than the limit of {_FIRST_PICTURE:,} tokens."
_GREEN = "\x1b[32m"
_PLAIN = "\x1b[0m"


class Pair(NamedTuple):
    """A better and a worse answer, each as some of its row's sequences. A labelled answer is one side alone."""

    chosen: list[int]
    rejected: list[int]
    margin: float = 0.0
    longer_wins: float = 0.5  # 1 if the chosen answer has more characters, 0 if it has fewer, and otherwise a half

    @property
    def sequences(self) -> list[int]:
        """Those of both answers."""
        return [*self.chosen, *self.rejected]


@dataclass(frozen=True)
class Row:
    """One row of a batch. It may have several sequences, such as the turns of a chat whose template rewrites them."""

    number: int  # within its split
    sequences: list[Tokens]
    pairs: list[Pair] = field(default_factory=list)


@dataclass(frozen=True)
class LengthLimit:
    """How long the data lets a row be."""

    tokens: int
    cut: bool  # whether a longer row may lose its end, or is dropped


@dataclass(frozen=True)
class Encoded:
    """A tokenised row. With a problem and sequences it counts as cut, and without sequences as dropped."""

    sequences: list[Tokens] = field(default_factory=list)
    problem: Remark | None = None
    context: str = ""  # whatever else is learned from, which therefore belongs in the data's fingerprint
    remarks: list[Remark] = field(default_factory=list)  # on whatever of the row is not learned as it stands
    unread: list[str] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)


class Encoder(Protocol):
    """What an algorithm gives the data, to have the rows tokenised in the form that it learns from."""

    @property
    def tokeniser(self) -> Tokeniser:
        """The model's tokeniser."""

    @property
    def max_positions(self) -> int | None:
        """The longest sequence that the model takes."""

    @property
    def key(self) -> object:
        """Changes whenever the result of `encode` might."""

    @property
    def title(self) -> str:
        """What the row that is shown before training is called."""

    def encode(self, example: Example, limit: LengthLimit) -> Encoded:
        """Tokenise one row."""


def encode_batch(encoder: Encoder, limit: LengthLimit, batch: pa.Table) -> Json:
    """Tokenise stored rows into the columns of `SCHEMA`. A row that is dropped keeps its place."""
    columns: dict[str, list[object]] = {name: [] for name in SCHEMA.names}
    for row, place in enumerate(batch.column("place").to_pylist()):
        example = example_at(batch, row)
        assert example is not None
        with at_place(place):
            encoded = encoder.encode(example, limit)
        sequences = encoded.sequences
        content = b"".join(tokens.ids.tobytes() + tokens.is_target.tobytes() for tokens in sequences)
        packed, spans = _packed(sequences, example.pictures)
        columns["tokens"].append(packed)
        columns["spans"].append(spans)
        columns["pairs"].append(json.dumps(encoded.pairs))
        columns["longest"].append(_longest(encoded))
        columns["notes"].append(Notes(encoded.problem, encoded.remarks, encoded.unread).stored())
        columns["digest"].append(digest(content + encoded.context.encode(errors="replace")))
    return columns


def _packed(sequences: list[Tokens], pictures: Sequence[Picture]) -> tuple[bytes, list[int]]:
    """Write each sequence without what it shares with the one before, as the forks of a chat do."""
    packed = []
    spans = []
    before = np.zeros(0, np.int64)
    for tokens in sequences:
        ids = tokens.ids.copy()
        is_text = ids < FIRST_PICTURE_TOKEN
        require(ids.max(initial=0, where=is_text) < _FIRST_PICTURE, _TOO_MANY_TOKENS)
        for number, picture in enumerate(dict.fromkeys(pictures), _FIRST_PICTURE):
            ids[ids == picture.token] = number
        words = 2 * ids + tokens.is_target
        shared = shared_length(before, words)
        packed.append(words[shared:].astype("<u4").view(np.uint8).reshape(-1, 4)[:, :3].tobytes())
        spans += [shared, len(words) - shared]
        before = words
    return b"".join(packed), spans


def _longest(encoded: Encoded) -> int:
    """Count the most tokens that must be in one pass together."""
    together = [[encoded.sequences[index] for index in pair.sequences] for pair in encoded.pairs]
    return max(map(distinct_tokens, together or [[tokens] for tokens in encoded.sequences]), default=0)


def row_of(number: int, stored: Json, pictures: Sequence[Picture]) -> Row:
    """Read one stored row, given the pictures of its example."""
    waiting = np.frombuffer(stored["tokens"], np.uint8).reshape(-1, 3) @ _PLACE_VALUES
    words = waiting[:0]
    sequences = []
    for shared, added in zip(stored["spans"][::2], stored["spans"][1::2], strict=True):
        words = np.concatenate([words[:shared], waiting[:added]])
        waiting = waiting[added:]
        ids = words >> 1
        for stored_id, picture in enumerate(dict.fromkeys(pictures), _FIRST_PICTURE):
            ids[ids == stored_id] = picture.token
        sequences.append(Tokens(ids, words % 2 == 1))
    return Row(number, sequences, pairs_in(stored["pairs"]))


def pairs_in(stored: str) -> list[Pair]:
    """Read the pairs of a stored row."""
    return [Pair(*fields) for fields in json.loads(stored)]


def marked(tokens: Tokens, tokeniser: Tokeniser, *, brief: bool = False, colour: bool = False) -> str:
    """Decode a sequence with its trained spans in brackets. `brief` leaves out the middle of any long span."""
    start, end = (f">>>{_GREEN}", f"{_PLAIN}<<<") if colour else (">>>", "<<<")
    edges = np.flatnonzero(np.diff(tokens.is_target)) + 1
    parts = []
    for ids, flags in zip(np.split(tokens.ids, edges), np.split(tokens.is_target, edges), strict=True):
        text = printable("".join(_shown(ids, tokeniser)))
        if brief and len(text) > 700:
            text = f"{text[:400]} […] {text[-250:]}"
        parts.append(f"{start}{text}{end}" if flags[0] else text)
    return "".join(parts)


def _shown(ids: Array, tokeniser: Tokeniser) -> Iterator[str]:
    """Decode tokens, with the size of each picture and the number of its tokens in place of those."""
    while pictures := pictures_among(ids):
        start = int((ids == pictures[0].token).argmax())
        length = len(tokeniser.pictures.expansion(pictures[0]).ids)
        width, height = pictures[0].size
        yield f"{tokeniser.decode(ids[:start])}[picture {width}×{height}, {counted(length, 'token')}]"
        ids = ids[start + length :]
    yield tokeniser.decode(ids)


def printable(text: str) -> str:
    """Spell out the characters that a terminal would hide or obey."""
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)

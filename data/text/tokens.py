"""Rows as tokens: what an algorithm's encoder makes of them, and how that is kept on disk."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from litpolicy.data.cache import digest
from litpolicy.errors import UsageError, require
from litpolicy.lm.packing import Tokens, distinct_tokens, shared_length
from litpolicy.lm.tokenising import Example, Tokeniser
from litpolicy.runtime.messages import Remark
from litpolicy.runtime.types import Json

from .stored import unpacked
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
_GREEN = "\x1b[32m"
_PLAIN = "\x1b[0m"


class Pair(NamedTuple):
    """A better and a worse answer, each as some of its row's sequences."""

    chosen: list[int]
    rejected: list[int]
    margin: float
    longer_wins: float  # 1 if the chosen answer has more characters, 0 if it has fewer, and otherwise a half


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


def encode_batch(encoder: Encoder, limit: LengthLimit, batch: Mapping[str, list[Any]]) -> Json:
    """Tokenise stored rows into the columns of `SCHEMA`. A row that is dropped keeps its place."""
    columns: dict[str, list[object]] = {name: [] for name in SCHEMA.names}
    for place, example in zip(batch["place"], map(unpacked, batch["example"]), strict=True):
        assert example is not None
        try:
            encoded = encoder.encode(example, limit)
        except UsageError as error:
            raise UsageError(f"{place}: {error}") from error
        sequences = encoded.sequences
        content = b"".join(tokens.ids.tobytes() + tokens.is_target.tobytes() for tokens in sequences)
        packed, spans = _packed(sequences)
        columns["tokens"].append(packed)
        columns["spans"].append(spans)
        columns["pairs"].append(json.dumps(encoded.pairs))
        columns["longest"].append(_longest(encoded))
        columns["notes"].append(Notes(encoded.problem, encoded.remarks, encoded.unread).stored())
        columns["digest"].append(digest(content + encoded.context.encode(errors="replace")))
    return columns


def _packed(sequences: list[Tokens]) -> tuple[bytes, list[int]]:
    """Write each sequence without what it shares with the one before, as the forks of a chat do."""
    packed = []
    spans = []
    before = np.zeros(0, np.int64)
    for tokens in sequences:
        require(tokens.ids.max(initial=0) < 1 << 23, "the tokenizer has more than the limit of 8,388,608 tokens.")
        words = 2 * tokens.ids + tokens.is_target
        shared = shared_length(before, words)
        packed.append(words[shared:].astype("<u4").view(np.uint8).reshape(-1, 4)[:, :3].tobytes())
        spans += [shared, len(words) - shared]
        before = words
    return b"".join(packed), spans


def _longest(encoded: Encoded) -> int:
    """Count the most tokens that must be in one pass together."""
    together = [[encoded.sequences[index] for index in (*pair.chosen, *pair.rejected)] for pair in encoded.pairs]
    return max(map(distinct_tokens, together or [[tokens] for tokens in encoded.sequences]), default=0)


def row_of(number: int, stored: Json) -> Row:
    """Read one stored row."""
    waiting = np.frombuffer(stored["tokens"], np.uint8).reshape(-1, 3) @ _PLACE_VALUES
    words = waiting[:0]
    sequences = []
    for shared, added in zip(stored["spans"][::2], stored["spans"][1::2], strict=True):
        words = np.concatenate([words[:shared], waiting[:added]])
        waiting = waiting[added:]
        sequences.append(Tokens(words >> 1, words % 2 == 1))
    return Row(number, sequences, [Pair(*fields) for fields in json.loads(stored["pairs"])])


def marked(tokens: Tokens, tokeniser: Tokeniser, *, brief: bool = False, colour: bool = False) -> str:
    """Decode a sequence with its trained spans in brackets. `brief` leaves out the middle of any long span."""
    start, end = (f">>>{_GREEN}", f"{_PLAIN}<<<") if colour else (">>>", "<<<")
    edges = np.flatnonzero(np.diff(tokens.is_target)) + 1
    parts = []
    for ids, flags in zip(np.split(tokens.ids, edges), np.split(tokens.is_target, edges), strict=True):
        text = printable(tokeniser.decode(ids))
        if brief and len(text) > 700:
            text = f"{text[:400]} […] {text[-250:]}"
        parts.append(f"{start}{text}{end}" if flags[0] else text)
    return "".join(parts)


def printable(text: str) -> str:
    """Spell out the characters that a terminal would hide or obey."""
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)

"""Rows as text: what a task makes of a raw row, and how that is kept on disk."""

import json
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from litpolicy.data.cache import cached_rows, column, digest, file_state, fresh_rows, joined
from litpolicy.data.readers.files import column_key
from litpolicy.data.readers.records import MAX_ROW_CHARACTERS, TOO_LONG
from litpolicy.data.splits import split_index
from litpolicy.errors import UsageError, require
from litpolicy.lm.pictures.picture import Picture
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.messages import Remark, progress
from litpolicy.runtime.types import Array, Json

from .layouts.pictures import MAX_PICTURES, TOO_MANY
from .paths import Source
from .prompts import Prompt, PromptKeys, prompt_of
from .sources import RowSource, with_cells
from .tally import Notes, Tally

if TYPE_CHECKING:
    from datasets import Dataset

SCHEMA = pa.schema(
    {
        "example": pa.large_binary(),
        "place": pa.string(),
        "group": pa.int64(),
        "request": pa.int64(),
        "openings": pa.large_list(pa.int64()),
        "context": pa.int64(),
        "split": pa.int8(),
        "notes": pa.string(),
        "pictures": pa.large_list(pa.int64()),  # the token of each
        "embedded": pa.large_list(pa.uint8()),  # the bytes of those that have no file. Unlike binary, it is not copied.
        "files": pa.large_list(pa.large_string()),  # that were read for the row
        "file_states": pa.large_list(pa.int64()),
    }
)
# What a row stands for: itself, a prompt for one answer, a request to be met with tools, the start of an environment's
# episode, the pairs among its answers, those answers to be scored, or answers that are each good or bad.
Reading = Literal["rows", "prompts", "requests", "starts", "pairs", "answers", "labelled"]
ONLY_PROMPTS = ("prompts", "requests", "starts")  # the readings under which the model writes its own answers
_DEFAULTS = vars(Example(None))


@dataclass(frozen=True)
class Converted:
    """What a task makes of a raw row."""

    example: Example | None  # None: there is not even a prompt to answer
    group: str = ""  # rows of one group, such as an episode, are never in different splits. Empty: the row's prompt.
    problem: str = ""  # why the row is not to be trained on or scored
    remedy: str = ""  # a sentence that names the key which would keep such rows
    remarks: tuple[str | Remark, ...] = ()  # what the account of the input is to count, though the row is used
    read: Collection[str] | None = None  # the columns that were read, in lower case; None if that is not known
    prompt: Prompt | None = None  # what the row asks, where the task knows that better than its example shows
    files: Mapping[Path, int] = field(default_factory=dict)  # that were read for it, each with its `file_state`
    parts: Json = field(default_factory=dict)  # the rest of the columns that were read only in part, by its paths


class SourceRows(NamedTuple):
    """The raw rows of one source, and what turns each into an example. A `UsageError` gets the row's place added."""

    raw: RowSource
    convert: Callable[[Json], Converted]
    advise: Callable[[], str] = str  # tells how the rows might be read, once none of them could be used


class StoredRows:
    """The converted rows of all sources, one source after another.

    Args:
        keys: What each part is stored under.
        parts: The rows of each source, or else the generated ones.
        advisers: The `advise` of each.

    Attributes:
        sources: The index of each row's source.
        groups: The key of each row's group, or 0 if the task gives it none.
        stated: The `split_index` that the data gives each row.
        passes: Whether each row is without a problem.
        has_pictures: Whether each row has any.
    """

    def __init__(
        self, keys: list[int], parts: list["Dataset"], sources: list[Source], advisers: list[Callable[[], str]]
    ) -> None:
        self.keys = keys
        self.dataset = joined(parts)
        self.notes = Tally(self.dataset, np.arange(len(self)), self.place)
        self.sources: Array = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        self.groups = column(self.dataset, "group")
        self.stated = column(self.dataset, "split")
        self.passes: Array = ~self.notes.has_problem
        self.has_pictures: Array = pc.list_value_length(self.dataset.data.column("pictures")).to_numpy() > 0
        self._sources = sources
        self._advisers = advisers

    def __len__(self) -> int:
        return len(self.dataset)

    def place(self, row: int) -> str:
        """Name a row's place in its file, for a message."""
        return str(self.dataset.data.column("place")[row].as_py())

    def example(self, row: int) -> Example | None:
        """Return one row as text."""
        return example_at(self.dataset.data.table, row)

    def examples(self) -> Iterator[Example | None]:
        """Yield every row as text."""
        return map(self.example, range(len(self)))

    def pictures(self, row: int) -> list[Picture]:
        """List the pictures of one row."""
        example = self.example(row) if self.has_pictures[row] else None
        return example.pictures if example else []

    def prompts(self, contexts: Array | None = None) -> PromptKeys:
        """Return the rows' prompts. `contexts` stand in for their own."""
        openings = self.dataset.data.column("openings").combine_chunks()
        return PromptKeys(
            column(self.dataset, "request"),
            column(self.dataset, "context") if contexts is None else contexts,
            openings.flatten().to_numpy(),
            openings.value_parent_indices().to_numpy(),
        )

    def require_rows(self, rows: Array, is_usable: Array, token_notes: Tally | None = None) -> None:
        """Refuse a source of which none of these rows is usable, and give the reasons."""
        sources = self.sources
        emptied = np.setdiff1d(sources[rows], sources[rows[is_usable]])
        if not len(emptied):
            return
        source = emptied[0]
        dropped = self.notes.problems(self.notes.has_problem & (sources == source))
        if token_notes is not None:
            dropped += token_notes.problems(sources[rows] == source)
        reasons = " ".join(f"Dropped {entry.with_remedy()}" for entry in dropped)
        whose = f" of {self._sources[source].label}" if len(self._sources) > 1 else ""
        raise UsageError(f"No row{whose} is left to use. {reasons} {self._advisers[source]()}".strip())


def store(key: int | None, source: SourceRows, name: str) -> tuple[int, "Dataset"]:
    """Return a source's converted rows, with a key that changes whenever they do. `name` is for a message.

    With a key, they come from the cache if they are there, unless the file of a picture has changed since. Without one,
    they are made anew and named by their content.
    """
    rows = partial(_converted_rows, source.raw, source.convert)
    if key is None:
        return fresh_rows(SCHEMA, rows, name)
    dataset = cached_rows(key, SCHEMA, rows, name)
    states = np.fromiter((file_state(file.as_py()) for file in _flattened(dataset, "files")), np.int64)
    if not np.array_equal(states, _flattened(dataset, "file_states").to_numpy()):
        dataset = cached_rows((key, digest(states.tobytes())), SCHEMA, rows, name)
    return digest(repr(key).encode() + _flattened(dataset, "pictures").to_numpy().tobytes()), dataset


def _flattened(dataset: "Dataset", name: str) -> pa.ChunkedArray:
    return pc.list_flatten(dataset.data.column(name))


def _converted_rows(source: RowSource, convert: Callable[[Json], Converted]) -> Iterator[Json]:
    """Convert raw rows into the columns of `SCHEMA`."""
    for place, raw, split in progress(source.rows(), "Reading", "row"):
        try:
            keyed = {column_key(name): value for name, value in raw.items()}
            row = with_cells(raw, keyed | raw)  # `Answer` is `answer` too
            result = convert(row)
            example, embedded = _packed(result.example)
        except UnicodeEncodeError as error:
            raise UsageError(f"{place} holds half of a Unicode character (a lone surrogate).") from error
        except UsageError as error:
            raise UsageError(f"{place}: {error}") from error
        prompt = result.prompt or prompt_of(result.example)
        *openings, request = prompt.request_keys()
        yield {
            "example": example,
            "place": place,
            "group": digest(result.group) if result.group else 0,
            "request": request,
            "openings": openings,
            "context": digest(prompt.context),
            "split": split_index(split or row.get("split"), place),
            "notes": _notes(result, raw).stored(),
            "pictures": [picture.token for picture in result.example.pictures] if result.example else [],
            "embedded": np.frombuffer(embedded, np.uint8),
            "files": list(map(str, result.files)),
            "file_states": list(result.files.values()),
        }


def _packed(example: Example | None) -> tuple[bytes, bytearray]:
    """Write an example as compressed JSON, without its defaults. So the columns that repeat its text are free.

    Also returns the bytes of its embedded pictures, of which the JSON has only the bounds.
    """
    fields = None
    embedded = bytearray()
    if example is not None:
        fields = {name: value for name, value in vars(example).items() if name == "prompt" or value != _DEFAULTS[name]}
        sources: dict[Picture, object] = {}
        for picture in dict.fromkeys(example.pictures):
            if isinstance(picture.source, Path):
                sources[picture] = str(picture.source.absolute())
            else:
                sources[picture] = len(embedded), len(embedded) + len(picture.source)
                embedded += picture.source
        require(len(sources) <= MAX_PICTURES, TOO_MANY)
        if sources:
            fields["pictures"] = [(picture.token, picture.size, sources[picture]) for picture in example.pictures]
    text = json.dumps(fields, ensure_ascii=False, default=str)
    require(len(text) <= 4 * MAX_ROW_CHARACTERS, f"it {TOO_LONG}")  # its text, and its columns again
    return zlib.compress(text.encode()), embedded


def example_at(rows: pa.Table, row: int) -> Example | None:
    """Read a stored example. The bytes of its pictures stay where they are."""
    fields = json.loads(zlib.decompress(rows.column("example")[row].as_py()))
    if fields is None:
        return None
    if "pictures" in fields:
        embedded = rows.column("embedded")[row].values.to_numpy().data
        fields["pictures"] = [
            Picture(token, (width, height), Path(source) if isinstance(source, str) else embedded[slice(*source)])
            for token, (width, height), source in fields["pictures"]
        ]
    return Example(**fields)


def _notes(result: Converted, raw: Json) -> Notes:
    problem = Remark(result.problem, result.remedy) if result.problem else None
    remarks = [Remark(remark) if isinstance(remark, str) else remark for remark in result.remarks]
    if result.read is None:
        return Notes(problem, remarks)
    filled = [name for name, cell in (raw | result.parts).items() if cell is not None and cell != ""]
    return Notes(problem, remarks, [name for name in filled if column_key(name) not in (*result.read, "split")])

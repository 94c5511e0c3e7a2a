"""`TextData`: the user's own conversations, pairs or plain text."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from litpolicy.errors import UsageError, listing, require
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.types import Json

from .base import Converted, TextRows
from .shapes import ROLES, to_example
from .sources import RowSource, find_rows, generated_rows


class TextData(TextRows):
    """Rows with messages, prompt and completion, query or text, or in the ShareGPT or Alpaca form.

    Args:
        path: JSON Lines, JSON, CSV or Parquet: a file, folder, glob, hf:// URL or Hub data set id.
        subset: The configuration of a Hub data set that has several.
        encoding: The encoding of text files, such as cp1250. Unset: it is detected.
        columns: The column for a role, where its name is not found by itself. The roles are messages, prompt,
            completion, text, instruction, input, system, history and tools.
        system_prompt: Replaces or adds the system message, or goes before a string prompt. Empty removes it.
        max_length: The most tokens in a row. Unset: the model's limit, up to 4,096.
        over_length: Whether a longer row loses its end or is dropped. Both are counted.
        max_rows: Use at most this many rows, drawn at random.
        val_fraction: The share of rows that selects the best weights, unless the data has that split.
        test_fraction: The share of rows that is scored once, unless the data has that split.
        batch_size: Rows in one process's batch.
        seed: Seeds the splits and the order. Unset: the run's seed.
    """

    def __init__(
        self,
        path: str | None = None,
        *,
        subset: str | None = None,
        encoding: str | None = None,
        columns: dict[str, str] | None = None,
        system_prompt: str | None = None,
        max_length: int | None = None,
        over_length: Literal["cut", "drop"] = "cut",
        max_rows: int | None = None,
        val_fraction: float = 0.05,
        test_fraction: float = 0.05,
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
        )
        self.remember_arguments()
        self.subset = subset
        self.columns = columns or {}
        self.system_prompt = system_prompt
        unknown = set(self.columns) - set(ROLES)
        require(not unknown, f"data.columns has no role {listing(sorted(unknown))}. The roles are: {listing(ROLES)}.")

    def source(self) -> RowSource:
        """Find the files or the Hub data set, or else a subclass's own rows."""
        if self.path is None:
            return generated_rows(self.seed, self.generate)
        names = [*self.columns.values(), *(name for names in ROLES.values() for name in names)]
        return find_rows(self.path, self.subset, names, self.file_options)

    def generate(self) -> Iterable[Json]:
        """Yield a subclass's own rows, for when there is no `path`."""
        raise UsageError("TextData has no built-in rows. Set data.path.")

    def convert(self, row: Json) -> Converted:
        """Recognise a row's shape. Rows with the same prompt stay in one split."""
        example = to_example(row, self.columns, self.system_prompt)
        asked = example.asked
        turns = asked if isinstance(asked, list) else [{"role": "user", "content": asked or ""}]
        said = [turn["content"] for turn in turns if turn["role"] != "system"]
        if not "".join(said).strip():
            return Converted(None, "", "they have no prompt or text")
        return Converted(example, json.dumps(asked, default=str))

    def prompt_format(self) -> Example:
        """Return a prompt in the form of the first row, with none of its text."""
        (first,) = self.examples("train", [0])
        assert first is not None
        if not isinstance(first.prompt, list):
            return to_example({"prompt": "{prompt}"}, {}, self.system_prompt if first.prompt else None)
        example = to_example({"instruction": "{prompt}"}, {}, self.system_prompt)
        return example if first.plain_prompt else replace(example, plain_prompt=None)

"""Choose which text rows are used, the split of each, and the sample of a held-out split that is scored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from litpolicy.datamodules.account import Entry
from litpolicy.datamodules.mixing import Mix, interleaved
from litpolicy.datamodules.readers.files import DATA_FILES
from litpolicy.datamodules.readers.sources import named_split
from litpolicy.datamodules.readers.splits import SPLITS, TRAIN, assign_splits_by_source
from litpolicy.errors import require
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Array, Json

from .paths import Source


class Inventory(NamedTuple):
    """What is known of each row that was read."""

    sources: Array  # the index of its source
    groups: Array  # rows of one group stay in one split
    stated: Array  # the `split_index` that the data gives it
    passes: Array  # whether it has no problem


@dataclass(frozen=True)
class SplitSettings:
    """The keys that decide the splits, and the command that they are for."""

    fractions: dict[str, float]
    sample_sizes: dict[str, int | None]
    max_rows: int | None
    split_seed: int
    order_seed: int
    scored_split: str | None  # of `validate` or `test`
    scores_all_rows: bool


class Selection:
    """The rows of each split, by their numbers among all the rows that were read.

    Attributes:
        chosen: The rows that have no problem and are within `max_rows`, in a seeded order.
        in_order: The same in the order of the files, so that runs with other seeds share their tokens.
        members: The rows of each split.
        used: The same, but of a held-out split only the sample that is scored.
        mix: The training order, where the sources have weights.
    """

    def __init__(self, rows: Inventory, sources: list[Source], settings: SplitSettings, warnings: Warnings) -> None:
        self._rows = rows
        self._sources = sources
        self._settings = settings
        self._warnings = warnings
        self._weights = [source.weight for source in sources if source.weight] if len(sources) > 1 else []
        if settings.scored_split is not None and settings.scores_all_rows:
            self.chosen: Array = np.flatnonzero(rows.passes)
            self._splits: Array = np.full(len(self.chosen), SPLITS.index(settings.scored_split))
        else:
            self.chosen = self._choose()
            self._splits = self._assign_splits()
        self.in_order: Array = np.sort(self.chosen)
        self.members: dict[str, Array] = {}
        self.used: dict[str, Array] = {}
        self.mix: Mix | None = None
        self.keep(np.ones(len(self.chosen), bool))

    def keep(self, is_usable: Array) -> None:
        """Fill the splits with those of the chosen rows that are flagged."""
        self.members = {name: self.chosen[(self._splits == index) & is_usable] for index, name in enumerate(SPLITS)}
        self.used = {name: self._sample(name) if name != "train" else self.members[name] for name in SPLITS}
        if self._weights:
            self.mix = Mix(self._rows.sources[self.members["train"]], self._weights, self._settings.order_seed)

    def check_for_training(self) -> None:
        """Refuse a weighted source without training rows, and warn of a source that seems meant to be held out."""
        if len(self._sources) < 2:
            return
        for index, source in enumerate(self._sources):
            require(
                not self._weights or index in self._rows.sources[self.members["train"]],
                f"{source.label} has a weight, but no rows to train on. Raise data.max_rows, or hold out less of it.",
            )
            if named_split(source.label, DATA_FILES) in ("val", "test"):
                self._warnings.add(
                    f"{source.label} is a source like any other, so it is trained on. To hold it out, give a folder or "
                    "a glob that has it beside its train file."
                )

    # Choosing

    def _choose(self) -> Array:
        rng = np.random.default_rng(derive_seed(self._settings.split_seed, "rows"))
        rows = rng.permutation(np.flatnonzero(self._rows.passes))
        return self._first(rows[interleaved(self._rows.sources[rows])], self._settings.max_rows)

    def _assign_splits(self) -> Array:
        fractions = self._settings.fractions
        sources = self._rows.sources[self.chosen]
        groups = self._rows.groups[self.chosen]
        seed = derive_seed(self._settings.split_seed, "splits")
        splits = assign_splits_by_source(groups, self._rows.stated[self.chosen], sources, fractions, seed)
        for name in filter(fractions.get, fractions):
            for source in np.setdiff1d(sources, sources[splits == SPLITS.index(name)]):
                where = f" in {self._sources[source].label}" if len(self._sources) > 1 else ""
                self._warnings.add(f"There are too few distinct prompts or episodes{where} to hold out a {name} split.")
        shared = int(np.isin(groups[splits != TRAIN], groups[splits == TRAIN]).sum())
        if shared:
            self._warnings.add(f"{shared:,} held-out rows share a prompt or an episode with training rows.")
        return splits

    def _sample(self, split: str) -> Array:
        """Take the rows of a held-out split that are scored. They are shuffled, so the first ones are a sample."""
        settings = self._settings
        rows = self.members[split]
        if split == settings.scored_split and (settings.scores_all_rows or settings.fractions[split] == 1):
            return rows
        return self._first(rows[interleaved(self._rows.sources[rows], self._weights)], settings.sample_sizes[split])

    def _first(self, rows: Array, limit: int | None) -> Array:
        """Take the first rows. `validate` and `test` also get every row that the data itself puts in their split."""
        is_taken = np.arange(len(rows)) < (limit or len(rows))
        if self._settings.scored_split is not None:
            is_taken |= self._rows.stated[rows] == SPLITS.index(self._settings.scored_split)
        taken: Array = rows[is_taken]
        return taken

    # Counting

    def counts(self, source: int | None = None) -> Json:
        """Count the rows in each split and those of them that are scored, of one source or of all."""

        def count(rows: Array) -> int:
            return len(rows) if source is None else int((self._rows.sources[rows] == source).sum())

        return {
            "splits": {split: count(self.members[split]) for split in SPLITS},
            "scored": {split: count(self.used[split]) for split in self._settings.sample_sizes},
        }

    def sizes(self, source: int | None = None) -> str:
        """Write those counts for the terminal: "train 900, val 32 of 50, test 50"."""
        counts = self.counts(source)
        parts = []
        for split, size in counts["splits"].items():
            scored = counts["scored"].get(split, size)
            parts.append(f"{split} {size:,}" if scored == size else f"{split} {scored:,} of {size:,}")
        return ", ".join(parts)

    def describe_sources(self) -> list[Json]:
        """List each source for the report, with its share of the training draws."""
        trained = np.bincount(self._rows.sources[self.members["train"]], minlength=len(self._sources))
        weights = self._weights or trained.tolist()
        return [
            {
                "name": source.name,
                "source": source.label,
                "rows": int((self._rows.sources == index).sum()),
                **self.counts(index),
                "weight": source.weight,
                "share": weights[index] / (sum(weights) or 1),
            }
            for index, source in enumerate(self._sources)
        ]

    def source_lines(self) -> list[str]:
        """Write a line for each of several sources."""
        if len(self._sources) < 2:
            return []
        lines = []
        for index, facts in enumerate(self.describe_sources()):
            line = f"Source {facts['name']}: {self.sizes(index)}"
            if self._settings.scored_split is None and facts["splits"]["train"]:
                passes = facts["share"] * len(self.members["train"]) / facts["splits"]["train"]
                line += f"; {facts['share']:.1%} of the draws, which is {passes:.2f} passes over it in an epoch"
            lines.append(line)
        return lines

    def surplus(self, place: Callable[[int], str]) -> list[Entry]:
        """Count the rows that `max_rows` leaves out."""
        rows = np.setdiff1d(np.flatnonzero(self._rows.passes), self.chosen)
        if not len(rows):
            return []
        reason = f"they are beyond data.max_rows={self._settings.max_rows}"
        return [Entry(len(rows), reason, place(int(rows[0])), "Raise or unset data.max_rows.")]

    def unscored(self, place: Callable[[int], str]) -> list[Entry]:
        """Count the held-out rows that the samples leave out."""
        entries = []
        for split, size in self._settings.sample_sizes.items():
            rows = np.setdiff1d(self.members[split], self.used[split])
            if len(rows):
                key = f"data.max_{split}_rows"
                remedy = f"Set {key} to null to score them all."
                entries.append(Entry(len(rows), f"they are beyond {key}={size}", place(int(rows[0])), remedy))
        return entries

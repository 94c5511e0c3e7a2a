"""Choose which text rows are used, the split of each, and the sample of a held-out split that is scored."""

import copy
from dataclasses import dataclass

import numpy as np

from litpolicy.data.account import Entry
from litpolicy.data.cache import digest
from litpolicy.data.mixing import Mix, interleaved
from litpolicy.data.readers.files import DATA_FILES
from litpolicy.data.readers.sources import named_split
from litpolicy.data.splits import SPLITS, TRAIN, UNSTATED, assign_splits
from litpolicy.data.text.paths import Source
from litpolicy.data.text.prompts import PromptKeys
from litpolicy.data.text.stored import StoredRows
from litpolicy.errors import require
from litpolicy.runtime.storage.migrations import FirstSplits
from litpolicy.runtime.types import Array, Json

from .drawing import HELD_OUT, Candidates, draw_order, draw_splits
from .record import PromptRecord


@dataclass(frozen=True)
class SplitSettings:
    """The keys that decide the splits, and the command that they are for."""

    fractions: dict[str, float]
    sample_sizes: dict[str, int | None]
    max_rows: int | None = None
    split_seed: int = 0
    order_seed: int = 0
    scored_split: str | None = None  # of `validate` or `test`
    scores_all_rows: bool = False
    scores_trained_rows: bool = False
    stored_rule: FirstSplits | None = None  # of a stored run that was split in another way
    first_rows: int | None = None  # of a stored run whose file has grown


class Selection:
    """The rows of each split, by their numbers among all the rows that were read. A selection never changes.

    Args:
        inherited: The record of the starting model.

    Attributes:
        groups: For each row, a key that it shares with the rows of its prompt or its episode.
        chosen: The rows that have no problem and are within `max_rows`, in a shuffled order.
        in_order: The same in the order of the files, so that runs with other splits share their tokens.
        members: The rows of each split.
        used: The same, but of a held-out split only the sample that is scored.
        mix: The training order, where the sources have weights.
    """

    def __init__(
        self,
        rows: StoredRows,
        prompts: PromptKeys,
        sources: list[Source],
        settings: SplitSettings,
        inherited: PromptRecord,
    ) -> None:
        self._rows = rows
        self._prompts = prompts
        self._sources = sources
        self._settings = settings
        self.groups: Array = np.where(rows.groups != 0, rows.groups, prompts.keys)
        is_weighted = len(sources) > 1 and any(source.weight for source in sources)
        self._weights = [source.weight or 1.0 for source in sources] if is_weighted else []
        self._stated = rows.stated if settings.stored_rule else self._stated_with_names()
        passes = rows.passes & (np.arange(len(rows)) < (settings.first_rows or len(rows)))
        if settings.scored_split is not None and settings.scores_all_rows:
            self.chosen: Array = np.flatnonzero(passes)
            self._splits: Array = np.full(len(self.chosen), SPLITS.index(settings.scored_split))
        elif settings.stored_rule is not None:
            require(
                not rows.has_pictures.any(),
                "This run was split and trained without the pictures of its rows, and they would give other splits. "
                "List their column in data.ignore, or start a new run.",
            )
            self.chosen = self._choose(settings.stored_rule.order(passes))
            self._splits = self._stored_splits(settings.stored_rule)
        else:
            passing = np.flatnonzero(passes)
            self.chosen = self._choose(passing[draw_order(prompts.keys[passing], settings.split_seed)])
            self._splits = self._draw_splits(inherited)
        self.in_order: Array = np.sort(self.chosen)
        self.members: dict[str, Array] = {}
        self.used: dict[str, Array] = {}
        self.mix: Mix | None = None
        self._is_usable: Array = np.ones(len(self.chosen), bool)
        self._was_trained = self._held_out_among(inherited if settings.stored_rule else inherited | self.record())
        self._fill()

    def keeping(self, is_usable: Array) -> "Selection":
        """Return the selection with only those of the chosen rows that are flagged."""
        narrower = copy.copy(self)
        narrower._is_usable = is_usable
        narrower._fill()
        return narrower

    def without(self, trained: PromptRecord) -> "Selection":
        """Return the selection without the held-out rows whose prompt has been trained on."""
        if self._settings.stored_rule is not None:
            own = self.record().train
            if len(own) and np.isin(own, trained.train).all():  # a stored run keeps its own held-out rows
                trained = PromptRecord(np.setdiff1d(trained.train, own))
        narrower = copy.copy(self)
        narrower._was_trained = self._was_trained | self._held_out_among(trained)
        narrower._fill()
        return narrower

    def _held_out_among(self, record: PromptRecord) -> Array:
        """Flag the chosen rows that are held out although a record has their prompt as trained."""
        if self._settings.scores_trained_rows:
            return np.zeros(len(self.chosen), bool)
        flags: Array = (self._splits != TRAIN) & self._prompts.are_among(record.train)[self.chosen]
        return flags

    def _fill(self) -> None:
        is_kept = self._is_usable & ~self._was_trained
        self.members = {name: self.chosen[(self._splits == index) & is_kept] for index, name in enumerate(SPLITS)}
        self.used = {name: self._sample(name) if name != "train" else self.members[name] for name in SPLITS}
        if self._weights:
            mixed = self._mixed_sources()
            sources = np.searchsorted(mixed, self._rows.sources[self.members["train"]])
            self.mix = Mix(sources, [self._weights[source] for source in mixed], self._settings.order_seed)

    def record(self) -> PromptRecord:
        """Return what training on these splits adds to a model's record."""
        rows = {name: self.chosen[self._splits == index] for index, name in enumerate(SPLITS)}
        held_out = {name: np.unique(self._prompts.keys[rows[name]]) for name in HELD_OUT}
        return PromptRecord(self._prompts.keys_of_training(rows["train"]), **held_out)

    def has_lost(self, split: str) -> bool:
        """Whether a held-out split is empty only because its prompts have been trained on."""
        return not len(self.members[split]) and bool(self._was_trained[self._splits == SPLITS.index(split)].any())

    def check_for_training(self) -> None:
        """Refuse a weighted source without training rows."""
        for index in self._mixed_sources() if self._weights else ():
            require(
                index in self._rows.sources[self.members["train"]],
                f"{self._sources[index].label} has a weight, but no rows to train on. Raise data.max_rows, or hold out "
                "less of it.",
            )

    def warnings(self) -> list[str]:
        """Write a sentence for each held-out split that is lacking, and for a source that seems meant to be one."""
        if self._settings.scores_all_rows:
            return []
        lines = []
        sources = self._rows.sources[self.chosen]
        is_named = any(source.split for source in self._sources)
        for name in filter(self._settings.fractions.get, ("val", "test")):
            holding = sources[(self._splits == SPLITS.index(name)) & ~self._was_trained]
            for source in [] if is_named and len(holding) else np.setdiff1d(sources, holding):
                where = f" in {self._sources[source].label}" if len(self._sources) > 1 else ""
                lines.append(
                    f"There are too few distinct prompts or episodes{where} that no stage trains on to hold out a "
                    f"{name} split."
                )
        for listed in self._sources if len(self._sources) > 1 and not is_named else ():
            if named_split(listed.label, DATA_FILES) in HELD_OUT:
                lines.append(f"{listed.label} is trained on: names count only where one of the sources says train.")
        return lines

    # Choosing

    def _stated_with_names(self) -> Array:
        """Return the split that the data gives each row, or else its source's name."""
        named = [SPLITS.index(source.split) if source.split else UNSTATED for source in self._sources] or [UNSTATED]
        return np.where(self._rows.stated == UNSTATED, np.array(named)[self._rows.sources], self._rows.stated)

    def _mixed_sources(self) -> list[int]:
        """List the sources that the weights apply to: all but those that their names hold out."""
        trained = self._rows.sources[self._stated <= TRAIN]
        return [index for index, source in enumerate(self._sources) if not source.is_held_out or index in trained]

    def _choose(self, shuffled: Array) -> Array:
        return self._first(shuffled[interleaved(self._rows.sources[shuffled])], self._settings.max_rows)

    def _draw_splits(self, inherited: PromptRecord) -> Array:
        keys = self._prompts.keys
        earlier = np.full(len(keys), UNSTATED)
        for name in HELD_OUT:
            earlier[np.isin(keys, inherited.of(name))] = SPLITS.index(name)
        earlier[self._prompts.are_among(inherited.train) | self._prompts.are_openings()] = TRAIN
        are_one_set = any(source.is_held_out for source in self._sources)  # as the files of a folder are
        sources = np.zeros_like(self._rows.sources) if are_one_set else self._rows.sources
        rows = Candidates(*(column[self.chosen] for column in (self.groups, sources, self._stated, earlier)))
        return draw_splits(rows, self._settings.fractions, self._settings.split_seed)

    def _stored_splits(self, rule: FirstSplits) -> Array:
        rows = self._rows
        groups = rule.groups(rows.groups, (vars(example) if example else None for example in rows.examples()), digest)
        groups, stated, sources = (column[self.chosen] for column in (groups, rows.stated, rows.sources))
        return rule.splits(groups, stated, sources, self._settings.fractions, assign_splits)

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
            is_taken |= self._stated[rows] == SPLITS.index(self._settings.scored_split)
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
        weights = (np.array(self._weights) * (trained > 0) if self._weights else trained).tolist()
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

    def dropped(self) -> list[Entry]:
        """Count the rows that `max_rows` leaves out, and the held-out rows whose prompt has been trained on."""
        surplus = np.setdiff1d(np.flatnonzero(self._rows.passes), self.chosen)
        trained = np.sort(self.chosen[self._was_trained & self._is_usable])
        fates = (
            (surplus, f"they are beyond data.max_rows={self._settings.max_rows}", "Raise or unset data.max_rows."),
            (
                trained,
                "their prompt is among those that the model is trained on, so they are not scored",
                "To score such rows too, give --data.score_all true to test or validate.",
            ),
        )
        return [Entry(len(rows), why, self._rows.place(int(rows[0])), how) for rows, why, how in fates if len(rows)]

    def unscored(self) -> list[Entry]:
        """Count the held-out rows that the samples leave out."""
        entries = []
        for split, size in self._settings.sample_sizes.items():
            rows = np.setdiff1d(self.members[split], self.used[split])
            if len(rows):
                key = f"data.max_{split}_rows"
                remedy = f"Set {key} to null to score them all."
                entries.append(
                    Entry(len(rows), f"they are beyond {key}={size}", self._rows.place(int(rows[0])), remedy)
                )
        return entries

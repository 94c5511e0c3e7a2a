"""A held-out split's scores, row by row: their standard errors, their sources, and their change over training."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from litpolicy.data.text.splits.text_splits import TextSplits
from litpolicy.lm.sampling.requests import Answer
from litpolicy.runtime.messages import number
from litpolicy.runtime.types import Array, Json, Metrics

from .display import SHOWN_CHARACTERS, answer_cell, as_cell, prompt_cell, shown_text

MOVED_ROWS = 4  # that gained the most, and that lost the most
KEPT_ANSWERS = 2000  # from before training, to show beside those rows


@dataclass(frozen=True)
class Weighing:
    """How rows count in a mean."""

    names: tuple[str, ...] = ()  # the metrics that are means over tokens or pairs, of which a row has `weight`
    by_prompt: bool = False  # whether rows with the same prompt are one draw, for the standard errors
    of_two_rows: tuple[str, ...] = ()  # the metrics for which each row is compared with all rows of another kind


@dataclass(frozen=True)
class ScoredRow:
    """One held-out row's own metrics."""

    metrics: Metrics
    answer: Answer | None = None
    weight: float = 1  # its tokens or pairs, or its share of its label's answers


class RowScores:
    """The scores of the first rows of a split, in its order. A row may lack any metric."""

    def __init__(self, split: str, rows: Sequence[ScoredRow], splits: TextSplits, weighing: Weighing) -> None:
        self._split = split
        self._rows = rows
        self._splits = splits
        names = dict.fromkeys(name for row in rows for name in row.metrics)
        self._columns = {name: np.array([row.metrics.get(name, math.nan) for row in rows], float) for name in names}
        self._weights = np.array([row.weight for row in rows], float)
        self._weighted = weighing.names
        self._of_two_rows = weighing.of_two_rows
        self._draws = splits.prompt_groups(split)[: len(rows)] if weighing.by_prompt else np.arange(len(rows))

    def by_source(self) -> Metrics:
        """Average each metric over the rows of each source, where there are several."""
        names = self._splits.source_names(self._split, range(len(self._rows)))
        if names is None:
            return {}
        metrics = {}
        for source in sorted(set(names)):
            for name, values in self._columns.items():
                mean, _ = self._mean(name, np.where(np.array(names) == source, values, math.nan))
                if not math.isnan(mean):
                    metrics[f"sources/{source}/{name}"] = mean
        return metrics

    def standard_errors(self) -> Metrics:
        """Return the standard error of each mean of at least two rows."""
        errors = {name: self._mean(name, values)[1] for name, values in self._columns.items()}
        return {name: error for name, error in errors.items() if not math.isnan(error)}

    def stored(self) -> Json:
        """Return the plain values that a later evaluation is compared with."""
        answers = [row.answer and shown_text(row.answer, SHOWN_CHARACTERS) for row in self._rows[:KEPT_ANSWERS]]
        return {"columns": {name: values.tolist() for name, values in self._columns.items()}, "answers": answers}

    def changes(self, before: Json) -> Json:
        """Compare each metric with its stored value in the same row. That is more exact than comparing two means."""
        found = {}
        for name, difference in self._differences(before).items():
            mean, error = self._mean(name, difference)
            if not math.isnan(error):
                counts = {"higher": int((difference > 0).sum()), "lower": int((difference < 0).sum())}
                found[name] = {"mean": mean, "standard_error": error, "rows": int(np.isfinite(difference).sum())}
                found[name] |= counts
        return found

    def moved_rows(self, before: Json, main: str | None, minimised: Collection[str]) -> dict[str, list[dict[str, str]]]:
        """Show the rows that `gained` and that `lost` the most, by the `main` metric, the reward or the loss."""
        differences = self._differences(before)
        name = next((name for name in (main, "reward", "loss") if name in differences), None)
        if name is None:
            return {}
        is_minimised = name == "loss" or name in minimised
        gain = np.nan_to_num(-differences[name] if is_minimised else differences[name])
        moved = {}
        for title, size in (("gained", gain), ("lost", -gain)):
            largest = np.argsort(-size, kind="stable")[:MOVED_ROWS]
            moved[title] = [self._moved_row(int(row), name, before) for row in largest if size[row] > 0]
        return moved

    def table(self) -> pd.DataFrame:
        """Make one line for each row, with its number in the input, its prompt, the answer and its metrics."""
        numbers = range(len(self._rows))
        asked = [example.asked if example else None for example in self._splits.examples(self._split, numbers)]
        answers = [row.answer for row in self._rows]
        columns: Json = {"row": self._splits.file_rows(self._split)[: len(numbers)]}
        sources = self._splits.source_names(self._split, numbers)
        if sources is not None:
            columns["source"] = sources
        columns["prompt"] = list(map(as_cell, asked))
        if any(answers) or "margin" not in self._columns:  # a reward model writes none
            columns["answer"] = [answer.text if answer else "" for answer in answers]
        if any(answer and answer.parts for answer in answers):
            columns["final_answer"] = [answer.final_answer if answer else "" for answer in answers]
        return pd.DataFrame(self._columns | columns)[
            [*columns, *(name for name in self._columns if name not in columns)]
        ]

    def _mean(self, name: str, values: Array) -> tuple[float, float]:
        """Return a mean and its standard error, by the delta method where rows have weights. NaN where unknown."""
        known = np.isfinite(values)
        if not known.any():
            return math.nan, math.nan
        weights = self._weights[known] if name in self._weighted else np.ones(known.sum())
        mean = float(np.average(values[known], weights=weights))
        _, draw = np.unique(self._draws[known], return_inverse=True)
        deviations = np.bincount(draw, weights * (values[known] - mean))
        count = len(deviations)
        if count == 1:
            return mean, math.nan
        spread = np.square(deviations).sum() * count / (count - 1)
        if name in self._of_two_rows:  # a row moves the others' values as much as its own (DeLong et al. 1988)
            spread *= 4
        return mean, float(math.sqrt(spread) / weights.sum())

    def _differences(self, before: Json) -> dict[str, Array]:
        earlier = before.get("columns", {})
        return {
            name: values - np.array(earlier[name])
            for name, values in self._columns.items()
            if len(earlier.get(name, ())) == len(values)
        }

    def _moved_row(self, row: int, name: str, before: Json) -> dict[str, str]:
        (example,) = self._splits.examples(self._split, [row])
        assert example is not None
        was = before["answers"][row] if row < len(before["answers"]) else None
        now = self._rows[row].answer
        shown = prompt_cell(example, now)
        shown[name] = f"{number(before['columns'][name][row])} → {number(self._columns[name][row])}"
        if name not in self._weighted:
            shown["Before training"] = was or ""
            shown |= answer_cell("After training", now, SHOWN_CHARACTERS) if now else {"After training": ""}
        return shown

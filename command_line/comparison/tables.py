"""Pool runs that differ only in seed, and tabulate their settings and results."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from string import ascii_uppercase

from litpolicy.errors import listing, require
from litpolicy.runtime.messages import score, spread
from litpolicy.runtime.types import Metrics

from .stored_run import SEEDS, StoredRun

Rows = dict[str, list[str]]  # one cell for each group, by the row's name
ABSENT = "-"
SPLITS = {
    "test": "Test",
    "test_before": "Test, before training",
    "val": "Validation",
    "val_before": "Validation, before training",
}


@dataclass(frozen=True)
class Group:
    """Runs that differ only in seed, and the letter of their column."""

    letter: str
    runs: list[StoredRun]

    @property
    def label(self) -> str:
        """The heading of its column."""
        name = self.runs[0].report["config"].get("name")
        return f"{self.letter}: {name}" if name else self.letter

    @property
    def settings(self) -> dict[str, str]:
        """The settings that its runs share."""
        return _without_seeds(self.runs[0])


def _without_seeds(run: StoredRun) -> dict[str, str]:
    return {key: value for key, value in run.settings.items() if key not in SEEDS}


def _pool(runs: Sequence[StoredRun]) -> list[Group]:
    """Group the runs. One that repeats a seed is no new sample, so it gets a column of its own."""
    groups: list[Group] = []
    for run in runs:
        for group in groups:
            is_new_sample = all(other.seed != run.seed for other in group.runs)
            if is_new_sample and group.settings == _without_seeds(run):
                group.runs.append(run)
                break
        else:
            lap, letter = divmod(len(groups), len(ascii_uppercase))
            groups.append(Group(f"{ascii_uppercase[letter]}{lap or ''}", [run]))
    return groups


class Comparison:
    """Runs side by side. Those of different algorithms are refused if they have nothing in common.

    Attributes:
        notices: What a reader should know before trusting the tables.
        percent_metrics: The metrics that are shown as percentages.
    """

    def __init__(self, runs: list[StoredRun], notices: list[str]) -> None:
        self.runs = runs
        self.groups = _pool(runs)
        self.percent_metrics = {name for run in runs for name in run.report.get("percent_metrics", ())}
        self.notices = [*notices, *self._notices_on_algorithms(), *self._notices_on_data()]

    @cached_property
    def tables(self) -> dict[str, Rows]:
        """The tables that have any rows, by title."""
        tables = {"Runs": self._runs(), "Settings that differ": self._settings()}
        tables.update({title: self._scores(split) for split, title in SPLITS.items()})
        tables["Baselines on the test split"] = self._baselines()
        return {title: rows for title, rows in tables.items() if rows}

    @property
    def legend(self) -> list[str]:
        """Sentences on how to read the cells."""
        lines = []
        if any(len(group.runs) > 1 for group in self.groups):
            lines.append("Pooled runs show their mean, their standard deviation (sd) and their count (n).")
        single_runs = [group.runs[0] for group in self.groups if len(group.runs) == 1]
        if any(run.report["results"].get("standard_errors") for run in single_runs):
            lines.append("± is one standard error over the scored rows.")
        return lines

    def _notices_on_algorithms(self) -> list[str]:
        algorithms = list(dict.fromkeys(run.report["algorithm"] for run in self.runs))
        if len(algorithms) == 1:
            return []
        opening = f"These runs are of different algorithms ({listing(algorithms)})"
        shared = set.intersection(*({*run.numbers("val"), *run.numbers("test")} for run in self.runs))
        # Language models are trained in stages, each with its own metrics.
        are_language_models = all("model.model_name_or_path" in run.settings for run in self.runs)
        require(shared or are_language_models, f"{opening}, and share no metric. Compare each kind by itself.")
        comparable = "the held-out metrics that they share come first" if shared else "they share no held-out metric"
        return [f"{opening}: {comparable}. Settings that only one algorithm has are left out."]

    def _notices_on_data(self) -> list[str]:
        fingerprints = {(run.seed, run.report["dataset"].get("fingerprint")) for run in self.runs}
        seeds = {run.seed for run in self.runs}  # a seed may change the fingerprint too
        sources = {str(run.report["dataset"].get("source")) for run in self.runs}
        if len(fingerprints) == len(seeds) and len(sources) == 1:
            return []
        return ["The runs' data or its settings differ, so their scores may be of different rows."]

    def _runs(self) -> Rows:
        rows: Rows = {}
        for index in range(max(len(group.runs) for group in self.groups)):
            cells = [str(group.runs[index].folder) if index < len(group.runs) else "" for group in self.groups]
            rows[f"folder {index + 1}" if index else "folder"] = cells
        rows["seed"] = [", ".join(run.seed or ABSENT for run in group.runs) for group in self.groups]
        warnings = [[len(run.report.get("warnings", ())) for run in group.runs] for group in self.groups]
        if any(map(any, warnings)):
            rows["warnings in the report"] = [", ".join(map(str, counts)) for counts in warnings]
        return rows | self._rows([[_training(run) for run in group.runs] for group in self.groups])

    def _settings(self) -> Rows:
        rows = {}
        settings = [group.settings for group in self.groups]
        for key in dict.fromkeys(key for each in settings for key in each):
            section = key.partition(".")[0]
            classes = {each.get(section) for each in settings if key in each}
            # A class that has the key lacks it only in the runs of a release from before the key.
            values = {each.get(key, "null") for each in settings if key == section or each.get(section) in classes}
            if len(values) > 1:
                rows[key] = [each.get(key, ABSENT) for each in settings]
        return rows

    def _scores(self, split: str) -> Rows:
        rows = self._rows([[run.numbers(split) for run in group.runs] for group in self.groups])
        for column, group in enumerate(self.groups):
            errors = group.runs[0].numbers("standard_errors", split) if len(group.runs) == 1 else {}
            for name in errors.keys() & group.runs[0].numbers(split).keys():
                rows[name][column] += f" ± {spread(name, errors[name], self.percent_metrics)}"
        sizes = [{run.numbers("rows").get(split) for run in group.runs} for group in self.groups]
        cells = [", ".join(f"{size:,}" for size in sorted(filter(None, found))) for found in sizes]
        if rows and any(cells):
            rows["rows scored"] = [cell or ABSENT for cell in cells]
        return rows

    def _baselines(self) -> Rows:
        return self._rows([[_first_scores_of_baselines(run) for run in group.runs] for group in self.groups])

    def _rows(self, groups: list[list[Metrics]]) -> Rows:
        """Make a row for each metric of any run, beginning with those that all groups have."""
        rows = {}
        for name in dict.fromkeys(name for runs in groups for metrics in runs for name in metrics):
            metric = name.rpartition(": ")[2]  # a baseline's row has its name first
            rows[name] = [self._cell(metric, [run[name] for run in runs if name in run], len(runs)) for runs in groups]
        return dict(sorted(rows.items(), key=lambda row: ABSENT in row[1]))

    def _cell(self, metric: str, values: list[float], runs: int) -> str:
        """Show a run's value, or the mean, the spread and the count of those pooled runs that have one."""
        if not values:
            return ABSENT
        mean = score(metric, statistics.fmean(values), self.percent_metrics)
        if runs == 1:
            return mean
        if len(values) == 1:
            return f"{mean} (n 1)"
        return f"{mean} (sd {spread(metric, statistics.stdev(values), self.percent_metrics)}, n {len(values)})"


def _training(run: StoredRun) -> Metrics:
    names = {"updates": "updates", "kept update": "best_update", "seconds of training": "training_time_seconds"}
    return {name: run.report[key] for name, key in names.items() if run.report.get(key) is not None}


def _first_scores_of_baselines(run: StoredRun) -> Metrics:
    scores = {}
    for name in run.report["results"].get("baselines") or ():
        for metric, value in list(run.numbers("baselines", name).items())[:1]:
            scores[f"{name}: {metric}"] = value
    return scores

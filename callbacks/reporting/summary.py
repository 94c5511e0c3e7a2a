"""A run's results as a sentence and a table. The task supplies the words."""

import shlex
from pathlib import Path

from litpolicy.datamodules.base import Data
from litpolicy.runtime.messages import score, spread
from litpolicy.runtime.types import Json
from litpolicy.tasks.outcome import Outcome, decline

Table = list[list[str]]  # its first row is the header


def headline(results: Json, data: Data) -> str:
    """State the result of the test, or else that of validation."""
    outcome = Outcome.of(results)
    if not outcome.scores:
        return "Nothing was held out, so this run does not show whether the policy is any good."
    if outcome.split == "test":
        return f"On the test split, {data.headline(outcome)}."
    return f"On the validation split, which also chose the weights, {data.headline(outcome)}."


def setback(results: Json, data: Data) -> str | None:
    """Say that the kept weights are worse than those that the run started from, if they are."""
    metrics = [name for name in (data.headline_metric, "accuracy", "reward", "loss") if name]
    found = decline(results, metrics, ("loss", *data.lower_is_better))
    return found and f"This run ended worse than it began: {found}. Keep the starting model, and try a lower model.lr."


def held_out(results: Json, splits: tuple[str, ...]) -> list[str]:
    """List the splits that have scores, each after its scores from before training where there are any."""
    return [key for split in splits if results[split] for key in (f"{split}_before", split) if results.get(key)]


def score_table(results: Json, splits: tuple[str, ...], data: Data) -> Table:
    """Tabulate the held-out scores: with a row for each baseline if there are any, or else one for each metric."""
    shown = held_out(results, splits)
    if "test" in splits and results.get("baselines"):
        return _beside_baselines(results, shown, data)
    names = dict.fromkeys(name for split in shown for name in results[split])
    body = [[name, *(_with_error(results, split, name, data) for split in shown)] for name in names]
    counts = [results.get("rows", {}).get(split) for split in shown]
    if any(counts):
        body.append(["rows", *(f"{count:,}" if count else "" for count in counts)])
    return [["", *shown], *body] if body else []


def _with_error(results: Json, split: str, name: str, data: Data) -> str:
    mean = score(name, results[split].get(name), data.percent_metrics)
    error = results.get("standard_errors", {}).get(split, {}).get(name)
    return mean if error is None else f"{mean} ± {spread(name, error, data.percent_metrics)}"


def remarks(results: Json, data: Data) -> list[str]:
    """Write the sentences below the table: the change in the main metric, row by row, and then the task's own."""
    outcome = Outcome.of(results)
    lines = []
    changes = results.get("changes", {}).get(outcome.split, {})
    name = next((name for name in (data.headline_metric, "reward", "loss") if name in changes), None)
    if name is not None:
        change = changes[name]
        lines.append(
            f"Row by row, {outcome.split} {name} changed by {change['mean']:+.3g} ± {change['standard_error']:.2g}: it "
            f"rose in {change['higher']:,} of {change['rows']:,} rows, and fell in {change['lower']:,}."
        )
    if results.get("standard_errors", {}).get(outcome.split):
        lines.append("Each ± is one standard error over the rows.")
    return lines + data.remarks(outcome)


def _beside_baselines(results: Json, shown: list[str], data: Data) -> Table:
    columns = [name for name in data.compared_metrics or results["test"] if name in results["test"]]
    rows = {f"policy ({split})": results[split] for split in shown}
    for index, fold in enumerate(results.get("folds", ()), 1):
        rows[f"  fold {index}"] = fold
    rows.update(results["baselines"])
    body = [
        [name, *(score(column, row.get(column), data.percent_metrics) for column in columns)]
        for name, row in rows.items()
    ]
    return [["", *columns], *body]


def summary(results: Json, splits: tuple[str, ...], data: Data) -> str:
    """Write the table of scores as text, with the task's remarks on how to read it."""
    cells = score_table(results, splits, data)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells]
    if "test" in splits:
        lines += remarks(results, data)
    return "\n".join(lines)


def where_to_look(folder: Path) -> str:
    """List a run's files."""
    lines = [
        f"Run folder:  {folder}",
        f"Report:      {folder / 'report.html'}",
        f"Export:      {folder / 'export'}",
        f"TensorBoard: tensorboard --logdir {shlex.quote(str(folder.parent))}",
    ]
    return "\n".join(lines)

"""The few lines that end a command."""

import shlex
from pathlib import Path
from typing import Any

from .headline import number

COMPARED: tuple[str, ...] = (
    "total_return",
    "log_return",
    "sharpe",
    "sortino",
    "max_drawdown",
    "trades",
    "hit_rate",
    "fees",
)
COMPARED += ("return", "return_error", "episode_length", "estimated_return")


def held_out(results: dict[str, Any], splits: tuple[str, ...]) -> list[str]:
    """The splits that have scores, each after its scores from before training where there are any."""
    return [key for split in splits if results[split] for key in (f"{split}_before", split) if results.get(key)]


def score_table(results: dict[str, Any], splits: tuple[str, ...]) -> list[list[str]]:
    """The held-out scores, beside the baselines where there are any. The first row is the header."""
    shown = held_out(results, splits)
    baselines = results.get("baselines") if "test" in splits else None
    if baselines:
        columns = [name for name in COMPARED if name in results["test"]]
        rows = {f"policy ({split})": results[split] for split in shown}
        rows |= {f"  fold {index}": fold for index, fold in enumerate(results.get("folds", ()), 1)} | baselines
        return [["", *columns], *([name, *(number(row.get(key)) for key in columns)] for name, row in rows.items())]
    names = dict.fromkeys(name for split in shown for name in results[split])
    body = [[name, *(number(results[split].get(name)) for split in shown)] for name in names]
    return [["", *shown], *body] if body else []


def summary(results: dict[str, Any], splits: tuple[str, ...]) -> str:
    """That table as text, and how to read it."""
    cells = score_table(results, splits)
    tested = "test" in splits and "baselines" in results
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells]
    if tested and "evaluation" in results:
        lines.append(f"The score is {results['evaluation']}. `behaviour` is the policy that made the log.")
    if tested and "verdict" in results:
        low = results["test"]["log_return_low"]
        high = results["test"]["log_return_high"]
        lines.append(f"Verdict: {results['verdict']} (95% interval of the test log return: {low:.3g} to {high:.3g})")
    return "\n".join(lines)


def where_to_look(folder: Path) -> str:
    """The run's files."""
    return (
        f"Run folder:  {folder}\nReport:      {folder / 'report.html'}\nExport:      {folder / 'export'}\n"
        f"TensorBoard: tensorboard --logdir {shlex.quote(str(folder.parent))}"
    )

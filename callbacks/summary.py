"""The few lines that end a command."""

import shlex
from pathlib import Path
from typing import Any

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


def summary(results: dict[str, Any], splits: tuple[str, ...]) -> str:
    """The held-out scores, beside the baselines where there are any."""
    lines, baselines = [], results.get("baselines") if "test" in splits else None
    shown = held_out(results, splits)
    if baselines:
        columns = [name for name in COMPARED if name in results["test"]]
        rows = {f"policy ({split})": results[split] for split in shown}
        rows |= {f"  fold {number}": fold for number, fold in enumerate(results.get("folds", ()), 1)} | baselines
        lines += _table(columns, {name: [metrics.get(key) for key in columns] for name, metrics in rows.items()})
    elif shown:
        names = dict.fromkeys(name for split in shown for name in results[split])
        lines += _table(shown, {name: [results[split].get(name) for split in shown] for name in names})
    if baselines and "evaluation" in results:
        lines.append(f"The policy's score: {results['evaluation']}. `behaviour` is the policy that made the log.")
    if baselines and "verdict" in results:
        low, high = results["test"]["log_return_low"], results["test"]["log_return_high"]
        lines.append(f"Verdict: {results['verdict']} (95% interval of the test log return: {low:.3g} to {high:.3g})")
    return "\n".join(lines)


def where_to_look(folder: Path) -> str:
    """The run's files."""
    return (
        f"Run folder:  {folder}\nExport:      {folder / 'export'}\n"
        f"TensorBoard: tensorboard --logdir {shlex.quote(str(folder.parent))}"
    )


def _table(header: list[str], rows: dict[str, list[float | None]]) -> list[str]:
    cells = [["", *header], *([name, *map(_number, values)] for name, values in rows.items())]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells]


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"

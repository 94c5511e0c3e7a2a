"""The files that a run's formulas add to its export: `expressions.json`, and pictures of the fit and the front."""

from pathlib import Path

import numpy as np

from litpolicy.runtime.storage.formats import VERSIONS, write_json
from litpolicy.runtime.types import Json
from litpolicy.tasks.symbolic.points import Formula, Points, variables_of

MAX_TITLE = 180
COLOURS = {"train": "C0", "val": "C1", "test": "C2"}


def described(formula: Formula, points: dict[str, Points]) -> Json:
    """Give a formula's text, its size and its R² on every split."""
    scores = {f"{split}_r2": formula.r2(part) for split, part in points.items()}
    return {"expression": formula.expression.text(formula.constants), "size": formula.expression.size, **scores}


def write_expressions(folder: Path, entries: list[Json], names: list[str], baselines: Json) -> None:
    """Write `expressions.json`. `names` are those of the inputs, and last of the target."""
    content = {
        "format_version": VERSIONS["export"],
        "variables": variables_of(names[:-1]),
        "target": names[-1],
        "expressions": entries,
    }
    write_json(folder / "expressions.json", content | ({"baselines": baselines} if baselines else {}))


def plot_fit(formula: Formula, points: dict[str, Points], names: list[str], title: str, file: Path) -> None:
    """Plot the formula over its one variable, or else its predictions against the target, which is the last name."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4.4), dpi=110, layout="constrained")
    has_one_input = len(names) == 2
    axes = figure.subplots()
    for split, part in reversed(points.items()):
        shown = part[:: 1 + len(part.target) // 2000]
        across = shown.inputs["x_1"] if has_one_input else formula.predict(shown)
        axes.scatter(across, shown.target, s=24 if split == "train" else 8, color=COLOURS[split], label=split)
    line = np.linspace(axes.dataLim.x0, axes.dataLim.x1, 300)
    heights = formula.predict(Points({"x_1": line}, line)) if has_one_input else line
    axes.plot(line, heights, "k", linewidth=1)
    short = title if len(title) <= MAX_TITLE else title[:MAX_TITLE] + "…"
    axes.set_title(short, wrap=True, parse_math=False, fontsize=10)
    axes.set_xlabel(names[0] if has_one_input else "predicted", parse_math=False)
    axes.set_ylabel(names[-1], parse_math=False)
    axes.legend()
    figure.savefig(file)


def plot_front(entries: list[Json], baselines: Json, file: Path) -> None:
    """Plot the share of the variance that each formula leaves unexplained, against its size."""
    from matplotlib.figure import Figure

    def unexplained(r2: float | None) -> float:
        return np.nan if r2 is None else max(1 - r2, 1e-16)

    figure = Figure(figsize=(6.4, 4.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for split, colour in COLOURS.items():
        if f"{split}_r2" in entries[0]:
            heights = [unexplained(entry[f"{split}_r2"]) for entry in entries]
            axes.plot([entry["size"] for entry in entries], heights, "o-", color=colour, label=split)
    for (name, scores), style in zip(baselines.items(), ("--", ":"), strict=False):
        axes.axhline(unexplained(scores["best_r2"]), color="grey", linestyle=style, label=f"{name} (test)")
    axes.set(yscale="log", xlabel="size", ylabel="1 − R²", title="Accuracy against complexity")
    axes.legend()
    figure.savefig(file)

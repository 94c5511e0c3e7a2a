"""The best expressions so far, by accuracy and size. Only the training points choose them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from litpolicy.runtime.types import Json

from .fitting import EXACT, Fitter, Formula, Points


def pareto_front(texts: Iterable[str], fitter: Fitter) -> list[str]:
    """Keep the expressions that no other beats in both size and training R², smallest first. The last fits best."""

    def fit(text: str) -> float:
        return min(fitter.r2(text, "train") or 0.0, EXACT)  # rounding must not favour a longer form of the same thing

    kept: list[str] = []
    for text in sorted(set(texts), key=lambda text: (fitter.size(text), -fit(text), text)):
        if not kept or fit(text) > fit(kept[-1]):
            kept.append(text)
    return kept


def describe_front(texts: list[str], fitter: Fitter) -> list[Json]:
    """List a Pareto front, best first, with each expression's size and its R² on every split."""
    entries = []
    for text in reversed(texts):
        formula = fitter.formula(text)
        if formula is not None:
            scores = {f"{split}_r2": fitter.r2(text, split) for split in fitter.points}
            written = formula.expression.text(formula.constants)
            entries.append({"expression": written, "size": formula.expression.size, **scores})
    return entries


def plot(formula: Formula, points: dict[str, Points], names: list[str], file: Path) -> None:
    """Plot the formula over its one variable, or else its predictions against the target, which is the last name."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4.4), dpi=110, layout="constrained")
    has_one_input = len(names) == 2
    axes = figure.subplots()
    for split, part in reversed(points.items()):
        shown = part[:: 1 + len(part.target) // 2000]
        across = shown.inputs["x_1"] if has_one_input else formula.predict(shown)
        axes.scatter(across, shown.target, s=24 if split == "train" else 8, label=split)
    line = np.linspace(axes.dataLim.x0, axes.dataLim.x1, 300)
    heights = formula.predict(Points({"x_1": line}, line)) if has_one_input else line
    axes.plot(line, heights, "k", linewidth=1)
    rounded = tuple(float(f"{value:.4g}") for value in formula.constants)
    axes.set_title(formula.expression.text(rounded), wrap=True, parse_math=False)
    axes.set_xlabel(names[0] if has_one_input else "predicted", parse_math=False)
    axes.set_ylabel(names[-1], parse_math=False)
    axes.legend()
    figure.savefig(file)

"""The best expressions so far, by accuracy and size. Only the training points choose them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from .fitting import EXACT, Fitter, Formula, Points


def front(texts: Iterable[str], fitter: Fitter) -> list[str]:
    """The expressions that no other beats in both size and training R², smallest first. So the last fits best."""

    def fit(text: str) -> float:
        return min(fitter.r2(text, "train") or 0.0, EXACT)  # rounding must not favour a longer form of the same thing

    kept: list[str] = []
    for text in sorted(set(texts), key=lambda text: (fitter.size(text), -fit(text), text)):
        if not kept or fit(text) > fit(kept[-1]):
            kept.append(text)
    return kept


def listed(texts: list[str], fitter: Fitter) -> list[dict[str, Any]]:
    """A front, best first, with each expression's R² on every split."""
    return [
        {"expression": formula.expression.text(formula.constants), "size": formula.expression.size}
        | {f"{split}_r2": fitter.r2(text, split) for split in fitter.points}
        for text in reversed(texts)
        if (formula := fitter.formula(text))
    ]


def plot(formula: Formula, points: dict[str, Points], names: list[str], file: Path) -> None:
    """The formula over its one variable, or else its predictions against the target, which is the last name."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4.4), dpi=110, layout="constrained")
    curve = len(names) == 2
    axes = figure.subplots()
    for split, part in reversed(points.items()):
        some = part[:: 1 + len(part.target) // 2000]
        across = some.inputs["x_1"] if curve else formula.predict(some)
        axes.scatter(across, some.target, s=24 if split == "train" else 8, label=split)
    line = np.linspace(axes.dataLim.x0, axes.dataLim.x1, 300)
    axes.plot(line, formula.predict(Points({"x_1": line}, line)) if curve else line, "k", linewidth=1)
    rounded = tuple(float(f"{value:.4g}") for value in formula.constants)
    axes.set_title(formula.expression.text(rounded), wrap=True, parse_math=False)
    axes.set_xlabel(names[0] if curve else "predicted", parse_math=False)
    axes.set_ylabel(names[-1], parse_math=False)
    axes.legend()
    figure.savefig(file)

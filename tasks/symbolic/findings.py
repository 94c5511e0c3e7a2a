"""The best expressions of a run that is no search: as the model wrote them, and chosen on the training points."""

from collections.abc import Iterable
from pathlib import Path

from litpolicy.runtime.storage.formats import VERSIONS, write_json
from litpolicy.runtime.types import Json, Metrics

from .fitting import EXACT, INVALID, Fitter
from .plots import plot_fit
from .points import Formula, Points


class Findings:
    """Remembers the best answers. `names` are those of the inputs, and last of the target."""

    def __init__(self, fitter: Fitter, names: list[str]) -> None:
        self.fitter = fitter
        self.names = names
        self._training_front: list[str] = []  # the best expressions sampled in training
        self._test_front: list[str] = []  # the same after a test, with that test's own samples

    def review(self, split: str, answers: list[str]) -> Metrics:
        """Score the expression that fits the training points best, of these answers and all before."""
        valid = list(filter(None, map(self.fitter.expression_in, answers)))
        front = _pareto_front([*self._training_front, *valid], self.fitter)
        if split == "train":
            self._training_front = front
            self._test_front = []
        elif split == "test":
            self._test_front = front
        return review_metrics(split, len(valid) / len(answers), self.fitter.r2(front[-1], split) if front else None)

    def export(self, folder: Path) -> None:
        """Write the best expressions, and a plot of the one that fits best."""
        formulas = list(filter(None, map(self.fitter.formula, reversed(self._test_front or self._training_front))))
        if not formulas:
            return
        points = self.fitter.points
        write_expressions(folder, [described(formula, points) for formula in formulas], self.names)
        rounded = tuple(float(f"{value:.4g}") for value in formulas[0].constants)
        plot_fit(formulas[0], points, self.names, formulas[0].expression.text(rounded), folder / "fit.png")

    def stored(self) -> Json:
        """Return what a checkpoint keeps."""
        return {"found": list(self._training_front)}

    def restore(self, stored: Json) -> None:
        """Take that up. On another table, only the expressions that are still valid there are kept."""
        texts = [self.fitter.expression_in(f'{text}"') for text in stored.get("found", ())]
        self._training_front = [text for text in texts if text]


def review_metrics(split: str, valid_fraction: float, r2: float | None) -> Metrics:
    """Name the metrics of some answers, and of the best expression so far."""
    metrics = {"valid_fraction": valid_fraction, "best_r2": INVALID if r2 is None else r2}
    if split != "train":
        metrics["exact"] = float(metrics["best_r2"] >= EXACT)
    return metrics


def described(formula: Formula, points: dict[str, Points]) -> Json:
    """Give a formula's text, its size and its R² on every split."""
    scores = {f"{split}_r2": formula.r2(part) for split, part in points.items()}
    return {"expression": formula.expression.text(formula.constants), "size": formula.expression.size, **scores}


def write_expressions(folder: Path, entries: list[Json], names: list[str], baselines: Json | None = None) -> None:
    """Write `expressions.json`."""
    content = {
        "format_version": VERSIONS["export"],
        "variables": {f"x_{number}": name for number, name in enumerate(names[:-1], 1)},
        "target": names[-1],
        "expressions": entries,
    }
    write_json(folder / "expressions.json", content | ({"baselines": baselines} if baselines else {}))


def _pareto_front(texts: Iterable[str], fitter: Fitter) -> list[str]:
    """Keep the expressions that no other beats in both size and training R², smallest first. The last fits best."""

    def fit(text: str) -> float:
        return min(fitter.r2(text, "train") or 0.0, EXACT)  # rounding must not favour a longer form of the same thing

    kept: list[str] = []
    for text in sorted(set(texts), key=lambda text: (fitter.size(text), -fit(text), text)):
        if not kept or fit(text) > fit(kept[-1]):
            kept.append(text)
    return kept

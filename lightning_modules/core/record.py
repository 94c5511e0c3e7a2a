"""What a run has found so far. It is stored in every checkpoint and ends up in the report."""

from dataclasses import dataclass, field
from typing import Any

MAX_POINTS = 300


@dataclass
class Record:
    """Plain values only, so that a checkpoint loads with `weights_only=True`."""

    results: dict[str, Any] = field(default_factory=lambda: {"train": {}, "val": {}, "test": {}})
    best_update: int | None = None
    best_val: dict[str, float] = field(default_factory=dict)
    skipped_updates: int = 0
    training_seconds: float = 0.0
    warnings: list[str] = field(default_factory=list)
    history: dict[str, list[tuple[int, dict[str, float]]]] = field(default_factory=dict)  # each split's curves
    examples: dict[str, list[dict[str, str]]] = field(default_factory=dict)  # each split's, as the report shows them

    def remember(self, split: str, update: int, metrics: dict[str, float]) -> None:
        """Add a point to the curves. Past the limit, the point that is closest to its neighbours goes."""
        points = self.history.setdefault(split, [])
        points.append((update, dict(metrics)))
        if len(points) > MAX_POINTS:
            del points[min(range(1, MAX_POINTS), key=lambda index: points[index + 1][0] - points[index - 1][0])]

    def supersede_starting_scores(self) -> None:
        """Put the scores from before training where nothing compares them with later ones."""
        for name in ("val_before", "test_before"):
            if name in self.results:
                self.results.setdefault("superseded", {})[name] = self.results.pop(name)

    def final_results(self) -> dict[str, Any]:
        """The results of the weights that are kept: validation is that of the best update, where there is one."""
        return {**self.results, "val": self.best_val or self.results["val"]}

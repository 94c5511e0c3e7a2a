"""What a run has found so far. It is stored in every checkpoint and ends up in the report."""

import time
from collections import deque
from dataclasses import dataclass, field

from litpolicy.runtime.types import Json, Metrics

MAX_POINTS = 300


@dataclass
class Record:
    """A run's results, curves and examples. They are plain values, so that a checkpoint loads with `weights_only`."""

    results: Json = field(default_factory=lambda: {"train": {}, "val": {}, "test": {}})
    best_update: int | None = None
    best_val: Metrics = field(default_factory=dict)
    skipped_updates: int = 0
    training_seconds: float = 0.0
    warnings: list[str] = field(default_factory=list)
    history: dict[str, list[tuple[int, Metrics]]] = field(default_factory=dict)  # each split's curves
    examples: dict[str, list[dict[str, str]]] = field(default_factory=dict)  # each split's, as the report shows them
    details: dict[str, Json] = field(default_factory=dict)  # of some evaluations: standard errors, changes by row
    rows_before: dict[str, Json] = field(default_factory=dict)  # each split's scores before training, row by row

    def remember(self, split: str, update: int, metrics: Metrics) -> None:
        """Add a point to the curves. Past the limit, the point that is closest to its neighbours goes."""
        points = self.history.setdefault(split, [])
        points.append((update, dict(metrics)))
        if len(points) > MAX_POINTS:
            gaps = {index: points[index + 1][0] - points[index - 1][0] for index in range(1, MAX_POINTS)}
            del points[min(gaps, key=gaps.__getitem__)]

    def keep_details(self, split: str, update: int, details: Json) -> None:
        """Keep an evaluation's details. Those of a validation stay for as long as its weights are the best."""
        if split == "val":
            best = f"val at {self.best_update}"
            self.details = {key: kept for key, kept in self.details.items() if key == best or " at " not in key}
            self.details[f"val at {update}"] = details
        self.details[split] = details

    def details_of(self, split: str) -> Json:
        """Return the details that go with a split's entry in `final_results`."""
        if split == "val" and self.best_val:
            return self.details.get(f"val at {self.best_update}", {})
        return self.details.get(split, {})

    def supersede_starting_scores(self) -> None:
        """Put the scores from before training where nothing compares them with later ones."""
        self.rows_before = {}
        for name in ("val_before", "test_before"):
            self.details.pop(name, None)
            if name in self.results:
                self.results.setdefault("superseded", {})[name] = self.results.pop(name)

    def final_results(self) -> Json:
        """Return the results of the weights that are kept: validation is that of the best update, if there is one."""
        results = {**self.results, "val": self.best_val or self.results["val"]}
        for split in ("val_before", "val", "test_before", "test"):
            details = self.details_of(split) if results.get(split) else {}
            for part in ("standard_errors", "rows", "changes"):
                if part in details:
                    results.setdefault(part, {})[split] = details[part]
        return results


class Clock:
    """Times the updates.

    Attributes:
        update_seconds: How long each of the latest took.
    """

    def __init__(self) -> None:
        self.update_seconds: deque[float] = deque(maxlen=1000)
        self._started = time.perf_counter()

    def restart(self) -> float:
        """Start timing anew, and return the seconds since the last start."""
        now = time.perf_counter()
        elapsed = now - self._started
        self._started = now
        return elapsed

    def end_update(self) -> float:
        """Count the seconds since the last start as one update, and return them."""
        self.update_seconds.append(self.restart())
        return self.update_seconds[-1]

"""What a run has found so far. It is stored in every checkpoint and ends up in the report."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Record:
    """Plain values only, so that a checkpoint loads with `weights_only=True`."""

    results: dict[str, Any] = field(default_factory=lambda: {"train": {}, "val": {}, "test": {}})
    best_update: int | None = None
    best_val: dict[str, float] = field(default_factory=dict)
    skipped_updates: int = 0
    training_seconds: float = 0.0
    warnings: list[str] = field(default_factory=list)

    def final_results(self) -> dict[str, Any]:
        """The results of the weights that are kept: validation is that of the best update, where there is one."""
        return {**self.results, "val": self.best_val or self.results["val"]}

"""Weighted means of several metrics, right across processes."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from .distributed import gathered


def mean_by_name(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Each name's mean over the rows that have it."""
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            columns.setdefault(name, []).append(value)
    return {name: statistics.fmean(values) for name, values in columns.items()}


class Means(Metric):
    """One state for all the names: an update costs two additions, and a result one synchronisation."""

    full_state_update = False
    totals: Tensor  # (2, names): weighted sums, then weights

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(compute_with_cache=False)
        self.names = list(names)
        self.add_state("totals", torch.zeros(2, len(self.names)), dist_reduce_fx="sum")

    def include(self, names: Iterable[str]) -> None:
        """Make room for names that were not known at the start. Every process must add the same, in the same order."""
        if new := [name for name in names if name not in self.names]:
            totals = torch.nn.functional.pad(self.totals, (0, len(new)))
            self.names = self.names + new
            self.add_state("totals", torch.zeros_like(totals), dist_reduce_fx="sum")
            self.totals = totals

    def update(self, values: Mapping[str, Tensor | float], weight: float) -> None:
        """Add means that were each taken over `weight` items. Any of the names may be absent."""
        if weight and values:
            means = torch.stack([torch.as_tensor(value).detach().to(self.totals) for value in values.values()])
            index = torch.tensor([self.names.index(name) for name in values], device=means.device)
            self.totals.index_add_(1, index, torch.stack([means, torch.ones_like(means)]), alpha=weight)

    def compute(self) -> Tensor:
        """The sums and weights of all processes."""
        return self.totals.clone()

    def take(self) -> dict[str, float]:
        """The means since the last call. Every process must call this together."""
        self.update({}, 0)  # a process may have had no work, which torchmetrics would warn about
        sums, weights = self.compute().view(2, -1).tolist()
        self.reset()
        return {name: total / weight for name, total, weight in zip(self.names, sums, weights, strict=True) if weight}

    def stored(self, processes: int) -> dict[str, Any]:
        """What has not been taken yet, for a checkpoint. Every process must call this together."""
        return {"names": list(self.names), "totals": gathered(self.totals.tolist(), processes)}

    def restore(self, stored: dict[str, Any], rank: int, processes: int) -> None:
        """Take up this process's share of what `stored` gave, on any number of processes."""
        self.include(stored["names"])
        index = torch.tensor([self.names.index(name) for name in stored["names"]], device=self.totals.device)
        self.totals.zero_()
        for totals in stored["totals"][rank::processes]:
            self.totals.index_add_(1, index, self.totals.new_tensor(totals))

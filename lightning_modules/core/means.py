"""Weighted means of several metrics, right across processes."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torchmetrics import Metric

from litpolicy.errors import UsageError
from litpolicy.runtime.machine.distributed import all_gather
from litpolicy.runtime.types import Json, Metrics


class Means(Metric):
    """Weighted means by name. They share one tensor, so that reading them all takes one synchronisation."""

    full_state_update = False
    totals: Tensor  # (2, names): weighted sums, then weights

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(compute_with_cache=False)
        self.names = list(names)
        self.add_state("totals", torch.zeros(2, len(self.names)), dist_reduce_fx="sum")

    def include(self, names: Iterable[str]) -> None:
        """Make room for names that were not known at the start. Every process must add the same, in the same order."""
        new = [name for name in names if name not in self.names]
        if new:
            totals = torch.nn.functional.pad(self.totals, (0, len(new)))
            self.names = self.names + new
            self.add_state("totals", torch.zeros_like(totals), dist_reduce_fx="sum")
            self.totals = totals

    def update(self, values: Mapping[str, Tensor | float], weight: float) -> None:
        """Add means that were each taken over `weight` items. Any of the names may be absent."""
        if weight and values:
            means = self._stacked(list(values.values()))
            self.totals.index_add_(1, self._index(values), torch.stack([means, torch.ones_like(means)]), alpha=weight)

    def compute(self) -> Tensor:
        """Return the sums and weights of all processes."""
        return self.totals.clone()

    def take(self) -> Metrics:
        """Return the means since the last call, and start anew. Every process must call this together."""
        self.update({}, 0)  # a process may have had no work, which torchmetrics would warn about
        sums, weights = self.compute().view(2, -1).tolist()
        self.reset()
        return {name: total / weight for name, total, weight in zip(self.names, sums, weights, strict=True) if weight}

    def stored(self, processes: int) -> Json:
        """Return what has not been taken yet, for a checkpoint. Every process must call this together."""
        return {"names": list(self.names), "totals": all_gather(self.totals.tolist(), processes)}

    def restore(self, stored: Json, rank: int, processes: int) -> None:
        """Restore this process's share of what `stored` gave, on any number of processes."""
        self.include(stored["names"])
        index = self._index(stored["names"])
        self.totals.zero_()
        for totals in stored["totals"][rank::processes]:
            self.totals.index_add_(1, index, self.totals.new_tensor(totals))

    def _stacked(self, values: list[Tensor | float]) -> Tensor:
        if not any(isinstance(value, Tensor) for value in values):  # one copy to a GPU, not one for each
            return self.totals.new_tensor(values)
        return torch.stack([torch.as_tensor(value).detach().to(self.totals) for value in values])

    def _index(self, names: Iterable[str]) -> Tensor:
        columns = []
        for name in names:
            if name not in self.names:
                raise UsageError(f"The algorithm logs {name}, which is not among its metric_names. Add it there.")
            columns.append(self.names.index(name))
        return torch.tensor(columns, device=self.totals.device)

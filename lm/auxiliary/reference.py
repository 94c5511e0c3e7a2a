"""The policy as it was at the start, for KL penalties."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from litpolicy.runtime.machine.shards import distributed_weight


class Reference:
    """A copy of the trained weights alone. Under LoRA that is the adapter, so one loaded from SFT is part of it."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = weights
        self._others = [weight.detach().clone() for weight in weights]

    @contextmanager
    def active(self, *, in_place: bool = False) -> Iterator[None]:
        """Make the model the reference for a while. Never do so between a forward pass and its backward.

        To sample, it must be `in_place`, since CUDA graphs hold the weights' addresses.
        """
        self._swap(in_place)
        try:
            yield
        finally:
            self._swap(in_place)

    def _swap(self, in_place: bool) -> None:
        for index, weight in enumerate(self._weights):
            other = self._others[index].to(weight.device)
            if distributed_weight(weight) is None and not in_place:
                weight.data, self._others[index] = other, weight.data
            else:  # a sharded model, too, reads this very memory
                self._others[index] = weight.detach().clone()
                weight.detach().copy_(other)

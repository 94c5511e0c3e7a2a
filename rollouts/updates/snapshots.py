"""The weights of the latest updates, which a run keeps for as long as they may still have to write answers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import Tensor

from litpolicy.lm.auxiliary.reference import Reference
from litpolicy.lm.model import LanguageModel
from litpolicy.rollouts.samplers.protocol import Snapshot

StoredSnapshots = Mapping[int, Mapping[str, Tensor]]  # by their update


class Snapshots:
    """Takes snapshots of a model. If that is sharded, all processes must call each method together.

    Args:
        max_staleness: Update u is written by the weights that had had u − max_staleness updates.
        probe: Computes a snapshot's `probe` under the model's current weights.

    Attributes:
        needs_tensors: Whether this process has any use for the weights themselves.
    """

    def __init__(self, lm: LanguageModel, max_staleness: int, probe: Callable[[], Sequence[float]]) -> None:
        self.needs_tensors = True
        self._lm = lm
        self._max_staleness = max_staleness
        self._probe = probe
        self._kept: dict[int, Snapshot] = {}
        self._restored: StoredSnapshots = {}

    def current(self, update: int, *, copied: bool = False) -> Snapshot:
        """Return the weights as they are. Unless they are `copied` to the host, they change with the next step."""
        to_host = copied or self._lm.sharded is not None
        tensors = {
            name: weight.to("cpu", copy=True) if to_host else weight
            for name, weight in self._lm.whole_trained()
            if self.needs_tensors
        }
        return Snapshot(update, tensors, self._probe())

    def keep(self, update: int) -> None:
        """Copy the weights that an update starts from, and forget those that are too old to write it."""
        for earlier, tensors in self._restored.items():
            with self.loaded(tensors):
                self._kept[earlier] = self.current(earlier, copied=True)
        self._restored = {}
        self._kept = {number: one for number, one in self._kept.items() if number >= update - self._max_staleness}
        if update not in self._kept:
            self._kept[update] = self.current(update, copied=True)

    def writer_of(self, update: int) -> Snapshot:
        """Return the oldest weights that are fresh enough for an update."""
        return self._kept[min(number for number in self._kept if number >= update - self._max_staleness)]

    @contextmanager
    def loaded(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        """Give the model a snapshot's weights for a while."""
        with Reference(self._lm.trained_weights()).active(in_place=True):
            self._lm.load_trained(tensors)
            yield

    def stored(self, updates_done: int) -> StoredSnapshots:
        """Return the earlier weights that a run needs in order to go on after so many updates."""
        every = {**self._restored, **{number: one.tensors for number, one in self._kept.items()}}
        wanted = range(updates_done - self._max_staleness, updates_done)
        return {number: tensors for number, tensors in every.items() if number in wanted}

    def restore(self, stored: StoredSnapshots) -> None:
        """Go on from what `stored` gave, in place of any others."""
        self._kept = {}
        self._restored = stored if self._max_staleness else {}

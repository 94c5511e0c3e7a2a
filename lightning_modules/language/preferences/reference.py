"""The starting policy's log-probability of each answer, computed once."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from litpolicy.data.cache import digest
from litpolicy.lm.model import LanguageModel
from litpolicy.lm.packing import Tokens
from litpolicy.runtime.machine.distributed import all_gather
from litpolicy.runtime.types import Json

from .pieces import sum_by_sequence


class ReferenceLogProbs:
    """Remembers them by their tokens. All processes share them, since a pair may go to another in the next epoch."""

    def __init__(self, lm: LanguageModel, autocast: Callable[[], AbstractContextManager[None]]) -> None:
        self._lm = lm
        self._autocast = autocast
        self._known: dict[int, float] = {}
        self._unshared: dict[int, float] = {}

    def compute(self, sequences: list[Tokens]) -> None:
        """Run the reference on the sequences that are new. Never do so between a forward pass and its backward."""
        new = list({_key(tokens): tokens for tokens in sequences if _key(tokens) not in self._known}.values())
        assert self._lm.reference is not None
        with self._lm.reference.active():
            for own, log_probs in self._scored(new):
                self.remember(own, log_probs)

    def log_ratios(self, sequences: list[Tokens]) -> Tensor:
        """Run the policy without a gradient on computed sequences. Returns log π − log π_ref, in no set order."""
        device = self._lm.engine.device
        ratios = [log_probs - self.of(own, device) for own, log_probs in self._scored(sequences)]
        return torch.cat([torch.zeros(0, device=device), *ratios])

    def _scored(self, sequences: list[Tokens]) -> Iterator[tuple[list[Tokens], Tensor]]:
        """Yield the sequences of each pass, with their log-probabilities under the active weights."""
        for inputs in self._lm.passes(sequences):
            own = [sequences[index] for index in inputs.sequences]
            with torch.no_grad(), self._autocast():
                log_probs = sum_by_sequence(self._lm.score(inputs).log_probs, own)
            yield own, log_probs

    def remember(self, sequences: list[Tokens], log_probs: Tensor) -> None:
        """Keep values that the policy gave while it was still the reference."""
        found = dict(zip(map(_key, sequences), log_probs.tolist(), strict=True))
        self._known |= found
        self._unshared |= found

    def of(self, sequences: list[Tokens], device: torch.device) -> Tensor:
        """Look some up: (sequences,)."""
        return torch.tensor([self._known[_key(tokens)] for tokens in sequences], device=device)

    def share(self, processes: int) -> None:
        """Learn what the other processes have computed. All must call this together."""
        for share in all_gather(self._unshared, processes):
            self._known |= share
        self._unshared = {}

    def stored(self) -> Json:
        """Return them for a checkpoint, so that a resumed run neither computes them again nor rounds them otherwise."""
        keys = torch.tensor(list(self._known), dtype=torch.int64)
        return {"keys": keys, "log_probs": torch.tensor(list(self._known.values()), dtype=torch.float32)}

    def restore(self, stored: Json) -> None:
        """Restore the log-probabilities that `stored` gave."""
        self._known = dict(zip(stored["keys"].tolist(), stored["log_probs"].tolist(), strict=True))


def _key(tokens: Tokens) -> int:
    return digest(tokens.ids.tobytes() + tokens.is_target.tobytes())

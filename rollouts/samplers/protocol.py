"""What a collector needs of whatever writes its answers."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from litpolicy.lm.sampling.draws import Sampling
from litpolicy.lm.sampling.requests import Answer, Request, Stops

NO_PICTURES = "model.vllm_url cannot be used with pictures, and {} has one. Set it to null, to sample in this process."


@dataclass(frozen=True)
class Decoding:
    """How the requests of one session are answered."""

    stops: Stops
    sampling: Sampling
    max_tokens: int | None  # in a prompt with its answer
    in_turns: bool  # whether later requests go on from earlier answers, so that their history is worth keeping


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A model's trained weights at one moment. Two snapshots may have one `update`, and still differ.

    Attributes:
        update: How many updates the weights have had.
        tensors: All the trained weights, whole, by their names in the network. A sampler that writes with the very
            model that is trained needs none.
        probe: The log-probabilities that these weights give a fixed text, against which a server is checked.
    """

    update: int
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    probe: Sequence[float] = ()


class Sampler(Protocol):
    """Writes an answer for each request. An answer depends on its request and the weights, and on nothing else.

    Its methods may be called from any thread, but from one at a time.
    """

    def take_weights(self, weights: Snapshot) -> None:
        """Write with these weights from the next session on, and record their `update` in each answer.

        Taking the same snapshot again costs nothing.
        """

    def session(self, decoding: Decoding) -> AbstractContextManager[None]:
        """Get ready for some requests. Those that are still open when the block ends are dropped."""

    def submit(self, requests: Mapping[int, Request]) -> None:
        """Queue requests, each under a number that no other open request has. Others may be under way."""

    def results(self) -> dict[int, Answer]:
        """Work or wait for a moment, and hand over any answers that are finished, by their numbers."""

    def close(self) -> None:
        """Give up whatever outlasts a session. After `take_weights`, the sampler can be used again."""

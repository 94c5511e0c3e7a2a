"""What writes answers for a collector: the protocol, and its implementation on a model in this process."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Protocol

from litpolicy.lm.model import LanguageModel
from litpolicy.lm.sampling.draws import Sampling
from litpolicy.lm.sampling.requests import Answer, Request, Stops
from litpolicy.lm.sampling.sampler import BatchSampler


@dataclass(frozen=True)
class Decoding:
    """How the requests of one session are answered."""

    stops: Stops
    sampling: Sampling
    max_tokens: int | None  # in a prompt with its answer
    in_turns: bool  # whether later requests go on from earlier answers, so that their history is worth keeping


class Sampler(Protocol):
    """Writes an answer for each request. An answer depends on its request and the weights, and on nothing else."""

    def take_weights(self, update: int) -> None:
        """Write with the weights as they are after so many updates, and record that in each answer's `update`."""

    def session(self, decoding: Decoding) -> AbstractContextManager[None]:
        """Get ready for some requests, which are all submitted and answered within the block."""

    def submit(self, requests: Mapping[int, Request]) -> None:
        """Queue requests, each under a number that no other open request has."""

    def results(self) -> dict[int, Answer]:
        """Wait until at least one request is answered, and hand over those that are, by their numbers."""


class LocalSampler:
    """Writes with the very weights that are being trained, so nothing is copied.

    Args:
        precision: Makes the context that the model runs in, such as that of autocast.
    """

    def __init__(self, lm: LanguageModel, precision: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        self._lm = lm
        self._precision = precision
        self._update = 0
        self._write: BatchSampler | None = None
        self._queued: dict[int, Request] = {}

    def take_weights(self, update: int) -> None:
        """Note which update the model has reached."""
        self._update = update

    @contextmanager
    def session(self, decoding: Decoding) -> Iterator[None]:
        """Put the model into the form that suits decoding."""
        writing = self._lm.writing(decoding.stops, decoding.sampling, decoding.max_tokens, in_turns=decoding.in_turns)
        try:
            with self._precision(), writing as self._write:
                yield
        finally:
            self._write = None
            self._queued = {}

    def submit(self, requests: Mapping[int, Request]) -> None:
        """Queue requests. They are written together, since those that start alike share their tokens."""
        self._queued.update(requests)

    def results(self) -> dict[int, Answer]:
        """Write all that is queued."""
        assert self._write is not None, "answers are written within a session"
        requests, self._queued = self._queued, {}
        answers = self._write(list(requests.values()))
        return {number: replace(answer, update=self._update) for number, answer in zip(requests, answers, strict=True)}

"""The sampler that writes with a model in this process."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from litpolicy.lm.model import LanguageModel
from litpolicy.lm.sampling.requests import Answer, Request
from litpolicy.lm.sampling.sampler import BatchSampler

from .protocol import Decoding, Snapshot


class LocalSampler:
    """Writes with a model as it is, so nothing is copied unless a snapshot brings other weights.

    Args:
        precision: Makes the context that the model runs in, such as that of autocast.
    """

    def __init__(self, lm: LanguageModel, precision: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        self._lm = lm
        self._precision = precision
        self._weights = Snapshot(0)
        self._write: BatchSampler | None = None
        self._queued: dict[int, Request] = {}

    def take_weights(self, weights: Snapshot) -> None:
        """Note which update the weights have reached, and copy any that are given into the model."""
        if weights.tensors and weights is not self._weights:
            self._lm.load_trained(weights.tensors)
        self._weights = weights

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
        update = self._weights.update
        return {number: replace(answer, update=update) for number, answer in zip(requests, answers, strict=True)}

    def close(self) -> None:
        """Do nothing: all that it keeps belongs to the model."""

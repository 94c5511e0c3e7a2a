"""The sampler that writes with a model in this process."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from litpolicy.lm.model import LanguageModel
from litpolicy.lm.sampling.requests import Answer, Request
from litpolicy.lm.sampling.sampler import SamplingSession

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
        self._session: SamplingSession | None = None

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
            with writing as self._session:
                yield
        finally:
            self._session = None

    def submit(self, requests: Mapping[int, Request]) -> None:
        """Queue requests, which join those under way as soon as there is room."""
        assert self._session is not None, "answers are written within a session"
        self._session.submit(requests)

    def results(self) -> dict[int, Answer]:
        """Run some prompts or decode a few tokens, and hand over the answers that this has finished."""
        assert self._session is not None, "answers are written within a session"
        with self._precision():
            answers = self._session.results()
        return {number: replace(answer, update=self._weights.update) for number, answer in answers.items()}

    def close(self) -> None:
        """Do nothing: all that it keeps belongs to the model."""

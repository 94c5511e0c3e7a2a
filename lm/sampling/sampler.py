"""Write answers in this process, from the weights being trained."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import torch
from tqdm.auto import tqdm

from litpolicy.errors import UsageError
from litpolicy.lm.engine import Engine, evaluating
from litpolicy.lm.kernels.attention.static_cache import MAX_ROWS
from litpolicy.lm.sampling.grammar.masks import Grammar
from litpolicy.lm.tokenising import Tokeniser
from litpolicy.runtime.machine.memory import is_out_of_memory
from litpolicy.runtime.messages import bar_options

from .answers import AnswerRules
from .decoders.shared_rows import SharedRowDecoder
from .decoders.static import StaticDecoder
from .drafts import Draft, TokenChooser
from .draws import Sampling
from .prefix_cache import PrefixCache
from .requests import Answer, Request, Stops
from .scheduler import Scheduler
from .sizes import PREFILLED_PER_TRAINED_TOKEN, cached_tokens, history_tokens, kept_states
from .weights import decoding_weights


@dataclass(frozen=True)
class BatchSampler:
    """Each answer is what its request would get alone, up to the rounding of the logits.

    Attributes:
        budget: The tokens of a training pass. The answers that are written at once need no more memory than one.
        max_positions: A prompt must be shorter than this, and an answer ends there.
        grammar: What every answer is held to.
    """

    engine: Engine
    tokeniser: Tokeniser
    stops: Stops
    sampling: Sampling
    budget: int
    max_positions: int | None
    grammar: Grammar | None = None

    def session(self, *, in_turns: bool = False) -> "closing[SamplingSession]":
        """Open a session, in which the weights must not change. `in_turns` keeps the answers' keys and values."""
        engine = self.engine
        chooser = TokenChooser(AnswerRules(self.tokeniser, self.stops, self.max_positions, self.grammar), self.sampling)
        history = None
        if in_turns and engine.continues:
            sizes = history_tokens(engine.config, engine.device), kept_states(engine.state_bytes, engine.device)
            history = PrefixCache(*sizes)
        return closing(SamplingSession(engine, chooser, self.budget, history))

    def __call__(self, requests: Sequence[Request]) -> list[Answer]:
        """Write one answer for each request."""
        with self.session() as session:
            return session(requests)


class SamplingSession:
    """Takes requests at any time, and works on them in `results`. Between calls, the thread's modes are the caller's.

    Attributes:
        history: The keys and values of earlier prompts and answers, if they are kept.
    """

    def __init__(self, engine: Engine, chooser: TokenChooser, budget: int, history: PrefixCache | None) -> None:
        self.history = history
        self._engine = engine
        self._device = engine.device
        self._chooser = chooser
        self._budget = budget
        self._open: dict[int, Request] = {}
        self._queued: dict[int, Request] = {}  # those of the open ones that the scheduler has not seen
        self._scheduler: Scheduler | None = None
        self._decoding = ExitStack()  # undoes what has been done to the model for that scheduler
        self._bar = tqdm(desc="Writing answers", total=0, unit="token", **bar_options())
        self._tokens_done = 0  # a finished answer counts with all that it was allowed

    def submit(self, requests: Mapping[int, Request]) -> None:
        """Queue requests, each under a number that no other open request has."""
        self._open.update(requests)
        self._queued.update(requests)
        self._bar.total = (self._bar.total or 0) + sum(map(self._chooser.rules.limit, requests.values()))

    def results(self) -> dict[int, Answer]:
        """Run some prompts or decode a few tokens, and hand over the answers that this has finished."""
        if not self._open:
            return {}
        try:
            finished = self._advance()
        except Exception as error:  # whatever a model makes of sizes that the self-check did not try
            if isinstance(error, UsageError) or is_out_of_memory(error) or not self._engine.decodes:
                raise
            self._fall_back(error)
            return {}
        return {number: self._answer(self._open.pop(number), draft) for number, draft in finished.items()}

    def __call__(self, requests: Sequence[Request]) -> list[Answer]:
        """Write one answer for each request, while no other is open."""
        self.submit(dict(enumerate(requests)))
        answers: dict[int, Answer] = {}
        while self._open:
            answers |= self.results()
        return [answers[number] for number in range(len(requests))]

    def close(self) -> None:
        """Drop the open requests, and give the model its own form back."""
        self._open = {}
        self._stop_decoding()
        self._bar.close()

    def _advance(self) -> dict[int, Draft]:
        with _without_gradients(self._device.type):
            self._scheduler = scheduler = self._scheduler or self._start_decoding()
            scheduler.submit(self._queued)
            self._queued = {}
            finished = scheduler.advance()
        self._tokens_done += sum(draft.limit for draft in finished.values())
        self._bar.update(self._tokens_done + sum(len(draft.ids) for draft in scheduler.admitted.values()) - self._bar.n)
        return finished

    def _start_decoding(self) -> Scheduler:
        engine = self._engine
        self._decoding.enter_context(evaluating(engine.model))
        self._decoding.enter_context(decoding_weights(engine))
        new_tokens = int(min(self._chooser.rules.limit(Request([])), engine.packs_up_to))
        capacity = cached_tokens(engine.config, self._budget, self._device)
        kind = StaticDecoder if engine.static_decoding else SharedRowDecoder
        decoder = kind(engine, new_tokens, capacity, PREFILLED_PER_TRAINED_TOKEN * self._budget, self.history)
        self._decoding.callback(decoder.close)
        return Scheduler(decoder, self._chooser, min(MAX_ROWS, kept_states(engine.state_bytes, self._device)))

    def _stop_decoding(self) -> None:
        self._scheduler = None
        self._decoding.close()

    def _fall_back(self, error: Exception) -> None:
        """Give up the fastest path, and start the open answers again. Their seeds give them the same tokens."""
        engine = self._engine
        self._stop_decoding()
        self._queued = dict(self._open)
        if engine.compiles:
            engine.disable("compiles", error)
        else:
            engine.disable("static_decoding" if engine.static_decoding else "decodes", error)

    def _answer(self, request: Request, draft: Draft) -> Answer:
        return self._chooser.rules.answer(request, draft.ids, draft.log_probs, draft.entropy, stopped=draft.stopped)


@contextmanager
def _without_gradients(kind: str) -> Iterator[None]:
    # Autocast's cache stays off: weights cast here have no gradient, and training would pick them up.
    with torch.no_grad(), torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False):
        yield

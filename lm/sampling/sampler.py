"""Write answers in this process, from the weights being trained."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from litpolicy.errors import UsageError
from litpolicy.lm.engine import Engine, evaluating
from litpolicy.lm.grammar.masks import Grammar
from litpolicy.lm.kernels.attention.static_cache import MAX_ROWS, Shape
from litpolicy.lm.packing import shared_length
from litpolicy.lm.tokenising import Tokeniser
from litpolicy.runtime.machine.memory import available_bytes, is_out_of_memory
from litpolicy.runtime.messages import progress

from .answers import AnswerRules
from .batch import DecodingBatch
from .decoder import Decoder
from .draws import Sampling, draw
from .prefix_cache import PrefixCache
from .requests import Answer, Request, Stops
from .sizes import CACHE_SHARE, PREFILLED_PER_TRAINED_TOKEN, cached_tokens, history_tokens
from .static_decoder import StaticDecoder
from .weights import decoding_weights

STEPS_PER_READ = 4  # on a GPU. Each read waits for the device, and a batch may run on for the rest of these steps.


@dataclass(frozen=True)
class BatchSampler:
    """Each answer is what its request would get alone, up to the rounding of the logits.

    Attributes:
        budget: The tokens of a training pass. The answers are written in batches that need no more memory than one.
        max_positions: A prompt must be shorter than this, and an answer ends there.
        cache: What earlier calls have computed, within `for_turns`.
        grammar: What every answer is held to.
    """

    engine: Engine
    tokeniser: Tokeniser
    stops: Stops
    sampling: Sampling
    budget: int
    max_positions: int | None
    cache: PrefixCache | None = None
    grammar: Grammar | None = None

    @contextmanager
    def for_turns(self) -> Iterator["BatchSampler"]:
        """Yield a sampler whose calls go on from one another. The weights must not change meanwhile."""
        with self._decoding():
            yield replace(self, cache=PrefixCache(history_tokens(self.engine.config, self.engine.device)))

    def __call__(self, requests: Sequence[Request]) -> list[Answer]:
        """Write one answer for each request."""
        if not requests:
            return []
        try:
            return self._write(requests)
        except Exception as error:  # whatever a model makes of sizes that the self-check did not try
            if isinstance(error, UsageError) or is_out_of_memory(error) or not self.engine.decodes:
                raise
            if self.engine.compiles:
                self.engine.disable("compiles", error)
            else:
                self.engine.disable("static_decoding" if self.engine.static_decoding else "decodes", error)
        return self(requests)

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        kind = self.engine.device.type
        # Autocast's cache stays off: weights cast here have no gradient, and training would pick them up.
        precision = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False)
        with evaluating(self.engine.model), torch.no_grad(), precision, decoding_weights(self.engine):
            yield

    def _write(self, requests: Sequence[Request]) -> list[Answer]:
        engine = self.engine
        answers: dict[int, Answer] = {}
        cache = self.cache if engine.continues else None
        if cache is not None:
            with torch.inference_mode():
                cache.keep_only(request.prompt for request in requests)
        with self._decoding() if self.cache is None else nullcontext():
            for members in self._batches(requests):
                asked = [requests[i] for i in members]
                limits = [self._rules.limit(request) for request in asked]
                batch = DecodingBatch(asked, limits, self.sampling, self._rules.ends, self.grammar)
                if not self._is_fast(asked[0]):
                    _generate(engine, batch)
                elif engine.static_decoding:
                    _decode_on_device(engine, batch, PREFILLED_PER_TRAINED_TOKEN * self.budget, self._capacity, cache)
                else:
                    _decode(engine, batch, PREFILLED_PER_TRAINED_TOKEN * self.budget, cache)
                answers |= {member: self._answer(batch, index) for index, member in enumerate(members)}
        return [answers[index] for index in range(len(requests))]

    @cached_property
    def _rules(self) -> AnswerRules:
        return AnswerRules(self.tokeniser, self.stops, self.max_positions, self.grammar)

    @cached_property
    def _capacity(self) -> int:
        return cached_tokens(self.engine.config, self.budget, self.engine.device)

    @cached_property
    def _most_rows(self) -> int:
        """How many answers one batch may have. A recurrent layer's state is large, and each has its own."""
        room = CACHE_SHARE * available_bytes(self.engine.device)
        return max(1, min(MAX_ROWS, int(room / max(1, self.engine.state_bytes))))

    def _cache_size(self, rows: int, prompts: int, stem: int, longest: int) -> int:
        if self.engine.static_decoding:
            return Shape.holding(rows, prompts, stem, longest, self.stops.max_new_tokens).tokens
        return stem + prompts * (longest - stem) + rows * self.stops.max_new_tokens

    def _is_fast(self, request: Request) -> bool:
        return self.engine.decodes and len(request.prompt) + self._rules.limit(request) <= self.engine.packs_up_to

    def _batches(self, requests: Sequence[Request]) -> Iterator[list[int]]:
        """Group requests that fit in memory together. Sorting puts those that share their opening side by side."""
        # Only rows of one length go through `generate` together: not every model ignores padding.
        kinds = [0 if self._is_fast(request) else len(request.prompt) for request in requests]
        members: list[int] = []
        prompts = stem = longest = 0
        for index in sorted(range(len(requests)), key=lambda index: (kinds[index], requests[index].prompt)):
            prompt = requests[index].prompt
            if members:
                before = requests[members[-1]].prompt
                shares_cache = kinds[index] == 0
                if prompt != before or not shares_cache:
                    prompts += 1
                longest = max(longest, len(prompt))
                stem = min(stem, shared_length(prompt, before)) if shares_cache else 0
                cached = self._cache_size(len(members) + 1, prompts, stem, longest)
                is_full = len(members) == self._most_rows or cached > self._capacity
                if is_full or kinds[index] != kinds[members[-1]]:
                    yield members
                    members = []
            if not members:
                prompts = 1
                stem = longest = len(prompt)
            members.append(index)
        yield members

    def _answer(self, batch: DecodingBatch, index: int) -> Answer:
        drawn = batch.ids[index], batch.log_probs[index], batch.entropy[index]
        return self._rules.answer(batch.requests[index], *drawn, stopped=batch.stopped[index])


@torch.inference_mode()  # a tenth less time for each small operation
def _decode(engine: Engine, batch: DecodingBatch, prefill_budget: int, cache: PrefixCache | None) -> None:
    """Decode on a CPU, where answers share a row for as long as they agree."""
    counts = Counter(tuple(request.prompt) for request in batch.requests)
    prompts = {prompt: row for row, prompt in enumerate(counts)}
    row_of = {answer: prompts[tuple(request.prompt)] for answer, request in enumerate(batch.requests)}
    with closing(Decoder(engine, list(counts), list(counts.values()), max(batch.limits))) as decoder:
        batch.advance(decoder.prefill(prefill_budget, cache), row_of)
        for _ in progress(range(1, max(batch.limits)), "Writing answers", "token"):
            if not batch.live:
                break
            rows: dict[tuple[int, int], int] = {}  # from a parent row and a token to the new row
            for answer in batch.live:
                row_of[answer] = rows.setdefault((row_of[answer], batch.ids[answer][-1]), len(rows))
            stepped = batch.live
            batch.advance(decoder.step([parent for parent, _ in rows], [token for _, token in rows]), row_of)
            if cache is not None:
                _keep_finished(cache, batch, decoder, {answer: row_of[answer] for answer in stepped})


@torch.inference_mode()
def _decode_on_device(
    engine: Engine, batch: DecodingBatch, prefill_budget: int, capacity: int, cache: PrefixCache | None
) -> None:
    """Decode on a GPU, where each token is drawn and fed back. The host reads them now and then, to find the ends."""
    prompts: dict[tuple[int, ...], int] = {}
    owners = [prompts.setdefault(tuple(request.prompt), len(prompts)) for request in batch.requests]
    steps = max(batch.limits)
    longest = max(len(request.prompt) + limit for request, limit in zip(batch.requests, batch.limits, strict=True))
    decoder = StaticDecoder(engine, list(prompts), owners, steps, longest - 1)
    logits = decoder.prefill(prefill_budget, capacity, cache)
    uniforms = batch.uniforms(logits.device)
    answers = list(batch.live)  # the one in each row
    unread = []
    steps_per_read = 1 if batch.has_grammar else STEPS_PER_READ  # a mask depends on the token before
    for step in progress(range(steps), "Writing answers", "token"):
        if batch.has_grammar:
            logits = batch.masked(logits, answers)
        tokens, log_probs, entropy = draw(logits, uniforms[:, step, None], batch.sampling)
        tokens = tokens[:, 0]
        unread.append(torch.stack([tokens.float(), log_probs[:, 0], entropy], 1))
        if len(unread) == steps_per_read or step == steps - 1:
            stepped = batch.live
            batch.extend(answers, torch.stack(unread))
            unread.clear()
            if cache is not None:
                _keep_finished(cache, batch, decoder, {answer: answers.index(answer) for answer in stepped})
            if not batch.live:
                break
            if decoder.gains_from_keeping(len(batch.live)):
                kept = decoder.keep([answers.index(answer) for answer in batch.live])
                answers = list(batch.live)
                tokens = tokens[kept]
                uniforms = uniforms[kept]
        logits = decoder.step(tokens)


def _keep_finished(
    cache: PrefixCache, batch: DecodingBatch, decoder: Decoder | StaticDecoder, row_of: dict[int, int]
) -> None:
    """Cache the answers that have just ended, before their rows are reused. A last token has not been fed yet."""
    for answer in sorted(set(row_of) - set(batch.live)):
        cache.add_answer(batch.requests[answer].prompt, batch.ids[answer][:-1], decoder.written(row_of[answer]))


def _generate(engine: Engine, batch: DecodingBatch) -> None:
    """Decode through the model's own `generate`, which keeps its state. The draws and the stops are still ours."""
    from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

    def choose(ids: Tensor, logits: Tensor) -> Tensor:
        batch.advance(logits, {answer: answer for answer in batch.live})
        return torch.zeros_like(logits).scatter_(1, ids.new_tensor([written[-1:] for written in batch.ids]), 1.0)

    def finished(ids: Tensor, *_: object, **__: object) -> Tensor:
        return torch.full((len(ids),), not batch.live, device=ids.device)

    model: Any = engine.plain()  # transformers' types do not know that it can generate
    ids = torch.tensor([request.prompt for request in batch.requests], device=engine.device)
    base = engine.base
    # Whatever a call leaves unset is inherited from the model's own config, so that is put aside.
    own = base.generation_config
    base.generation_config = GenerationConfig()
    try:
        while batch.live:
            # Past the switching point of a LongRoPE, the cached keys are void, so it starts again from all the tokens.
            before_switch = engine.switching_point + 1 - ids.shape[1]
            steps = int(min(max(batch.limits), before_switch)) if before_switch > 0 else max(batch.limits)
            ids = model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                generation_config=GenerationConfig(max_new_tokens=steps, do_sample=False, use_cache=True),
                logits_processor=LogitsProcessorList([choose]),
                stopping_criteria=StoppingCriteriaList([finished]),
            )
    finally:
        base.generation_config = own

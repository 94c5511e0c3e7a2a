"""Write answers in this process, from the weights being trained."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from litpolicy.errors import UsageError
from litpolicy.lm.engine import Engine, evaluating
from litpolicy.lm.kernels.static_cache import MAX_ROWS, Shape
from litpolicy.lm.memory_plan import PREFILLED_PER_TRAINED_TOKEN
from litpolicy.lm.packing import shared_length
from litpolicy.lm.tokenising import Tokeniser
from litpolicy.runtime.memory import cached_tokens, is_out_of_memory
from litpolicy.runtime.messages import progress

from .batch import Wave
from .decoder import Decoder
from .draws import Sampling, draw
from .requests import Answer, Request, Stops
from .static_decoder import StaticDecoder
from .weights import decoding_weights

STEPS_PER_READ = 4  # on a GPU. Each read waits for the device, and a wave may run on for the rest of these steps.


@dataclass(frozen=True)
class Sampler:
    """Each answer is what its request would get alone, up to the rounding of the logits.

    Attributes:
        budget: The tokens of a training pass. The answers are written in waves that need no more memory than one.
        max_positions: A prompt must be shorter than this, and an answer ends there.
    """

    engine: Engine
    tokeniser: Tokeniser
    stops: Stops
    sampling: Sampling
    budget: int
    max_positions: int | None

    def __call__(self, requests: Sequence[Request]) -> list[Answer]:
        """One answer for each request."""
        if not requests:
            return []
        try:
            return self._write(requests)
        except Exception as error:  # whatever a model makes of sizes that the self-check did not try
            if isinstance(error, UsageError) or is_out_of_memory(error) or not self.engine.decodes:
                raise
            self.engine.close("static_decoding" if self.engine.static_decoding else "decodes", error)
        return self(requests)

    def _write(self, requests: Sequence[Request]) -> list[Answer]:
        engine = self.engine
        answers = dict[int, Answer]()
        kind = self.engine.device.type
        # Autocast's cache stays off: weights cast here have no gradient, and training would pick them up.
        precision = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False)
        with evaluating(engine.model), torch.no_grad(), precision, decoding_weights(engine):
            for members in self._waves(requests):
                asked = [requests[i] for i in members]
                ends = partial(self.stops.reached, tokeniser=self.tokeniser)
                wave = Wave(asked, [self._limit(request) for request in asked], self.sampling, ends)
                if not self._is_fast(asked[0]):
                    _generate(engine, wave)
                elif engine.static_decoding:
                    _decode_on_device(engine, wave, PREFILLED_PER_TRAINED_TOKEN * self.budget, self._capacity)
                else:
                    _decode(engine, wave, PREFILLED_PER_TRAINED_TOKEN * self.budget)
                answers |= {member: self._answer(wave, index) for index, member in enumerate(members)}
        return [answers[index] for index in range(len(requests))]

    @cached_property
    def _capacity(self) -> int:
        return cached_tokens(self.engine.config, self.budget, self.engine.device)

    def _cache_size(self, rows: int, prompts: int, stem: int, longest: int) -> int:
        if self.engine.static_decoding:
            return Shape.holding(rows, prompts, stem, longest, self.stops.max_new_tokens).tokens
        return stem + prompts * (longest - stem) + rows * self.stops.max_new_tokens

    def _limit(self, request: Request) -> int:
        return min(self.stops.max_new_tokens, (self.max_positions or 1 << 62) - len(request.prompt))

    def _is_fast(self, request: Request) -> bool:
        return self.engine.decodes and len(request.prompt) + self._limit(request) <= self.engine.packs_up_to

    def _waves(self, requests: Sequence[Request]) -> Iterator[list[int]]:
        """Requests that fit in memory together. Sorting puts those that share their opening side by side."""
        # Only rows of one length go through `generate` together: not every model ignores padding.
        kinds = [0 if self._is_fast(request) else len(request.prompt) for request in requests]
        members = list[int]()
        prompts = 0
        stem = 0
        longest = 0
        for index in sorted(range(len(requests)), key=lambda index: (kinds[index], requests[index].prompt)):
            prompt = requests[index].prompt
            before = requests[members[-1]].prompt if members else None
            if before is not None:
                shares = not kinds[index]
                prompts = prompts + (prompt != before or not shares)
                longest = max(longest, len(prompt))
                stem = min(stem, shared_length(prompt, before)) * shares
                cached = self._cache_size(len(members) + 1, prompts, stem, longest)
                full = len(members) == MAX_ROWS or cached > self._capacity
                if full or kinds[index] != kinds[members[-1]]:
                    yield members
                    members = []
            if not members:
                prompts = 1
                stem = len(prompt)
                longest = len(prompt)
            members.append(index)
        yield members

    def _answer(self, wave: Wave, index: int) -> Answer:
        ids = wave.ids[index]
        text, plain_text = (self.stops.text(ids, self.tokeniser, special=special) for special in (True, False))
        return Answer(text, plain_text, wave.stopped[index], ids, wave.log_probs[index], wave.entropy[index])


@torch.inference_mode()  # a tenth less time for each small operation
def _decode(engine: Engine, wave: Wave, prefill_budget: int) -> None:
    """Answers share a row for as long as they agree."""
    counts = Counter(tuple(request.prompt) for request in wave.requests)
    prompts = {prompt: row for row, prompt in enumerate(counts)}
    row_of = {answer: prompts[tuple(request.prompt)] for answer, request in enumerate(wave.requests)}
    with closing(Decoder(engine, list(counts), list(counts.values()), max(wave.limits))) as decoder:
        wave.advance(decoder.prefill(prefill_budget), row_of)
        for _ in progress(range(1, max(wave.limits)), "Writing answers", "token"):
            if not wave.live:
                break
            rows: dict[tuple[int, int], int] = {}
            row_of = {a: rows.setdefault((row_of[a], wave.ids[a][-1]), len(rows)) for a in wave.live}
            wave.advance(decoder.step([parent for parent, _ in rows], [token for _, token in rows]), row_of)


@torch.inference_mode()
def _decode_on_device(engine: Engine, wave: Wave, prefill_budget: int, capacity: int) -> None:
    """Each token is drawn on the device and fed back there. The host reads them now and then, to find the ends."""
    prompts: dict[tuple[int, ...], int] = {}
    owners = [prompts.setdefault(tuple(request.prompt), len(prompts)) for request in wave.requests]
    steps = max(wave.limits)
    longest = max(len(request.prompt) + limit for request, limit in zip(wave.requests, wave.limits, strict=True))
    decoder = StaticDecoder(engine, list(prompts), owners, steps, longest - 1)
    logits = decoder.prefill(prefill_budget, capacity)
    uniforms = wave.uniforms(logits.device)
    answers = list(wave.live)  # the one in each row
    unread = []
    for step in progress(range(steps), "Writing answers", "token"):
        tokens, log_probs, entropy = draw(logits, uniforms[:, step, None], wave.sampling)
        tokens = tokens[:, 0]
        unread.append(torch.stack([tokens.float(), log_probs[:, 0], entropy], 1))
        if len(unread) == STEPS_PER_READ or step == steps - 1:
            wave.extend(answers, torch.stack(unread))
            unread.clear()
            if not wave.live:
                break
            if decoder.gains_from_keeping(len(wave.live)):
                kept = decoder.keep([answers.index(answer) for answer in wave.live])
                answers = list(wave.live)
                tokens = tokens[kept]
                uniforms = uniforms[kept]
        logits = decoder.step(tokens)


def _generate(engine: Engine, wave: Wave) -> None:
    """The model's own `generate` keeps its state. The draws and the stops are still ours."""
    from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

    def choose(ids: Tensor, logits: Tensor) -> Tensor:
        wave.advance(logits, {answer: answer for answer in wave.live})
        return torch.zeros_like(logits).scatter_(1, ids.new_tensor([written[-1:] for written in wave.ids]), 1.0)

    def finished(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.full((len(ids),), not wave.live, device=ids.device)

    model = engine.plain()
    ids = torch.tensor([request.prompt for request in wave.requests], device=engine.device)
    base = engine.base
    # Whatever a call leaves unset is inherited from the model's own config, so that is put aside.
    own = base.generation_config
    base.generation_config = GenerationConfig()
    try:
        model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            generation_config=GenerationConfig(max_new_tokens=max(wave.limits), do_sample=False, use_cache=True),
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([finished]),
        )
    finally:
        base.generation_config = own

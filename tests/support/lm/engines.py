"""Engines and samplers on tiny random models."""

import copy
import random

import numpy as np
import pytest
import torch

from litpolicy.lm.engine import Engine
from litpolicy.lm.hub.loading import LoadOptions, load_model
from litpolicy.lm.hub.source import find_source
from litpolicy.lm.sampling.draws import Sampling
from litpolicy.lm.sampling.requests import Request, Stops
from litpolicy.lm.sampling.sampler import BatchSampler
from litpolicy.lm.self_check import self_check
from litpolicy.lm.tokenising import Tokeniser
from support.models import VOCABULARY, save_model, tokenizer


def engine_for(family, changes=None, device="cpu", **options):
    model = load_model(find_source(save_model(family, **(changes or {}))), LoadOptions(**options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:  # a new adapter is zero, and would hide a fault
            torch.nn.init.normal_(parameter, std=0.05)
        elif "norm" in name:  # and so would a weight of 1
            parameter.data += 0.1 * torch.randn_like(parameter)
    engine = Engine(model.to(device))
    return engine, self_check(engine)


def stock(engine):
    """A copy of the model with none of our forwards."""
    model = copy.deepcopy(engine.plain())
    for layer in model.modules():
        vars(layer).pop("forward", None)
    return model


def sampler_for(engine, new_tokens=12, stop_ids=(), stop_strings=(), budget=1000, max_positions=None, **sampling):
    stops = Stops(new_tokens, list(stop_ids), list(stop_strings))
    return BatchSampler(engine, Tokeniser(tokenizer(), [0]), stops, Sampling(**sampling), budget, max_positions)


def converse(sample, rewrite=False):
    """Play four turns of nine episodes on three prompts. Returns each request with its answer."""
    rng = random.Random(0)
    prompts = [[9, 8, 7, 6, 5, 4, 11 + number // 3] for number in range(9)]
    played = []
    for turn in range(4):
        requests = [Request(prompt, 100 * turn + number) for number, prompt in enumerate(prompts)]
        answers = sample(requests)
        played += zip(requests, answers, strict=True)
        prompts = [
            request.prompt + answer.ids[: 1 if rewrite else None] + rng.choices(range(VOCABULARY), k=rng.randrange(4))
            for request, answer in zip(requests[1:], answers[1:], strict=True)
        ]
    return played


def mixed_requests(rng, count=8):
    """Groups of unlike sizes, whose prompts have unlike lengths and share more or less of their opening."""
    opening = [9, 8, 30, 41, 7, 7, 12]
    prompts = [opening[: rng.randrange(8)] + rng.choices([4, 5, 6], k=rng.randint(1, 9)) for _ in range(count)]
    return [Request(prompt, rng.choice([None, *range(9)])) for prompt in prompts for _ in range(rng.randint(1, 5))]


def trickle(sampler, requests, rng, *, in_turns=False):
    """Submit requests a few at a time, while others are under way, and return their answers."""
    unsent, answers = dict(enumerate(requests)), {}
    with sampler.session(in_turns=in_turns) as session:
        while len(answers) < len(requests):
            numbers = list(unsent)[: rng.choice([0, 0, 1, 3, 8])]
            session.submit({number: unsent.pop(number) for number in numbers})
            answers |= session.results()
    return [answers[number] for number in range(len(requests))]


def assert_as_alone(sampler, requests, answers):
    """Each token is what the request's own numbers draw from a plain forward, and the first that may end it does."""
    model, stops = stock(sampler.engine).eval(), sampler.stops
    for request, answer in zip(requests, answers, strict=True):
        with torch.no_grad():
            ids = torch.tensor([request.prompt + answer.ids], device=sampler.engine.device)
            logits = model(ids).logits[0, len(request.prompt) - 1 : -1].cpu()
        log_probs = (logits.double() / sampler.sampling.temperature).log_softmax(-1)
        expected = log_probs.argmax(-1)
        if request.seed is not None:
            points = torch.tensor(np.random.default_rng(request.seed).random(len(logits)))
            expected = (log_probs.exp().cumsum(-1) <= points[:, None]).sum(-1)
        assert answer.ids == expected.tolist()
        assert answer.log_probs == pytest.approx(log_probs[range(len(logits)), expected].tolist(), abs=3e-4)
        limit = min(stops.max_new_tokens, (sampler.max_positions or 10**9) - len(request.prompt))
        ends = [length for length, token in enumerate(answer.ids, 1) if token in stops.token_ids]
        assert len(answer.ids) == min([*ends, limit])

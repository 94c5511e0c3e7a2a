"""Engines and samplers on tiny random models."""

import copy
import random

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

"""What a JSON schema adds to the time of sampling and of training's pass, on SmolLM2-135M.

python benchmarks/run.py grammar_cost

Both sides write exactly as many tokens, and take turns. The schema's list is too long to end within the limit.
"""

import time
from statistics import median

import torch

from litpolicy.lightning_modules.language.rollout import Rollout
from litpolicy.lm.model import LanguageModel, ModelSettings
from litpolicy.lm.packing import Tokens
from litpolicy.lm.sampling.draws import Sampling
from litpolicy.lm.sampling.grammar.masks import Grammar
from litpolicy.lm.sampling.requests import Request, Stops
from litpolicy.lm.self_check import check_passes
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.rewards.runner import RewardResult
from litpolicy.rollouts.samples import Sample
from litpolicy.runtime.messages import Warnings

from harness.workloads import SMOL

FIELDS = {"name": {"type": "string"}, "age": {"type": "integer"}, "role": {"enum": ["cook", "pilot", "nurse"]}}
PERSON = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 20}
ANSWERS, TOKENS, TURNS = 8, 64, 4


def update(lm, prompt, turn):
    """The seconds of sampling, and of the forward and backward pass."""
    stops = Stops(TOKENS, lm.tokeniser.stop_token_ids if lm.grammar else [], [])
    start = time.perf_counter()
    with lm.writing(stops, Sampling()) as write:
        answers = write([Request(prompt, turn * ANSWERS + index) for index in range(ANSWERS)])
    sampled = time.perf_counter()
    assert {len(answer.ids) for answer in answers} == {TOKENS}
    samples = [Sample([Tokens.of(prompt, one.ids)], one.log_probs, one, RewardResult()) for one in answers]
    for piece in Rollout(samples, torch.device("cpu")).pieces(range(ANSWERS), lm):
        lm.score(piece.inputs).log_probs.sum().backward()
    return sampled - start, time.perf_counter() - sampled


def main():
    lm = LanguageModel(ModelSettings(SMOL, lora={"r": 16}), Warnings())
    lm.load(torch.float32, seed=0)
    check_passes(lm.engine)
    prompt = lm.tokeniser.prompt(Example([{"role": "user", "content": "List some people as JSON."}]))
    start = time.perf_counter()
    grammar = Grammar({"json_schema": SCHEMA}, "the schema", lm.source.tokenizer, lm.tokeniser.stop_token_ids)
    grammar.require_room(1000)
    print(f"Compiling and checking the schema: {time.perf_counter() - start:.1f} s")
    times = {"free": [], "schema": []}
    for turn in range(TURNS + 1):
        for name, own in {"free": None, "schema": grammar}.items():
            lm.grammar = own
            times[name].append(update(lm, prompt, turn))
    for name, turns in times.items():
        sampling, training = map(median, zip(*turns[1:], strict=True))
        print(f"{name}: sampling {sampling:.2f} s, training {training:.2f} s")


if __name__ == "__main__":
    main()

"""Drive a `ServerSampler` from a script."""

from contextlib import closing
from pathlib import Path

import pytest
import torch

from litpolicy.lm.model import LanguageModel, ModelSettings
from litpolicy.lm.packing import Tokens
from litpolicy.lm.sampling.draws import Sampling
from litpolicy.lm.sampling.requests import Request, Stops
from litpolicy.rollouts.samplers.protocol import Decoding, Snapshot
from litpolicy.rollouts.samplers.vllm.probe import probe_log_probs
from litpolicy.rollouts.samplers.vllm.sampler import ServerSampler
from litpolicy.runtime.messages import Warnings
from support.rollouts.servers.front import served_model

LORA = {"r": 4}
both_ways = pytest.mark.parametrize("lora", [LORA, None], ids=["adapter", "all weights"])
REQUESTS = [Request([5 + group, 6, 7], 10 * group + member) for group in range(4) for member in range(2)]


def unloaded(lora=LORA, folder=None):
    return LanguageModel(ModelSettings(folder or served_model(), lora=lora), Warnings())


def loaded(lora=LORA, folder=None):
    lm = unloaded(lora, folder)
    lm.load(torch.float32, seed=0)
    return lm


def sampler_for(lm, fronts, seconds=60, folder="shared"):
    return closing(ServerSampler([front.url for front in fronts], lm, Path(folder).resolve(), seconds))


def moved(lm, by=0.03, update=1):
    """Change the trained weights as an update might, and return their snapshot."""
    for weight in lm.trained_weights():
        weight.data += by * torch.randn_like(weight)
    return Snapshot(update, {name: weight.clone() for name, weight in lm.whole_trained()}, probe_log_probs(lm))


def write(sampler, requests=REQUESTS, stops=None, sampling=None, max_tokens=None):
    answers = {}
    with sampler.session(Decoding(stops or Stops(3, [0], []), sampling or Sampling(), max_tokens, in_turns=False)):
        sampler.submit(dict(enumerate(requests)))
        while len(answers) < len(requests):
            answers |= sampler.results()
    return [answers[number] for number in range(len(requests))]


def logits_along(lm, request, answer):
    """What the model in this process gives before each token of an answer."""
    ids = torch.from_numpy(Tokens.of(request.prompt, answer.ids).ids)
    with torch.no_grad():
        return lm.plain()(input_ids=ids[None]).logits[0, len(request.prompt) - 1 : -1]


def assert_written_by(lm, answers, requests=REQUESTS, temperature=1.0):
    for request, answer in zip(requests, answers, strict=True):
        expected = (logits_along(lm, request, answer) / temperature).log_softmax(-1)
        assert answer.log_probs == pytest.approx(expected[range(len(answer.ids)), answer.ids].tolist(), abs=1e-4)

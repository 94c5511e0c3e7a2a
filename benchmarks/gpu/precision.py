"""Our fast paths in bf16 beside the stock model in bf16, each against the stock model in fp32."""

import copy
import random

import torch

from litpolicy.lm.engine import Engine
from litpolicy.lm.hub.loading import LoadOptions, load_model
from litpolicy.lm.hub.source import find_source
from litpolicy.lm.packing import Tokens
from litpolicy.lm.sampling.draws import Sampling
from litpolicy.lm.sampling.requests import Request, Stops
from litpolicy.lm.sampling.sampler import BatchSampler
from litpolicy.lm.self_check import self_check
from litpolicy.lm.tokenising import Tokeniser

from gpu import jobs
from harness import workloads

ANSWERS, NEW_TOKENS = 4, 32
ALLOWED = 2  # times the stock model's own error in bf16


def gradient_of(model):
    found = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])
    model.zero_grad()
    return found


def stock_pass(model, prompt, answers, *, bf16):
    """Each answer's log-probabilities, end to end, and the gradient of their sum."""
    found = []
    for answer in answers:
        ids = torch.tensor([prompt + answer.ids], device="cuda")
        with torch.autocast("cuda", torch.bfloat16, enabled=bf16):
            logits = model(input_ids=ids).logits[0, len(prompt) - 1 : -1]
        log_probs = logits.float().log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]
        log_probs.sum().backward()
        found.append(log_probs.detach())
    return torch.cat(found), gradient_of(model)


def our_pass(engine, prompt, answers):
    (work,) = engine.passes([Tokens.of(prompt, answer.ids) for answer in answers], 4096)
    with torch.autocast("cuda", torch.bfloat16):
        log_probs = engine.score(work).log_probs
    log_probs.sum().backward()
    by_answer = dict(zip(work.sequences, log_probs.detach().view(len(answers), -1), strict=True))
    return torch.cat([by_answer[index] for index in range(len(answers))]), gradient_of(engine.model)


def compare(toy):
    job = jobs.job_named("grpo-1.5b", toy)
    jobs.make_weights_instead_of_reading_them()
    source = find_source(jobs.write_model(job))
    model = load_model(source, LoadOptions(lora={"r": job.rank}, frozen_dtype=torch.bfloat16)).cuda()
    for name, weight in model.named_parameters():
        if "lora_B" in name:  # a new adapter is 0, and would hide a fault
            torch.nn.init.normal_(weight, std=0.01)
    stock, engine = copy.deepcopy(model), Engine(model)
    self_check(engine)

    prompt = source.tokenizer.encode(workloads.words(random.Random(0), job.prompt))
    stops = Stops(min(NEW_TOKENS, job.new_tokens), [], [])
    sampler = BatchSampler(engine, Tokeniser(source.tokenizer, []), stops, Sampling(), 4096, None)
    with torch.autocast("cuda", torch.bfloat16):
        answers = sampler([Request(prompt, seed) for seed in range(ANSWERS)])
    sampled = torch.tensor([value for answer in answers for value in answer.log_probs], device="cuda")
    trained, gradient = our_pass(engine, prompt, answers)
    plain, plain_gradient = stock_pass(stock, prompt, answers, bf16=True)
    exact, exact_gradient = stock_pass(stock.float(), prompt, answers, bf16=False)

    log_probs = {"sampler": sampled, "trainer": trained, "stock": plain}
    gradients = {"trainer": gradient, "stock": plain_gradient}
    errors = {
        "mean_log_prob_error": {name: (found - exact).abs().mean().item() for name, found in log_probs.items()},
        "relative_gradient_error": {
            name: ((found - exact_gradient).norm() / exact_gradient.norm()).item() for name, found in gradients.items()
        },
    }
    close = all(error <= ALLOWED * kind["stock"] + 1e-3 for kind in errors.values() for error in kind.values())
    results = errors | {"sampler_gap": (sampled - trained).abs().mean().item(), "closed": engine.disabled}
    if engine.disabled or not close:
        reason = f"Closed: {', '.join(engine.disabled)}." if engine.disabled else "Too far from fp32."
        return {"status": "failed", "reason": reason, **results}
    return {"status": "passed", **results}

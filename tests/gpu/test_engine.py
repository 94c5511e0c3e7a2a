"""FlexAttention and captured decoding: against the plain paths, and when they fail on a shape that is new."""

import random
from dataclasses import replace

import pytest
import torch

from litpolicy.lm.hub.loading import LoadOptions, load_model
from litpolicy.lm.hub.source import find_source
from litpolicy.lm.kernels.attention import flex
from litpolicy.lm.packing import Tokens
from litpolicy.lm.sampling.decoders.static import StaticDecoder
from litpolicy.lm.sampling.requests import Request
from litpolicy.lm.self_check import check_continuing
from support.lm.engines import assert_as_alone, converse, engine_for, sampler_for, stock, trickle
from support.lm.gpus import BF16, WIDE_HEADS, gpu_engine, gpu_job
from support.models import VOCABULARY, save_model
from support.running import cli

OFTEN = list(range(0, VOCABULARY, 9))  # stop tokens that end answers at unlike lengths
LONG_ROWS = [Tokens.of([7, 8, 9] * 100, [index, 5] * 75) for index in range(3)]  # past the smallest bucket


def requests(shift=0, generations=5):
    prompts = [[9, 8, 7, 30 + shift, *range(40, 40 + length)] for length in (0, 3, 4, 9)]
    return [Request(prompt, 100 * i + j + shift) for i, prompt in enumerate(prompts) for j in range(generations)]


def assert_sampled_from_the_model(engine, asked, answers, tolerance=2e-4):
    model = stock(engine).eval()
    for request, answer in zip(asked, answers, strict=True):
        ids = torch.tensor([request.prompt + answer.ids], device="cuda")
        with torch.no_grad():
            log_probs = model(ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])
        expected = log_probs[len(request.prompt) - 1 :, 0].tolist()
        assert answer.log_probs == pytest.approx(expected, abs=tolerance)


def gradient(engine):
    for work in engine.passes(LONG_ROWS, 10**6):
        engine.score(work).log_probs.mean().backward()
    found = torch.cat([weight.grad.flatten() for weight in engine.model.parameters() if weight.requires_grad])
    engine.model.zero_grad()
    return found.cpu()


@pytest.mark.parametrize(("family", "changes"), [("gemma2", {}), ("gpt2", {"n_positions": 20})])
def test_replayed_decoding_gives_the_models_own_log_probs_as_answers_end(family, changes):
    engine = gpu_engine(family, changes, lora={"r": 4})
    for shift in range(2):
        answers = sampler_for(engine, stop_ids=OFTEN, max_positions=20)(requests(shift))
        assert len({len(answer.ids) for answer in answers}) > 3
        assert_sampled_from_the_model(engine, requests(shift), answers)
    assert (engine.replays, engine.disabled) == (True, {})


@pytest.mark.parametrize("lora", [None, {"r": 4}], ids=["all", "lora"])
def test_a_graph_follows_the_weights_as_they_are_trained_or_replaced(lora):
    engine = gpu_engine(lora=lora, frozen_dtype=torch.bfloat16)
    trained = [weight for weight in engine.model.parameters() if weight.requires_grad]
    for change in ("none", "in place", "new memory"):
        for weight in trained if change != "none" else ():
            moved = weight.data + 0.05 * torch.randn_like(weight)
            weight.data = moved if change == "new memory" else weight.data.copy_(moved)
        with torch.autocast("cuda", torch.bfloat16):
            answers = sampler_for(engine)(requests(generations=1))
            assert_sampled_from_the_model(engine, requests(generations=1), answers, tolerance=0.15)
    assert engine.disabled == {}


@pytest.mark.parametrize("replays", [True, False])
def test_decoding_waits_for_the_device_less_than_once_for_each_token(simulated, replays):
    engine, waits = gpu_engine(), {}
    engine.replays = replays
    for tokens in (32, 32, 64):
        simulated.waits = 0
        sampler_for(engine, new_tokens=tokens)(requests())
        waits[tokens] = simulated.waits
    assert waits[32] < 32  # with all that a rollout needs at its start
    assert waits[64] - waits[32] < 32 / 2


def test_each_shape_is_captured_once_in_a_run_on_one_stream(simulated, monkeypatch):
    shapes, replay = set(), StaticDecoder._replay

    def noted(decoder):
        shapes.add((replace(decoder._shape, rows=len(decoder._ids)), decoder._cells))
        return replay(decoder)

    monkeypatch.setattr(StaticDecoder, "_replay", noted)
    cli(*gpu_job("grpo"), BF16, "--trainer.max_steps=8", "--model.max_new_tokens=6", "--model.num_iterations=1")
    assert simulated.captures == len(shapes) <= 6
    assert simulated.replays > 10 * simulated.captures
    assert simulated.streams == 1


def test_requests_join_a_replayed_batch_without_a_capture_for_each(simulated, monkeypatch):
    monkeypatch.setattr("litpolicy.lm.sampling.sampler.MAX_ROWS", 8)
    admissions, admit = [], StaticDecoder.admit
    engine, rng = gpu_engine("gemma2"), random.Random(0)
    monkeypatch.setattr(StaticDecoder, "admit", lambda *given: admissions.append(1) or admit(*given))
    sampler = sampler_for(engine, stop_ids=OFTEN, max_positions=24)
    asked = [Request([9, 8, 30 + prompt, *[5] * (prompt % 4)], seed) for prompt in range(40) for seed in (prompt, 99)]
    assert_as_alone(sampler, asked, trickle(sampler, asked, rng))
    assert (engine.replays, engine.disabled) == (True, {})
    assert 0 < simulated.captures <= 4 < 10 <= len(admissions)


def test_a_router_that_waits_for_the_device_decodes_without_graphs():
    engine = gpu_engine()
    engine.model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output * bool(output.abs().sum()))
    assert_sampled_from_the_model(engine, requests(), sampler_for(engine)(requests()))
    assert list(engine.disabled) == ["replays"]


def test_a_graph_that_gives_other_logits_on_a_new_shape_is_dropped():
    engine, calls = gpu_engine(), []
    sampler_for(engine)(requests(generations=1))

    def differs_when_captured(layer, inputs, output):
        calls.append(1)
        return output * (1 - 3 * torch.cuda.is_current_stream_capturing())

    engine.model.model.layers[0].mlp.register_forward_hook(differs_when_captured)
    assert_sampled_from_the_model(engine, requests(), sampler_for(engine)(requests()))
    assert engine.disabled == {"replays": "Decoding is not replayed as CUDA graphs: a replay gives other logits."}


def test_a_decoder_that_fails_on_many_rows_gives_way_to_generate():
    engine = gpu_engine()

    def fails(module, arguments, options):
        if "step" in options and len(options["input_ids"]) > 8:
            raise RuntimeError("invalid configuration argument")

    engine.model.register_forward_pre_hook(fails, with_kwargs=True)
    assert_sampled_from_the_model(engine, requests(), sampler_for(engine)(requests()))
    assert "invalid configuration argument" in engine.disabled["decodes"]


@pytest.mark.parametrize("fault", [None, "forward", "backward", "wrong", "second layer"])
def test_flex_attention_gives_the_plain_gradient_or_gives_way(monkeypatch, fault):
    options = {"lora": {"r": 4}, "gradient_checkpointing": True}
    expected = gradient(engine_for("gemma2", WIDE_HEADS, **options)[0])
    engine, kernel, calls = gpu_engine("gemma2", **options), flex._kernel("cuda"), []

    def refuse(*_):
        raise RuntimeError("out of resource")

    def faulty(query, *arguments, **settings):
        output = kernel(query, *arguments, **settings)
        calls.append(1)
        if fault == "forward" or (fault == "second layer" and len(calls) == 3):
            refuse()
        if fault == "backward":
            output.register_hook(refuse)
        return output.roll(1, 2) if fault == "wrong" else output

    monkeypatch.setattr(flex, "_kernel", lambda device_type: faulty)
    torch.testing.assert_close(gradient(engine), expected, rtol=1e-2, atol=1e-4)
    assert list(engine.disabled) == (["flex"] if fault else [])
    assert calls


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_later_turns_run_only_what_is_new_and_draw_what_they_would_without_the_cache(family):
    engine = gpu_engine(family)
    check_continuing(engine)
    sampler = sampler_for(engine, 6, range(0, 336, 5))
    expected = converse(sampler)
    prefilled = []
    embeddings = engine.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: prefilled.append(inputs[0].numel() * (len(inputs[0]) == 1)))
    with sampler.session(in_turns=True) as sample:
        played = converse(sample)
    assert engine.disabled == {}
    for (_, found), (_, plain) in zip(played, expected, strict=True):
        assert found.ids == plain.ids
        assert found.log_probs == pytest.approx(plain.log_probs, abs=1e-3)
    assert sum(prefilled) <= 9 + 4 * (len(played) - 9)  # a last token, and up to three of observation


def test_a_continued_adapter_is_read_on_the_host_and_not_on_the_first_gpu():
    load_model(find_source(save_model()), LoadOptions(lora={"r": 2})).save_pretrained("adapter")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.max_memory_allocated()
    load_model(find_source("adapter"), LoadOptions(lora={}))
    assert torch.cuda.max_memory_allocated() == before

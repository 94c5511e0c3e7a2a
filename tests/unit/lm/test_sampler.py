import random

import pytest
import torch
from transformers import GenerationConfig
from transformers.generation import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from litpolicy.lm.engine import Engine
from litpolicy.lm.hub.loading import LoadOptions, load_model
from litpolicy.lm.hub.source import find_source
from litpolicy.lm.packing import Tokens
from litpolicy.lm.sampling import sizes as sizes_of
from litpolicy.lm.sampling.draws import Sampling, draw
from litpolicy.lm.sampling.requests import Request
from litpolicy.lm.self_check import self_check
from support.lm.engines import engine_for, sampler_for, stock
from support.models import FAST, HYBRID, PADDED, VOCABULARY, save_model

STEM = [9, 0, 8, 30, 41, 7, 7]  # with a stop token inside
PROMPTS = [[*STEM, 5], STEM, [*STEM, 5, 6, 7, 8, 9], [*STEM[:3], 77], [*STEM, 6]]
OFTEN = list(range(0, VOCABULARY, 7))  # stop tokens that end answers at unlike lengths


def requests(generations=4):
    return [Request(prompt, 100 * i + j) for i, prompt in enumerate(PROMPTS) for j in range(generations)]


def ids(answers):
    return [answer.ids for answer in answers]


def plain_log_probs(engine, prompt, completion, temperature=1.0):
    with torch.no_grad():
        logits = stock(engine)(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def shapes_run(engine):
    seen = []
    engine.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape))
    return seen


@pytest.mark.parametrize("lora", [None, {"r": 4}], ids=["all", "lora"])
@pytest.mark.parametrize("family", [*FAST, *HYBRID, *PADDED])
def test_greedy_equals_generate_and_log_probs_equal_the_trainers(family, lora):
    engine, _ = engine_for(family, lora=lora)
    assert engine.decodes == (family not in PADDED)
    model, settings = stock(engine).eval(), GenerationConfig(max_new_tokens=12, do_sample=False, eos_token_id=[0, 1])
    prompts, expected = [*PROMPTS, [200]], []
    for prompt in map(torch.tensor, prompts):
        row = model.generate(input_ids=prompt[None], attention_mask=prompt[None] * 0 + 1, generation_config=settings)
        expected.append(row[0, len(prompt) :].tolist())
    assert ids(sampler_for(engine, stop_ids=[0, 1])([Request(prompt) for prompt in prompts])) == expected

    answers = sampler_for(engine, stop_ids=OFTEN, temperature=0.7)(requests())
    assert len({len(answer.ids) for answer in answers}) > 2
    sequences = [Tokens.of(request.prompt, answer.ids) for request, answer in zip(requests(), answers, strict=True)]
    for work in engine.passes(sequences, 1000):
        scores = engine.score(work, temperature=0.7, entropy=True)
        sampled = torch.tensor([p for index in work.sequences for p in answers[index].log_probs])
        torch.testing.assert_close(sampled, scores.log_probs, rtol=0, atol=1e-4)
        assert sum(answers[i].entropy for i in work.sequences) == pytest.approx(scores.entropy.sum().item(), rel=1e-4)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_sampled_frequencies_follow_the_model_and_none_of_its_own_settings(family):
    engine, _ = engine_for(family, {"vocab_size": 12, "initializer_range": 0.2})
    engine.model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=9.0, no_repeat_ngram_size=1)
    count, prompt = 6000, [3, 4, 5]
    answers = sampler_for(engine, new_tokens=2, temperature=1.3)([Request(prompt, seed) for seed in range(count)])
    observed = torch.zeros(12, 12)
    for first, second in ids(answers):
        observed[first, second] += 1

    def chi_square_z(temperature):
        rows = [plain_log_probs(engine, prompt, [first, 0], temperature) for first in range(12)]
        expected = count * torch.stack([(row[0, first] + row[1]).exp() for first, row in enumerate(rows)])
        large = expected >= 5
        cells = [torch.cat([x[large], x[~large].sum()[None] + 1e-9]) for x in (observed, expected)]
        freedom = len(cells[0]) - 1
        return (((cells[0] - cells[1]) ** 2 / cells[1]).sum() - freedom) / (2 * freedom) ** 0.5

    assert abs(chi_square_z(1.3)) < 3.5
    assert chi_square_z(1.0) > 7  # so the test can fail


@pytest.mark.parametrize("lists", [(3, 9), (30,)])
@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1.0), (5, 1.0), (None, 0.6), (8, 0.7), (1, 1.0), (999, 1e-9)])
def test_top_k_and_top_p_keep_what_transformers_keeps(top_k, top_p, lists, monkeypatch):
    monkeypatch.setattr("litpolicy.lm.sampling.draws.SHORT_LISTS", lists)
    logits = torch.randn(6, 40, generator=torch.Generator().manual_seed(0)) * 2
    expected = TemperatureLogitsWarper(0.8)(None, logits)
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 40)(None, expected)).softmax(-1)
    grid = torch.cat([torch.arange(5000, dtype=torch.float64) / 5000, torch.tensor([1 - 2**-53], dtype=torch.float64)])
    tokens, _, _ = draw(logits, grid.expand(6, -1), Sampling(0.8, top_k, top_p))
    found = torch.nn.functional.one_hot(tokens, 40).float().mean(1)
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-4)
    assert (found[expected == 0] == 0).all()


@pytest.mark.parametrize("vocabulary", [5, 256, 1000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_draw_inverts_the_plain_cdf_and_never_gives_a_forbidden_token(vocabulary, dtype):
    generator = torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(4, vocabulary, generator=generator)).to(dtype)
    logits[1:, : vocabulary // 2] = logits[2:, -2:] = -torch.inf
    points = torch.rand(4, 200, generator=generator, dtype=torch.float64)
    points[:, 0] = 0
    tokens, log_probs, entropy = draw(logits, points, Sampling(0.7))
    plain = torch.distributions.Categorical(logits=logits.double() / 0.7)
    assert torch.equal(tokens, (plain.probs.cumsum(-1)[:, None] <= points[..., None]).sum(-1))
    torch.testing.assert_close(log_probs, plain.logits.gather(1, tokens).float())
    torch.testing.assert_close(entropy, plain.entropy().float())
    assert draw(logits, torch.full((4, 1), 1 - 2**-53, dtype=torch.float64), Sampling())[1].min() > -100


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
@pytest.mark.parametrize("seed", range(4))
def test_an_answer_is_the_same_alone_in_any_batch_and_on_any_path(family, seed):
    rng, (engine, _) = random.Random(seed), engine_for(family)
    prompts = [STEM[: rng.randrange(8)] + [rng.randrange(4, 7) for _ in range(rng.randint(1, 9))] for _ in range(7)]
    asked = [Request(rng.choice(prompts), rng.choice([None, *range(9)])) for _ in range(30)]
    settings = {"stop_ids": OFTEN, "temperature": 0.3, "max_positions": 20}
    together = ids(sampler_for(engine, **settings)(asked))
    assert together == [sampler_for(engine, **settings)([request])[0].ids for request in asked]
    assert together == ids(sampler_for(engine, budget=3, **settings)(asked))
    assert all(len(request.prompt + answer) <= 20 for request, answer in zip(asked, together, strict=True))
    engine.static_decoding = True  # as on a GPU, but for the graphs
    assert together == ids(sampler_for(engine, **settings)(asked))
    assert together == ids(sampler_for(engine, budget=30, **settings)(asked))
    assert engine.disabled == {}
    engine.decodes = False
    assert together == ids(sampler_for(engine, **settings)(asked))


def test_each_distinct_token_is_computed_once_and_finished_rows_go():
    engine, _ = engine_for("llama", gradient_checkpointing=True)
    seen, asked = shapes_run(engine), requests(8)
    answers = sampler_for(engine, stop_ids=OFTEN, temperature=0.2)(asked)
    read = {tuple(prompt[:end]) for prompt in PROMPTS for end in range(1, len(prompt) + 1)}
    written = {
        (tuple(request.prompt), tuple(answer.ids[:end]))
        for request, answer in zip(asked, answers, strict=True)
        for end in range(1, len(answer.ids))
    }
    assert seen[0] == (1, len(read))
    assert sum(shape.numel() for shape in seen[1:]) == len(written) < sum(len(a.ids) - 1 for a in answers)


@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_an_answer_ends_at_its_first_stop_token_or_string(family):
    engine, _ = engine_for(family)
    endless = sampler_for(engine, new_tokens=30)
    whole = endless([Request(STEM, 1)])[0]
    assert (len(whole.ids), whole.stopped) == (30, False)
    stop = whole.ids[9]
    (found,) = sampler_for(engine, new_tokens=30, stop_ids=[whole.ids[20], stop])([Request(STEM, 1)])
    assert (found.ids, found.stopped) == (whole.ids[: whole.ids.index(stop) + 1], True)
    assert found.text == endless.tokeniser.decode(found.ids[:-1])
    pairs = (endless.tokeniser.decode(whole.ids[at : at + 2]) for at in range(4, 28))
    string = next(text for text in pairs if text.isascii())  # it spans two tokens
    (found,) = sampler_for(engine, new_tokens=30, stop_strings=["never", string])([Request(STEM, 1)])
    assert (found.text, found.stopped) == (whole.text[: whole.text.index(string) + len(string)], True)
    assert string not in endless.tokeniser.decode(found.ids[:-1])


@pytest.mark.parametrize("capability", ["DEFAULT", "AVX2"])
@pytest.mark.parametrize(("lora", "share"), [({"r": 4}, 0.6), ({"r": 4}, 0), ({"r": 4, "use_dora": True}, 0.6)])
@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_lora_is_merged_where_it_can_be_and_the_weights_never_change(monkeypatch, family, lora, share, capability):
    engine, _ = engine_for(family, lora=lora)
    monkeypatch.setattr(sizes_of, "COPY_SHARE", share)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    before, calls = {name: weight.clone() for name, weight in engine.model.state_dict().items()}, []
    adapter = next(module for name, module in engine.model.named_modules() if name.endswith("lora_A.default"))
    adapter.register_forward_pre_hook(lambda *_: calls.append(1))
    (answer,) = sampler_for(engine)([Request(STEM, 0)])
    assert (not calls) == (share > 0 and "use_dora" not in lora)
    torch.testing.assert_close(engine.model.state_dict(), before, rtol=0, atol=0)
    expected = plain_log_probs(engine, STEM, answer.ids)[range(12), answer.ids]
    torch.testing.assert_close(torch.tensor(answer.log_probs), expected, rtol=0, atol=1e-4)
    engine.score(engine.passes([Tokens.of(STEM, answer.ids)], 99)[0])
    assert calls  # the layers are themselves again


def test_sampling_under_autocast_leaves_every_weight_its_gradient(monkeypatch):
    engine, _ = engine_for("llama", lora={"r": 4})
    monkeypatch.setattr(sizes_of, "COPY_SHARE", 0)  # so that autocast casts the trained weights themselves
    with torch.autocast("cpu", torch.bfloat16):
        (answer,) = sampler_for(engine)([Request(STEM, 0)])
        log_probs = engine.score(engine.passes([Tokens.of(STEM, answer.ids)], 99)[0]).log_probs
    log_probs.sum().backward()
    assert all(weight.grad is not None for weight in engine.model.parameters() if weight.requires_grad)
    torch.testing.assert_close(torch.tensor(answer.log_probs), log_probs, rtol=0, atol=0.1)


def test_the_self_check_catches_a_model_that_decodes_differently():
    model = load_model(find_source(save_model()), LoadOptions())
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output * (1 + (output.shape[1] == 1)))
    engine = Engine(model)
    assert "answers through `generate`" in self_check(engine)[0]
    assert (engine.packs, engine.decodes) == (True, False)

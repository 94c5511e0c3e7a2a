"""The cache between turns, and passes of whole episodes, against plain versions."""

import random

import pytest
import torch

from litpolicy.lm.packing import Tokens, bundled_passes
from litpolicy.lm.sampling import sampler as sampler_module
from litpolicy.lm.sampling.requests import Request
from litpolicy.lm.self_check import check_continuing
from support.lm.engines import converse, engine_for, sampler_for, stock
from support.models import FAST, HYBRID, VOCABULARY

OFTEN = range(0, VOCABULARY, 5)


def tokens_run(engine):
    seen = []
    engine.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numel()))
    return seen


@pytest.mark.parametrize("family", [*FAST, *HYBRID])
def test_turns_from_the_cache_have_the_log_probabilities_of_a_plain_forward(family):
    engine, _ = engine_for(family, lora={"r": 2})
    check_continuing(engine)
    assert engine.continues
    model = stock(engine).eval()
    with sampler_for(engine, 6, OFTEN, budget=8).session(in_turns=True) as sample:
        played = converse(sample, rewrite=len(family) % 2)
    for request, answer in played:
        logits = model(torch.tensor([request.prompt + answer.ids])).logits[0, len(request.prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(answer.ids)), answer.ids]
        assert answer.log_probs == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize("rewrite", [False, True])
def test_each_distinct_token_of_history_is_computed_once(rewrite):
    engine, _ = engine_for("llama")
    check_continuing(engine)
    seen = tokens_run(engine)
    with sampler_for(engine, 6, OFTEN).session(in_turns=True) as sample:
        played = converse(sample, rewrite)
    fed = [tuple(request.prompt + answer.ids[:-1]) for request, answer in played]
    distinct = {ids[:end] for ids in fed for end in range(1, len(ids) + 1)}
    repeated = sum(any(ids[: len(r.prompt)] == tuple(r.prompt) for ids in fed[:i]) for i, (r, _) in enumerate(played))
    assert len(distinct) <= sum(seen) <= len(distinct) + repeated  # a known prompt's last token runs for its logits


@pytest.mark.parametrize("rewrite", [False, True])
def test_a_hybrid_goes_on_from_its_states_also_where_the_template_rewrites_each_answer(rewrite):
    engine, _ = engine_for("qwen3_5_text")
    check_continuing(engine)
    sampler, prompt, read = sampler_for(engine, 5), [9] * 30, []
    with sampler.session(in_turns=True) as sample:
        played = []
        for turn in range(6):
            seen = tokens_run(engine)
            played.append((Request(prompt, turn), *sample([Request(prompt, turn)])))
            read.append(seen[0])
            prompt = prompt + ([7] * 5 if rewrite else played[-1][1].ids) + [11, 12, 13]
    assert read == ([30, 38, 16, 16, 16, 16] if rewrite else [30, 4, 4, 4, 4, 4])
    for request, answer in played:
        assert answer.log_probs == pytest.approx(sampler([request])[0].log_probs, abs=1e-4)


@pytest.mark.parametrize("capacity", [0, 5, 40, 90])
@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_cache_that_overflows_changes_no_draw(monkeypatch, family, capacity):
    engine, _ = engine_for(family)
    monkeypatch.setattr(sampler_module, "kept_states", lambda *_: 6)
    check_continuing(engine)
    sampler = sampler_for(engine, 6, OFTEN)
    expected = [answer.ids for _, answer in converse(sampler)]
    monkeypatch.setattr(sampler_module, "history_tokens", lambda *_: capacity)
    with sampler.session(in_turns=True) as sample:
        assert [answer.ids for _, answer in converse(sample)] == expected
    assert sample.history.has_overflowed


def test_a_full_cache_forgets_the_oldest_turn_and_keeps_that_of_an_episode_whose_tool_is_running(monkeypatch):
    engine, _ = engine_for("llama")
    check_continuing(engine)
    monkeypatch.setattr(sampler_module, "history_tokens", lambda *_: 80)
    with sampler_for(engine, 1).session(in_turns=True) as session:

        def tokens_run_for(number, prompt):
            seen = tokens_run(engine)
            session.submit({number: Request(prompt)})
            assert list(session.results()) == [number]
            return sum(seen)

        assert [tokens_run_for(number, [10 + number] * 15) for number in range(6)] == [15] * 6
        assert tokens_run_for(4, [14] * 15 + [7]) == 1
        assert tokens_run_for(0, [10] * 15 + [7]) == 16


@pytest.mark.parametrize("packed", [True, False])
def test_passes_keep_families_whole_and_within_the_budget(packed):
    rng = random.Random(0)
    for _ in range(60):
        batch, families = [], []
        for _ in range(rng.randint(1, 6)):
            size = rng.randint(1, 3)
            families.append(range(len(batch), len(batch) + size))
            batch += [Tokens.of(rng.choices([1, 2], k=rng.randint(1, 9)), [3, 4]) for _ in range(size)]
        budget = rng.randint(1, 60)
        passes = list(bundled_passes(batch, families, budget, packed=packed))
        assert sorted(index for inputs in passes for index in inputs.sequences) == list(range(len(batch)))
        for inputs in passes:
            inside = [family for family in families if family[0] in inputs.sequences]
            assert sorted(inputs.sequences) == [index for family in inside for index in family]
            assert len(inside) == 1 or inputs.ids.numel() <= budget

"""Requests join a running batch and take finished answers' rows, and each still gets the answer that it would alone."""

import itertools
import random
import shutil
from dataclasses import replace

import pytest
import torch

from litpolicy.lm.sampling import sampler as sampler_module
from litpolicy.lm.sampling.decoders.shared_rows import SharedRowDecoder
from litpolicy.lm.sampling.grammar.masks import Grammar
from litpolicy.lm.sampling.requests import Request
from litpolicy.lm.self_check import check_continuing
from support.lm.engines import assert_as_alone, engine_for, mixed_requests, sampler_for, trickle
from support.models import HYBRID, VOCABULARY, tokenizer

OFTEN = range(0, VOCABULARY, 7)  # stop tokens that end answers at unlike lengths
WIDE = {"hidden_size": 256, "intermediate_size": 80, "initializer_range": 0.05}
NEEDS_CC = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


@pytest.fixture
def room(monkeypatch):
    """Set how many rows and cached tokens there are."""

    def set_to(rows, tokens=10**4):
        monkeypatch.setattr(sampler_module, "MAX_ROWS", rows)
        monkeypatch.setattr(sampler_module, "cached_tokens", lambda *_: tokens)

    return set_to


def inputs_seen(engine):
    """The token ids of each call of the model: one row for prompts, and one column for a decoding step."""
    prompts, steps = [], []

    def note(model, arguments, options):
        (steps if "step" in options else prompts).append(options["input_ids"].flatten().tolist())

    engine.model.register_forward_pre_hook(note, with_kwargs=True)
    return prompts, steps


@pytest.mark.parametrize(
    ("family", "path"),
    [
        *[(family, path) for family in ("gpt2", "gemma2") for path in ("shared rows", "static")],
        *[(family, "shared rows") for family in list(HYBRID)[:3]],
        pytest.param("llama", "compiled", marks=NEEDS_CC),
        ("bloom", "generate"),
    ],
)
def test_an_answer_is_the_same_whenever_it_joins_and_however_little_room_there_is(family, path, room):
    engine, _ = engine_for(family, WIDE if path == "compiled" else None)
    engine.static_decoding = path == "static"  # as on a GPU, but for the graphs
    if family not in HYBRID:
        check_continuing(engine)
    paths = dict(engine.disabled)
    sampler = sampler_for(engine, 20, OFTEN, max_positions=30, temperature=0.8)
    for seed, (rows, tokens) in enumerate([(3, 10**4), (32, 900 if path == "static" else 160), (32, 10**4)]):
        rng = random.Random(seed)
        room(rows, tokens)
        asked = mixed_requests(rng, 3 if path == "generate" else 7)
        assert_as_alone(sampler, asked, trickle(sampler, asked, rng, in_turns=seed == 2))
    assert (engine.disabled, engine.compiles_whole_steps) == (paths, path == "compiled")


@pytest.mark.parametrize("static", [False, True])
def test_a_grammar_holds_each_answer_from_wherever_it_joins(static, room):
    engine, _ = engine_for("llama")
    engine.static_decoding = static
    grammar = Grammar({"regex": "[a-c]{1,9}[0-9]"}, "model.grammar", tokenizer(), [0])
    sampler, rng = replace(sampler_for(engine, stop_ids=[0]), grammar=grammar), random.Random(0)
    asked = mixed_requests(rng, 5)
    alone = [sampler([request])[0].ids for request in asked]
    room(4)
    assert [answer.ids for answer in trickle(sampler, asked, rng)] == alone
    assert len(set(map(len, alone))) > 1


def test_a_long_static_answer_keeps_its_draws_while_the_rows_around_it_shrink():
    engine, _ = engine_for("llama")
    engine.static_decoding = True
    sampler = sampler_for(engine, 100, max_positions=104)
    asked = [Request([5] * 95, seed) for seed in range(10)] + [Request([6, 7], 10)]
    assert_as_alone(sampler, asked, sampler(asked))
    assert engine.disabled == {}


@pytest.mark.parametrize("static", [False, True])
def test_short_answers_pass_through_one_row_while_a_long_one_keeps_the_other(static, room):
    engine, _ = engine_for("llama")
    engine.static_decoding = static
    room(2)
    asked = [Request([4], 0), *(Request([5 + seed] * 77, seed) for seed in range(3))]  # of 79 and of 3 tokens
    with sampler_for(engine, 80, max_positions=80).session() as session:
        session.submit(dict(enumerate(asked)))
        order = [number for _ in range(100) for number in session.results()]
    assert order == [1, 2, 3, 0]


def test_no_token_of_a_prompt_runs_twice_although_its_answers_start_at_different_times(room):
    engine, _ = engine_for("llama")
    room(3)
    prompts, steps = inputs_seen(engine)
    stem = [9, 8, 7, 6]
    asked = [Request([*stem, 20 + i, 40 + i], 9 * i + j) for i in range(5) for j in range(5)]
    sampler_for(engine, stop_ids=OFTEN)(asked)
    assert sorted(token for ids in prompts for token in ids if token >= 20) == [*range(20, 25), *range(40, 45)]
    assert [ids[:4] == stem for ids in prompts] == [True, False, False, False, False]
    assert max(map(len, steps)) == 3


def test_the_cache_keeps_to_its_bound_and_the_same_requests_give_the_same_bits(room, monkeypatch):
    (engine, _), sizes, step = engine_for("llama"), [], SharedRowDecoder.step

    def measured(decoder, drafts):
        layer = decoder.layers[0]
        sizes.append(sum(part[0].numel() for part in (layer.stem, layer.rest, layer.own)) // 16)
        return step(decoder, drafts)

    monkeypatch.setattr(SharedRowDecoder, "step", measured)
    room(256, 160)
    sampler, asked = sampler_for(engine, stop_ids=OFTEN), mixed_requests(random.Random(0), 20)
    assert sampler(asked) == sampler(asked)
    assert 120 < max(sizes) <= 160


def test_a_decoder_that_fails_in_mid_run_loses_and_changes_no_answer(room):
    engine, _ = engine_for("llama")
    engine.static_decoding = True
    room(4)
    steps = itertools.count()

    def fails(model, arguments, options):
        if "step" in options and next(steps) in (14, 30):
            raise RuntimeError("no kernel for this")

    sampler, rng = sampler_for(engine, stop_ids=OFTEN), random.Random(0)
    asked = mixed_requests(rng, 10)
    with engine.model.register_forward_pre_hook(fails, with_kwargs=True):
        answers = trickle(sampler, asked, rng)
    assert list(engine.disabled) == ["static_decoding", "decodes"]
    assert_as_alone(sampler, asked, answers)


def test_a_session_leaves_the_caller_its_modes_and_may_be_left_at_any_time():
    engine, _ = engine_for("llama", lora={"r": 2})
    engine.model.train()
    patched = [layer for layer in engine.model.modules() if "forward" in vars(layer)]
    with sampler_for(engine).session() as session:
        session.submit({7: Request([5, 6], 0)})
        assert session.results() == session.results() == {}
        assert (torch.is_grad_enabled(), torch.is_inference_mode_enabled()) == (True, False)
    assert session.results() == {}
    assert engine.model.training
    assert [layer for layer in engine.model.modules() if "forward" in vars(layer)] == patched

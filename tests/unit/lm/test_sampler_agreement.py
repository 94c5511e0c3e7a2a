"""What the sampler writes keeps to its grammar, and has the log-probabilities that the trainer finds."""

import json
import re
from dataclasses import replace

import pytest
import torch

from litpolicy.errors import UsageError
from litpolicy.lightning_modules import GRPO
from litpolicy.lm.packing import Tokens
from litpolicy.lm.sampling.grammar.masks import Grammar
from litpolicy.lm.sampling.requests import Request
from litpolicy.lm.tokenising import Tokeniser
from support.lm.engines import engine_for, sampler_for, stock
from support.models import CHATML, chat, ppo_line, save_model, tokenizer, write_rows
from support.running import fit, scalars

STOPS = [0, 2]
ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 100.0}


def long_rope(point):
    rope = {**ROPE, "original_max_position_embeddings": point, "factor": 4.0}
    return {"original_max_position_embeddings": point, "rope_parameters": rope}


def held_to(spec, made, prompt=(9, 8)):
    grammar = Grammar(spec, "model.grammar", made, STOPS)
    grammar.require_room(40)
    sampler = sampler_for(engine_for("llama")[0], new_tokens=40, stop_ids=STOPS)
    sampler = replace(sampler, tokeniser=Tokeniser(made, [0]), grammar=grammar)
    return sampler([Request(list(prompt), seed) for seed in range(6)])


@pytest.mark.parametrize(
    ("spec", "pattern"),
    [
        ({"regex": r"a<\|im_end\|>[0-9]"}, r"a<\|im_end\|>[0-9]"),
        ({"regex": r"(a|<\|im_start\|>|b<s>)[0-9]"}, r"(a|<\|im_start\|>|b<s>)[0-9]"),
        ({"json_schema": {"const": "<|endoftext|>"}}, r'"<\|endoftext\|>"'),
        ({"lark": 'start: "é<s>" /[0-9]/'}, "é<s>[0-9]"),
    ],
)
def test_a_grammar_that_spells_a_special_token_gets_it_as_text(spec, pattern):
    for answer in held_to(spec, tokenizer()):
        assert answer.stopped
        assert re.fullmatch(pattern, answer.final_answer)


@pytest.mark.parametrize(
    "spec", [{"regex": "<think>[ab]</think>[0-9]"}, {"lark": "start: <think> /[ab]/ </think> /[0-9]/"}]
)
def test_a_grammar_that_names_the_tags_of_reasoning_gets_their_own_tokens(spec):
    made = tokenizer()
    made.add_tokens(["<think>", "</think>"])
    for answer in held_to(spec, made):
        assert answer.stopped
        assert made.convert_ids_to_tokens(answer.ids[:3:2]) == ["<think>", "</think>"]
        assert re.fullmatch("[0-9]", answer.final_answer)


def test_a_grammar_without_reasoning_gives_a_final_answer_although_the_prompt_opens_some():
    made = tokenizer(CHATML + "{% if add_generation_prompt %}<think>\n{% endif %}")
    prompt = made.apply_chat_template(chat("go"), add_generation_prompt=True)["input_ids"]
    assert all(re.fullmatch("[0-9]", answer.final_answer) for answer in held_to({"regex": "[0-9]"}, made, prompt))


@pytest.mark.parametrize("form", [str, json.loads])
def test_a_schema_that_is_nested_too_deeply_gets_a_short_refusal(form, refused):
    schema = form('{"type": "object", "properties": {"a": ' * 300 + "{}" + "}}" * 300)
    with pytest.raises(UsageError, match="nested too deeply"):
        GRPO("model", grammar={"json_schema": schema})
    assert "nested too deeply" in refused("fit", *ppo_line(), f"--model.grammar={json.dumps({'json_schema': schema})}")


@pytest.mark.parametrize("family", ["phi3", "llama"])
def test_each_token_around_a_long_ropes_switch_is_sampled_as_a_plain_pass_over_its_context_gives_it(family):
    engine, _ = engine_for(family, long_rope(19))
    requests = [Request(list(range(10, 10 + length)), length) for length in (7, 8, 15, 19, 20)]
    model = stock(engine)
    for request, answer in zip(requests, sampler_for(engine, new_tokens=12)(requests), strict=True):
        for place, token in enumerate(answer.ids):
            logits = model(torch.tensor([request.prompt + answer.ids[:place]])).logits[0, -1]
            assert answer.log_probs[place] == pytest.approx(logits.log_softmax(-1)[token].item(), abs=1e-4)


def test_the_trainer_agrees_with_the_sampler_across_a_long_ropes_switch():
    rows = [{"prompt": "Q" * length + letter} for length in range(10, 22) for letter in "XZ"]
    line = ppo_line(save_model("phi3", **long_rope(19)), write_rows(rows))
    run = fit(*line, "--trainer.max_steps=1", "--data.batch_size=12", "--model.evaluate_before=false")
    assert max(scalars(run, "train/sampler_gap").values()) < 1e-5


def test_a_short_answer_is_scored_alike_beside_one_that_is_past_the_switch():
    engine, _ = engine_for("phi3", long_rope(19))
    pair = [Tokens.of(range(10, 20), range(30, 30 + length)) for length in (3, 15)]
    (together,) = engine.bundled_passes(pair, [[0, 1]], 1000)
    alone = [engine.score(engine.passes([pair[index]], 1000)[0]).log_probs for index in together.sequences]
    torch.testing.assert_close(engine.score(together).log_probs, torch.cat(alone), rtol=0, atol=1e-5)

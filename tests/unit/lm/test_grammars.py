import json
import random
from dataclasses import replace

import pytest
import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from litpolicy.errors import UsageError
from litpolicy.lm.kernels import head
from litpolicy.lm.kernels.allowed import Allowed
from litpolicy.lm.packing import Tokens
from litpolicy.lm.sampling.grammar import masks
from litpolicy.lm.sampling.grammar.masks import Grammar
from litpolicy.lm.sampling.grammar.spec import grammar_source
from litpolicy.lm.sampling.requests import Request
from support.lm.engines import engine_for, sampler_for, stock
from support.lm.grammars import GRAMMARS
from support.models import VOCABULARY, tokenizer

STOPS = [0, 2]
REQUESTS = [Request(prompt, seed) for seed in range(12) for prompt in ([9, 8, 30], [9, 8, 31, 7])]


def compiled(spec):
    return Grammar(spec, "model.grammar", tokenizer(), STOPS)


def sample(engine, grammar, requests=REQUESTS, **settings):
    sampler = sampler_for(engine, stop_ids=STOPS, **settings)
    return replace(sampler, stops=replace(sampler.stops, max_new_tokens=32), grammar=grammar)(requests)


def plain_log_probs(model, spec, prompt, ids, temperature):
    """The masked distribution at each token, from the stock model and a fresh parser."""
    logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] / temperature
    matcher = LLMatcher(from_tokenizer(tokenizer(), eos_token=STOPS), grammar_source(spec, ""))
    allowed = torch.zeros(logits.shape, dtype=torch.bool)
    for place, token in enumerate(ids):
        bias = torch.tensor(list(matcher.compute_logit_bias()))
        allowed[place, : len(bias)] = bias > 0
        matcher.consume_token(token)
    return logits.masked_fill(~allowed, -torch.inf).log_softmax(-1)


def scored(engine, grammar, sequences, temperature=1.0):
    found = {}
    for inputs in engine.passes(sequences, 150):
        answers = [sequences[index].ids[sequences[index].is_target].tolist() for index in inputs.sequences]
        allowed = Allowed.of([mask for ids in answers for mask in grammar.masks_along(ids)])
        log_probs = engine.score(replace(inputs, allowed=allowed), temperature=temperature).log_probs
        found |= zip(inputs.sequences, log_probs.split(list(map(len, answers))), strict=True)
    return [found[index] for index in range(len(sequences))]


@pytest.mark.parametrize("family", ["llama", "bloom"])
@pytest.mark.parametrize("kind", GRAMMARS)
def test_answers_are_valid_and_the_sampler_and_training_have_the_plain_masked_distribution(kind, family, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 20 * VOCABULARY)
    spec, is_valid = GRAMMARS[kind]
    engine, _ = engine_for(family, {"vocab_size": VOCABULARY + 40})  # more logits than tokens
    grammar = compiled(spec)
    answers = sample(engine, grammar, temperature=0.7)
    finished = [answer.text for answer in answers if answer.stopped]
    assert len(set(finished)) > 8
    assert all(map(is_valid, finished))
    assert sample(engine, compiled(spec), REQUESTS[5:6], temperature=0.7)[0].ids == answers[5].ids

    sequences = [Tokens.of(request.prompt, answer.ids) for request, answer in zip(REQUESTS, answers, strict=True)]
    ours = torch.cat(scored(engine, grammar, sequences, 0.7))
    plain = []
    unchanged = stock(engine)
    for request, answer in zip(REQUESTS, answers, strict=True):
        every = plain_log_probs(unchanged, spec, request.prompt, answer.ids, 0.7)
        plain.append(every[range(len(answer.ids)), answer.ids])
        assert answer.entropy == pytest.approx(torch.special.entr(every.exp()).sum().item(), abs=1e-3)
    plain = torch.cat(plain)
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-4)
    torch.testing.assert_close(torch.tensor([x for one in answers for x in one.log_probs]), plain, rtol=0, atol=1e-4)
    ours.mean().backward()
    plain.mean().backward()
    gradients = [[weight.grad for weight in model.parameters()] for model in (engine.model, unchanged)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-5)


def test_a_forced_token_has_no_gradient():
    engine, _ = engine_for("llama")
    grammar = Grammar({"regex": "the answer is yes"}, "", tokenizer(), [0])
    (answer,) = sample(engine, grammar, REQUESTS[:1], top_k=2, top_p=0.5)
    assert (answer.text, answer.stopped, answer.entropy) == ("the answer is yes", True, 0)
    (log_probs,) = scored(engine, grammar, [Tokens.of(REQUESTS[0].prompt, answer.ids)])
    log_probs.sum().backward()
    assert not log_probs.any()
    assert not any(weight.grad.any() for weight in engine.model.parameters())


def test_a_position_within_one_answer_and_at_the_end_of_another_prompt_has_both_masks():
    engine, _ = engine_for("llama")
    spec = {"regex": "[ab][0-9]"}
    a, one = tokenizer().convert_tokens_to_ids(["a", "1"])
    rows = [([9], [a, one, 0]), ([9, a], [a, one, 0])]
    for (prompt, ids), found in zip(
        rows, scored(engine, compiled(spec), [Tokens.of(*row) for row in rows]), strict=True
    ):
        torch.testing.assert_close(found, plain_log_probs(stock(engine), spec, prompt, ids, 1)[range(3), ids])


def test_forgetting_prefixes_changes_no_answer(monkeypatch):
    engine, _ = engine_for("llama")
    expected = sample(engine, compiled(GRAMMARS["lark"][0]))
    monkeypatch.setattr(masks, "MAX_REMEMBERED_BYTES", 1000)
    grammar = compiled(GRAMMARS["lark"][0])
    assert sample(engine, grammar) == sample(engine, grammar) == expected


def test_an_answer_at_a_dead_end_does_not_count_as_finished():
    engine, _ = engine_for("llama")
    answers = sample(engine, compiled({"lark": 'start: "a" | "b" never\nnever: never "c"'}))
    assert {(answer.text, answer.stopped) for answer in answers} == {("a", True), ("b", False)}


def record(fields, **more):
    properties = {f"field_{number}": {"type": "string", **more} for number in range(fields)}
    return {"json_schema": {"type": "object", "properties": properties, "required": list(properties)}}


@pytest.mark.parametrize(
    ("spec", "fits", "too_few"),
    [
        ({"regex": "[0-9]{50}"}, 51, 50),
        ({"regex": "[a-z]{60}"}, 20, 3),
        ({"regex": "x*(y{70}|z{9})"}, 10, 9),
        (record(6), 110, 50),
        (record(2, minLength=30), 110, 20),
        ({"lark": 'start: "(" start ")" | "QQQQQQ"'}, 7, 6),
    ],
)
def test_a_limit_that_no_answer_fits_is_refused(spec, fits, too_few):
    grammar = compiled(spec)
    grammar.require_room(fits)
    with pytest.raises(UsageError, match=f"No answer fits both model.grammar and model.max_new_tokens={too_few}"):
        grammar.require_room(too_few)


@pytest.mark.parametrize("seed", range(12))
def test_the_shortest_answer_of_random_patterns_is_found(seed):
    rng = random.Random(seed)

    def pattern(depth):
        """A regular expression over characters that are one token each, and its least length."""
        if not depth:
            count = rng.randrange(1, 5)
            return f"{rng.choice(['[0-9]', 'Q', '[XZ]'])}{{{count}}}", count
        (first, a), (second, b) = pattern(depth - 1), pattern(depth - 1)
        return rng.choice([(first + second, a + b), (f"({first}|{second})", min(a, b)), (f"({first})*{second}", b)])

    text, length = pattern(3)
    grammar = compiled({"regex": text})
    grammar.require_room(length + 1)
    with pytest.raises(UsageError, match="No answer fits"):
        grammar.require_room(length)


def accepts(grammar, value):
    matcher = grammar.new_matcher()
    return matcher.consume_tokens(tokenizer().encode(json.dumps(value))) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("part", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "contains": {"const": 1}, "minContains": 1}, "contains, minContains"),
        ({"if": {"type": "integer"}, "then": {"minimum": 3}}, "if, then"),
        ({"anyOf": [{"type": "null"}, {"not": {"type": "integer"}}]}, "not"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "object", "properties": {"a": {}, "b": {}, "c": {}}, "maxProperties": 2}, "maxProperties"),
        ({"type": "string", "format": "colour"}, "format: colour"),
        ({"type": "integer", "format": "int32"}, "format"),
        ({"type": "string", "contentEncoding": "base64"}, "contentEncoding"),
        ({"type": "array", "items": {"type": "string", "maxlength": 1}}, "maxlength"),
        ({"type": "integer", "required": True}, "required"),
        ({"type": "array", "prefixItems": [{"type": "integer"}]}, "prefixItems"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_keyword_that_cannot_be_enforced_is_named_and_the_rest_is_enforced(part, named):
    properties = {"count": {"type": "integer", "maximum": 5}, "other": part}
    draft = "http://json-schema.org/draft-07/schema#"
    grammar = compiled({"json_schema": {"$schema": draft, "type": "object", "properties": properties}})
    (warning,) = grammar.warnings
    assert f"except for {named}," in warning or named in warning.partition("not enforced in full")[2]
    assert [accepts(grammar, {"count": count}) for count in (5, 6)] == [True, False]


def test_annotations_and_the_names_of_properties_are_no_keywords():
    properties = {"uniqueItems": {"enum": [{"not": 1}], "description": "Any.", "default": {"if": 1}, "x-order": 1}}
    assert compiled({"json_schema": {"title": "A", "properties": properties}}).warnings == []
    with pytest.raises(UsageError, match="does not compile in a pattern"):
        compiled({"json_schema": {"type": "string", "pattern": "^(?!a)"}})

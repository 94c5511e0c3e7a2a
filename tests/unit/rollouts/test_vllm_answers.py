"""Answers from servers that work: they are of our latest weights, and end and read as those of our own sampler."""

import json
import threading
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from litpolicy.errors import RunError, UsageError
from litpolicy.lm.kernels.allowed import Allowed
from litpolicy.lm.sampling.draws import Sampling
from litpolicy.lm.sampling.grammar.masks import Grammar
from litpolicy.lm.sampling.requests import Request, Stops
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.agents.world import AgentSettings, World
from litpolicy.rollouts.collector import Collector, CollectorSettings
from litpolicy.rollouts.samplers.local import LocalSampler
from litpolicy.rollouts.samplers.protocol import Decoding
from litpolicy.rollouts.samplers.vllm.files import WeightFiles
from support.lm.multimodal import save_multimodal
from support.models import chat, save_model
from support.rollouts.agents import Uneven
from support.rollouts.servers.front import SHORT
from support.rollouts.servers.sampling import (
    REQUESTS,
    assert_written_by,
    both_ways,
    loaded,
    logits_along,
    moved,
    sampler_for,
    write,
)

GREEDY = [Request([5 + number, 6, 7]) for number in range(3)]


@both_ways
def test_each_snapshot_writes_with_its_own_weights_at_the_temperature(servers, lora):
    lm = loaded(lora)
    requests = [Request([*range(5, 150), 5 + seed // 2], seed) for seed in range(4)]  # enough for the prefix cache
    with sampler_for(lm, servers) as sampler:
        sampler.check()
        for update in (3, 3, 0):
            sampler.take_weights(moved(lm, update=update))
            answers = write(sampler, requests, sampling=Sampling(0.7))
            assert_written_by(lm, answers, requests, temperature=0.7)
            assert {answer.update for answer in answers} == {update}
            assert len(list(Path("shared").glob("*/"))) <= 2
    assert lm.warnings == []


@both_ways
def test_no_name_or_cache_is_used_for_two_sets_of_weights_even_after_a_resume(server, lora):
    lm = loaded(lora)
    for _ in range(2):
        with sampler_for(lm, [server]) as sampler:
            for _ in range(2):
                sampler.take_weights(moved(lm, update=1))
                write(sampler, REQUESTS[:1])
                assert len(server.adapters()) == bool(lora)
    bodies = server.bodies("sampling")
    assert len({body["cache_salt"] for body in bodies}) == 4
    assert len({body["model"] for body in bodies}) == (4 if lora else 1)


def test_the_same_snapshot_is_taken_once(server):
    lm = loaded()
    snapshot = moved(lm)
    with sampler_for(lm, [server]) as sampler:
        sampler.take_weights(snapshot)
        calls = len(server.calls)
        sampler.take_weights(snapshot)
        assert len(server.calls) == calls


@both_ways
def test_closing_leaves_the_server_as_it_started_and_the_sampler_can_go_on(server, lora):
    def greedy():
        body = {"model": lm.source.base, "prompt": [5, 6], "max_tokens": 4, "temperature": 0, "logprobs": 0}
        reply = server.engine("POST", "/v1/completions", body | {"ignore_eos": True, "top_k": 0, "top_p": 1})[1]
        return reply["choices"][0]["logprobs"]["token_logprobs"]

    lm = loaded(lora)
    before, snapshot = greedy(), moved(lm)
    with sampler_for(lm, [server]) as sampler:
        for _ in range(2):
            sampler.take_weights(snapshot)
            assert_written_by(lm, write(sampler, REQUESTS[:1]), REQUESTS[:1])
            sampler.close()
            assert (server.adapters(), server.version(), Path("shared").exists()) == ([], "default", False)
            assert greedy() == pytest.approx(before, abs=1e-5)
    assert "vllm" not in {thread.name for thread in threading.enumerate()}


def test_an_answer_depends_on_its_own_seed_and_neighbours_share_nothing(servers):
    lm = loaded()
    requests = [Request([5, 6], seed) for seed in (-1, 0, 1, 2, 3, 2**70)]
    with sampler_for(lm, servers) as sampler:
        sampler.take_weights(moved(lm))
        together = [answer.ids for answer in write(sampler, requests, Stops(4, [], []))]
        assert [answer.ids for answer in write(sampler, requests[::-2], Stops(4, [], []))] == together[::-2]
    assert len(set(map(tuple, together))) == len(requests)
    assert not [body for front in servers for body in front.bodies("sampling") if "n" in body]


@pytest.mark.parametrize("sampling", [Sampling(0.5, top_k=3), Sampling(1.0, top_p=0.05)], ids=["top_k", "top_p"])
def test_top_k_and_top_p_reach_the_server(server, sampling):
    lm = loaded()
    with sampler_for(lm, [server]) as sampler:
        sampler.take_weights(moved(lm))
        answers = write(sampler, sampling=sampling)
    for request, answer in zip(REQUESTS, answers, strict=True):
        for probs, token in zip(logits_along(lm, request, answer).softmax(-1), answer.ids, strict=True):
            likelier = probs[probs > probs[token]]
            assert len(likelier) < (sampling.top_k or 1000)
            assert likelier.sum() < sampling.top_p


def test_a_temperature_that_vllm_would_change_is_refused(server):
    lm = loaded()
    with sampler_for(lm, [server]) as sampler, pytest.raises(UsageError, match=r"temperature from 0\.01 to 2"):
        write(sampler, sampling=Sampling(0.001))


def test_answers_end_and_read_as_those_of_our_own_sampler(server):
    def read(answer):
        return answer.ids, answer.text, answer.plain_text, answer.stopped, answer.parts

    def stopping_early(call):
        return server.forward(call._replace(body=call.body | {"max_tokens": 1}) if call.is_sampling else call)

    lm = loaded()
    snapshot = moved(lm, by=0.3)
    free = write(LocalSampler(lm), GREEDY, Stops(8, [], []))
    token = next(token for answer in free for token in answer.ids[2:-1] if lm.tokeniser.decode([token]).isascii())
    string = lm.tokeniser.decode([token])
    cases = [
        (Stops(8, [], []), None),
        (Stops(8, [], []), 5),
        (Stops(8, [free[0].ids[0], token], []), None),
        (Stops(8, [], [string]), None),
        (Stops(8, [], ["one", "two", "three", "four", string]), None),  # vLLM takes four
    ]
    with sampler_for(lm, [server]) as sampler:
        sampler.take_weights(snapshot)
        for rule in (server.forward, stopping_early):
            server.rule = rule
            for stops, max_tokens in cases:
                ours = write(LocalSampler(lm), GREEDY, stops, max_tokens=max_tokens)
                assert any(answer.stopped for answer in ours) == bool(stops.token_ids or stops.strings)
                assert list(map(read, write(sampler, GREEDY, stops, max_tokens=max_tokens))) == list(map(read, ours))
    assert all(body["ignore_eos"] for body in server.bodies("sampling"))


def test_a_group_stays_on_one_server_and_later_turns_go_on_from_the_very_tokens_that_were_drawn(servers):
    lm = loaded()
    examples = [Example(chat(f"say {number}"), columns={"number": number}) for number in range(4)]
    with sampler_for(lm, servers) as sampler:
        sampler.take_weights(moved(lm))
        world = World(AgentSettings(environment=Uneven))
        collector = Collector(sampler, lm.tokeniser, (), world, CollectorSettings(max_new_tokens=4))
        groups = collector.collect(examples, [[2 * number + 1, 2 * number + 2] for number in range(4)])
    sent = [[body["prompt"] for body in front.bodies("sampling")] for front in servers]
    homes, are_respelled = [], []
    for group in groups:
        opening = group[0].prompt
        (home,) = (prompts for prompts in sent if any(prompt[: len(opening)] == opening for prompt in prompts))
        homes.append(sent.index(home))
        for sample in group:
            (sequence,) = sample.sequences
            turns = [place for place in sequence.is_target.nonzero()[0] if not sequence.is_target[place - 1]]
            assert len(turns) > 1
            assert all(sequence.ids[:start].tolist() in home for start in turns)
            drawn = sequence.ids[turns[0] :][: sample.answer.episode.turn_lengths[0]].tolist()
            are_respelled.append(lm.source.tokenizer.encode(lm.tokeniser.decode(drawn)) != drawn)
    assert sorted(homes) == [0, 0, 1, 1]
    assert any(are_respelled)  # so text would have given other tokens


def test_requests_in_flight_are_bounded_and_those_left_open_are_dropped(server, monkeypatch):
    def held(call):
        if call.is_sampling:
            arrived.release()
            return server.hang(call)
        return server.forward(call)

    monkeypatch.setattr("litpolicy.rollouts.samplers.vllm.pool.MAX_IN_FLIGHT", 2)
    lm, arrived = loaded(), threading.Semaphore(0)
    with sampler_for(lm, [server]) as sampler:
        sampler.take_weights(moved(lm))
        server.rule = held
        with sampler.session(Decoding(Stops(3, [], []), Sampling(), None, in_turns=False)):
            sampler.submit(dict(enumerate(REQUESTS)))
            assert [arrived.acquire(timeout=30) for _ in range(2)] == [True, True]
            assert [sampler.results() for _ in range(5)] == [{}] * 5
            assert len(server.bodies("sampling")) == 2
        server.rule = server.forward
        assert_written_by(lm, write(sampler))


SCHEMA = {"type": "object", "properties": {"a": {"enum": ["yes", "no"]}, "b": {"type": "integer", "maximum": 99}}}
GRAMMARS = {
    "regex": ({"regex": "the answer is [0-9]{1,3}"}, [0, 2]),
    "schema": ({"json_schema": SCHEMA | {"required": ["a"], "additionalProperties": False}}, [0]),
    "lark": ({"lark": 'start: "(" start ")" | /[a-c]/ // nested'}, [2]),
}


@pytest.mark.parametrize(("spec", "stop_ids"), GRAMMARS.values(), ids=GRAMMARS)
def test_a_server_draws_under_our_very_masks(server, spec, stop_ids):
    lm = loaded()
    lm.grammar = Grammar(spec, "model.grammar", lm.source.tokenizer, stop_ids)
    with sampler_for(lm, [server]) as sampler:
        sampler.take_weights(moved(lm))
        answers = write(sampler, REQUESTS[:4], Stops(24, stop_ids, ["a"]))
    assert any(answer.stopped for answer in answers)
    for request, answer in zip(REQUESTS, answers, strict=False):
        logits = logits_along(lm, request, answer)
        forbidden = Allowed.of(lm.grammar.masks_along(answer.ids)).forbidden(logits.shape[1])
        expected = logits.masked_fill(forbidden, -torch.inf).log_softmax(-1)[range(len(logits)), answer.ids]
        assert answer.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def test_other_masks_are_refused_at_the_start_and_a_forbidden_token_never_comes_back(server):
    def with_fewer_digits(call):
        return server.forward(call._replace(body=json.loads(json.dumps(call.body).replace("[0-9]", "[0-8]"))))

    lm = loaded()
    lm.grammar = Grammar({"regex": "[0-9]{1,3}"}, "model.grammar", lm.source.tokenizer, [0])
    server.rule = with_fewer_digits
    with sampler_for(lm, [server]) as sampler, pytest.raises(UsageError, match=r"other tokens than model\.grammar"):
        sampler.take_weights(moved(lm))
    server.spoil("sampling", lambda reply: reply["choices"][0]["token_ids"].__setitem__(0, 100))
    with sampler_for(lm, [server], seconds=SHORT) as sampler:
        sampler.take_weights(moved(lm))
        with pytest.raises(RunError, match=r"drew a token that model\.grammar forbids"):
            write(sampler, REQUESTS[:1])


@pytest.mark.parametrize("family", ["qwen2", "mixtral", "gpt_neox", "qwen3_5", "gemma3"])
def test_all_weights_are_written_as_the_models_own_files_have_them(family):
    """Tied heads, experts that transformers fuses, renamed tensors, and text parts of larger models."""
    folder = save_multimodal(family) if family in ("qwen3_5", "gemma3") else save_model(family)
    lm = loaded(None, folder)
    written = load_file(WeightFiles(lm, Path("shared")).write(dict(lm.whole_trained()), 0) / "model.safetensors")
    stored = load_file(Path(folder, "model.safetensors"))
    of_text = {name: tensor for name, tensor in stored.items() if "vis" not in name and "multi_modal" not in name}
    torch.testing.assert_close(written, of_text)


def test_an_adapter_on_a_text_part_names_the_layers_of_the_whole_model():
    lm = loaded(folder=save_multimodal("qwen3_5"))
    files = WeightFiles(lm, Path("shared")).write(dict(lm.whole_trained()), 0)
    adapted = {name.partition(".lora_")[0] for name in load_file(files / "adapter_model.safetensors")}
    stored = load_file(Path(lm.source.base, "model.safetensors"))
    assert adapted < {f"base_model.model.{name.removesuffix('.weight')}" for name in stored}


def test_an_adapter_is_written_with_its_frozen_layers_in_a_tower():
    base = AutoModelForImageTextToText.from_pretrained(Path(save_multimodal("llava")).resolve())
    get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)).save_pretrained("adapter")
    lm = loaded({}, "adapter")
    files = WeightFiles(lm, Path("shared")).write(dict(lm.whole_trained()), 0)
    torch.testing.assert_close(*(load_file(Path(folder, "adapter_model.safetensors")) for folder in (files, "adapter")))

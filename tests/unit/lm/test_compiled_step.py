"""The decoding step in C, against the model's own forward and `generate`."""

import logging
import random
import shutil

import pytest
import torch

from litpolicy.lm.kernels.decoding import cpu_step, layout
from litpolicy.lm.kernels.decoding.cpu_products import without_zeros
from litpolicy.lm.sampling.decoders.shared_rows import SharedRowDecoder
from litpolicy.lm.sampling.drafts import Draft
from litpolicy.lm.sampling.requests import Request
from litpolicy.lm.sampling.weights import decoding_weights
from litpolicy.lm.self_check import check_continuing
from support.lm.engines import converse, engine_for, sampler_for, stock
from support.models import VOCABULARY, grpo_line, prompts, save_model, write_rows
from support.running import fit, report

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
WIDE = {"hidden_size": 256, "intermediate_size": 80, "initializer_range": 0.05}
NO_WINDOW = {"sliding_window": None, "use_sliding_window": False, "layer_types": None}
SCALED = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}}
DELTA = {"linear_key_head_dim": 24, "linear_value_head_dim": 16, "head_dim": 32}
CASES = {
    "llama": ("llama", {}, None),
    "biases and a scaled rotation": ("llama", {"attention_bias": True, "mlp_bias": True, **SCALED}, {"r": 3}),
    "eight queries for one key": ("qwen2", {"num_attention_heads": 8, "num_key_value_heads": 1}, {"r": 20}),
    "norms in the heads": ("qwen3", {**NO_WINDOW, "head_dim": 48}, {"r": 4, "target_modules": ["v_proj", "lm_head"]}),
    "mistral": ("mistral", {"sliding_window": None, "num_key_value_heads": 4}, {"r": 8, "use_rslora": True}),
    "a hybrid": ("qwen3_5_text", DELTA, {"r": 4}),
    "products alone": ("gpt2", {"n_embd": 256, "n_inner": 72}, {"r": 4, "target_modules": ["c_attn"]}),
    "products of a hybrid": ("qwen3_5_text", {}, None),
}


def requests(count):
    rng = random.Random(0)
    rows = [[9, 8, 7, *rng.choices(range(VOCABULARY), k=rng.randrange(9))] for _ in range(count)]
    return [Request(row, seed) for row in rows for seed in range(7)]


@pytest.mark.parametrize("case", CASES)
def test_it_draws_what_the_plain_sampler_does_with_the_model_s_own_log_probabilities(case):
    family, changes, lora = CASES[case]
    engine, notes = engine_for(family, (changes if family == "gpt2" else WIDE | changes), lora=lora)
    assert (engine.compiles, engine.compiles_whole_steps, notes) == (True, "products" not in case, [])
    for name, bias in engine.model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(bias)
    asked = requests(11)  # more rows than the C code takes at once
    answers = sampler_for(engine, stop_ids=range(0, VOCABULARY, 19))(asked)
    assert engine.compiles
    plain = stock(engine)
    for request, answer in list(zip(asked, answers, strict=True))[::6]:
        logits = plain(torch.tensor([request.prompt + answer.ids])).logits[0, len(request.prompt) - 1 : -1]
        expected = logits.log_softmax(-1).gather(1, torch.tensor(answer.ids)[:, None])[:, 0]
        assert answer.log_probs == pytest.approx(expected.tolist(), abs=2e-5)
    engine.disable("decodes", "to compare")
    plainly = sampler_for(engine, stop_ids=range(0, VOCABULARY, 19))(asked[:21])
    assert [answer.ids for answer in plainly] == [answer.ids for answer in answers[:21]]


def test_a_row_s_logits_depend_neither_on_the_other_rows_nor_on_the_threads():
    engine, _ = engine_for("llama", WIDE, lora={"r": 4})

    def logits(rows, threads):
        with torch.inference_mode(), decoding_weights(engine):
            decoder = SharedRowDecoder(engine, 2, 99, 99)
            drafts = [Draft((5, 6, 7), [0, 0], ids=[token]) for token in reversed(range(rows))]
            decoder.admit([*drafts, Draft((5, 9), [0, 0])], rows)
            before = torch.get_num_threads()
            torch.set_num_threads(threads)
            found, row_of = decoder.step(drafts)
            torch.set_num_threads(before)
            return found[row_of[drafts[-1]]]

    assert torch.equal(logits(1, 1), logits(6, 3))
    assert torch.equal(logits(33, 1), logits(75, 3))  # many rows are summed in another order than few
    torch.testing.assert_close(logits(1, 1), logits(33, 1))


def test_frozen_weights_that_bf16_holds_are_read_from_a_shorter_copy_with_the_same_results(monkeypatch):
    engine, _ = engine_for("llama", WIDE, lora={"r": 4})
    for weight in engine.model.parameters():
        weight.data = weight.data.bfloat16().float()
    engine.base.get_output_embeddings().weight.data[-1, -1] = 0.1  # which bf16 does not hold
    copies = []
    monkeypatch.setattr(cpu_step, "without_zeros", lambda weight: copies.append(without_zeros(weight)) or copies[-1])

    found = sampler_for(engine)(requests(1))
    assert [copy is None for copy in copies] == [False] * (len(copies) - 1) + [True]
    copies.clear()
    engine.may_copy_weights = False
    expected = sampler_for(engine)(requests(1))
    assert copies == []
    assert [(one.ids, one.log_probs) for one in found] == [(one.ids, one.log_probs) for one in expected]


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("qwen3_5_text", DELTA)])
def test_an_episode_s_turns_go_on_from_the_keys_and_states_that_it_stored(family, changes):
    engine, _ = engine_for(family, WIDE | changes)
    check_continuing(engine)
    with sampler_for(engine, new_tokens=4).session(in_turns=True) as sample:
        found = [answer.ids for _, answer in converse(sample)]
    assert (engine.compiles, engine.continues) == (True, True)
    engine.disable("compiles", "to compare")
    assert found == [answer.ids for _, answer in converse(sampler_for(engine, new_tokens=4))]


@pytest.mark.parametrize(
    ("family", "changes", "options", "compiler", "reason"),
    [
        ("llama", {}, {}, "no-such-compiler", "`no-such-compiler` did not build it"),
        ("llama", {}, {}, "false", "`false` did not build it"),
        ("mistral", {"sliding_window": 500}, {}, "cc", "without a sliding window"),
        ("llama", {"head_dim": 24}, {}, "cc", "no multiple of 16"),
        ("llama", {}, {"lora": {"r": 4, "use_dora": True}}, "cc", "nor plain LoRA"),
    ],
)
def test_what_it_does_not_suit_decodes_layer_by_layer_and_says_so_once(
    family, changes, options, compiler, reason, monkeypatch, caplog
):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(logging.getLogger("litpolicy"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("litpolicy"), "propagate", False)
    caplog.set_level(logging.INFO, "litpolicy")
    engine, notes = engine_for(family, WIDE | changes, **options)
    assert len(sampler_for(engine)(requests(1))) == 7
    assert (engine.compiles, engine.compiles_whole_steps, engine.decodes, notes) == (compiler == "cc", False, True, [])
    assert caplog.text.count(reason) == 1


def test_the_self_check_closes_a_step_that_is_wrong(monkeypatch):
    monkeypatch.setattr(layout, "has_llama_layout", lambda config: True)
    engine, (note,) = engine_for("llama", WIDE | {"hidden_act": "relu"})
    assert (engine.compiles, engine.decodes) == (False, True)
    assert "without compiled code" in note


def test_grpo_samples_from_the_weights_of_each_update():
    facts = report(fit(*grpo_line(save_model("llama", **WIDE), write_rows(prompts()))))
    assert facts["warnings"] == []
    assert facts["results"]["train"]["sampler_gap"] < 1e-4

import random

import pytest
import torch

from litpolicy.lm.engine import Engine
from litpolicy.lm.hub.loading import LoadOptions, load_model
from litpolicy.lm.hub.source import find_source
from litpolicy.lm.kernels import fused
from litpolicy.lm.kernels.attention import cpu_tree
from litpolicy.lm.kernels.attention import tree as attention
from litpolicy.lm.packing import Tokens
from litpolicy.lm.sampling.requests import Request
from litpolicy.lm.self_check import self_check
from litpolicy.runtime.machine import products
from support.lm.engines import engine_for, sampler_for, stock
from support.models import FAST, HYBRID, PADDED, VOCABULARY, save_model


@pytest.fixture(autouse=True)
def tiny_models_take_every_path(monkeypatch):
    monkeypatch.setattr(products, "LARGE", 0)
    monkeypatch.setattr(products, "SLICE", 500)
    monkeypatch.setattr(attention, "QUERY_BLOCK", 16)


def batch():
    rng = random.Random(0)
    stem, other, a, b, c = ([rng.randrange(4, VOCABULARY) for _ in range(n)] for n in (11, 5, 9, 4, 7))
    pairs = [
        (stem, a),
        (stem, a[:3] + b),
        (stem, a),
        (stem[:6] + c, b),
        (other, c),
        (other[:1], stem + c),
        (stem, a[:2]),
    ]
    return [Tokens.of(*pair) for pair in pairs]


def gradients(model):
    found = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
    model.zero_grad()
    return found


def plain_loss(model, sequences):
    """Stock transformers on one padded batch."""
    ids = torch.zeros(len(sequences), max(len(tokens.ids) for tokens in sequences), dtype=torch.long)
    mask, labels = torch.zeros_like(ids), torch.full_like(ids, -100)
    for row, tokens in enumerate(sequences):
        own = torch.from_numpy(tokens.ids)
        ids[row, : len(own)], mask[row, : len(own)] = own, 1
        labels[row, : len(own)] = torch.where(torch.from_numpy(tokens.is_target), own, -100)
    logits = model(input_ids=ids, attention_mask=mask).logits
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def assert_equals_plain(engine):
    sequences, model = batch(), stock(engine)
    total = sum(tokens.count for tokens in sequences)
    loss = plain_loss(model, sequences)
    loss.backward()
    expected = gradients(model)
    assert all(gradient is not None for gradient in expected.values())
    for budget in (1, 30, 1000):
        found = 0
        for work in engine.passes(sequences, budget):
            part = -engine.score(work).log_probs.sum() / total
            part.backward()
            found += part.item()
        assert found == pytest.approx(loss.item(), abs=1e-5)
        torch.testing.assert_close(gradients(engine.model), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("lora", [None, {"r": 4}], ids=["all", "lora"])
@pytest.mark.parametrize("family", [*FAST, *HYBRID, *PADDED])
def test_loss_and_gradients_equal_a_plain_padded_forward(family, lora):
    engine, notes = engine_for(family, lora=lora)
    assert engine.head is not None
    assert engine.packs == (family not in PADDED)
    assert len(engine.passes(batch(), 1000)) == 1
    assert len(notes) == (family in PADDED)
    assert all("padded rows" in note for note in notes)
    assert_equals_plain(engine)


@pytest.mark.parametrize(
    ("family", "lora", "expected"),
    [
        ("qwen2", None, {"_linear", "_rms_norm", "_gated", "_tied_embedding"}),
        ("llama", {"r": 4}, {"_lora", "_linear", "_rms_norm", "_gated"}),
        ("gpt2", None, {"_linear", "_gelu", "_tied_embedding"}),
        ("gemma", None, {"_linear", "_centred_rms_norm"}),  # its norm adds 1 to the weight, and its gate is a GELU
    ],
)
def test_layers_are_fused_only_where_they_compute_the_same(family, lora, expected):
    engine, _ = engine_for(family, lora=lora)
    found = {layer.forward.func.__name__ for layer in engine.model.modules() if "forward" in vars(layer)}
    assert found == expected


@pytest.mark.skipif(not products.has_onednn(), reason="this CPU has one library for products")
@pytest.mark.parametrize("lora", [None, {"r": 4}], ids=["all", "lora"])
@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@pytest.mark.parametrize("library", ["torch", "onednn", "c", "c, without a compiler"])
def test_a_library_that_this_cpu_may_not_choose_is_right_too(monkeypatch, library, family, lora):
    monkeypatch.setattr(products, "LIBRARY", library.split(",")[0])
    monkeypatch.setattr(cpu_tree, "NARROWEST", 0)
    if "without" in library:
        monkeypatch.setenv("CC", "no-such-compiler")
    engine, notes = engine_for(family, lora=lora)
    assert notes == []
    assert_equals_plain(engine)


def test_the_self_check_catches_a_wrong_fused_layer(monkeypatch):
    monkeypatch.setattr(fused, "_gelu", lambda layer, x: x.relu())
    engine, notes = engine_for("gpt2")
    assert "keeps its own norms and activations" in notes[0]
    assert_equals_plain(engine)


def test_what_backward_keeps_grows_with_the_length_and_not_its_square():
    engine, _ = engine_for("llama")

    def kept(length):
        sizes = {}
        note = lambda x: sizes.setdefault(x.untyped_storage().data_ptr(), (x, x.untyped_storage().nbytes()))  # noqa: E731
        with torch.autograd.graph.saved_tensors_hooks(note, lambda pair: pair[0]):
            engine.score(engine.passes([Tokens.of([5] * length, [6])], 1)[0])
        return sum(size for _, size in sizes.values())

    assert kept(1000) < 10 * kept(100)


def test_lora_on_the_head_and_the_embeddings():
    engine, _ = engine_for("qwen2", lora={"r": 4, "target_modules": ["lm_head", "embed_tokens", "q_proj"]})
    assert engine.head is not None
    assert_equals_plain(engine)


@pytest.mark.parametrize("lora", [None, {"r": 4}], ids=["all", "lora"])
def test_gradient_checkpointing_is_really_on_and_changes_nothing(lora):
    engine, _ = engine_for("llama", lora=lora, gradient_checkpointing=True)
    sampler_for(engine)([Request([5, 6])])
    assert all(module.training for module in engine.model.modules())
    calls, mlp = [], next(module for name, module in engine.model.named_modules() if name.endswith("0.mlp"))
    mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    engine.score(engine.passes(batch(), 1000)[0]).log_probs.sum().backward()
    assert len(calls) == 2
    engine.model.zero_grad()
    assert_equals_plain(engine)


def test_rows_past_a_length_dependent_rope_run_alone():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 100.0}
    engine, _ = engine_for("phi3", {"original_max_position_embeddings": 19, "rope_parameters": rope})
    passes = engine.passes(batch(), 1000)
    assert {work.mask is None for work in passes} == {True, False}
    for work in passes:
        log_probs = engine.score(work).log_probs.split([batch()[index].count for index in work.sequences])
        for index, found in zip(work.sequences, log_probs, strict=True):
            assert -found.mean().item() == pytest.approx(plain_loss(engine.plain(), [batch()[index]]).item(), abs=1e-5)


def test_the_self_check_catches_a_layer_that_leaks_across_packed_rows():
    model = load_model(find_source(save_model()), LoadOptions())
    model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: output + 0.01 * inputs[0].cumsum(1))
    engine = Engine(model)
    assert "does not give the logits of separate rows" in self_check(engine)[0]
    assert_equals_plain(engine)


def test_the_self_check_catches_an_unknown_head():
    model = load_model(find_source(save_model()), LoadOptions())

    def cap(module, inputs, output):
        output.logits = (output.logits / 100).tanh() * 100

    model.register_forward_hook(cap)
    engine = Engine(model)
    assert "full logits" in self_check(engine)[0]
    assert engine.packs
    assert_equals_plain(engine)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_uncompiled_gives_the_blockwise_results_on_a_tree_of_several_blocks():
    engine, _ = engine_for("gemma2")
    (work,) = engine.passes([Tokens.of(list(range(300)), [index] * 150) for index in range(3)], 10**6)
    with torch.no_grad():
        expected = engine.score(work).log_probs
        engine.flex = True
        torch.testing.assert_close(engine.score(work).log_probs, expected, rtol=0, atol=1e-4)
    assert engine.flex


def test_hidden_states_are_those_before_each_target():
    engine, _ = engine_for("llama")
    (work,) = engine.passes(batch(), 1000)
    found = engine.score(work).hidden
    rows = [batch()[index] for index in work.sequences]
    states = [
        engine.plain().model(torch.from_numpy(t.ids)[None]).last_hidden_state[0, :-1][t.is_target[1:]] for t in rows
    ]
    torch.testing.assert_close(found, torch.cat(states), rtol=0, atol=1e-5)


def test_trained_weights_have_fp32_masters():
    source = find_source(save_model(dtype=torch.bfloat16))
    assert {p.dtype for p in load_model(source, LoadOptions(frozen_dtype=torch.bfloat16)).parameters()} == {
        torch.float32
    }
    model = load_model(source, LoadOptions(lora={"modules_to_save": ["lm_head"]}, frozen_dtype=torch.bfloat16))
    assert {(p.requires_grad, p.dtype) for p in model.parameters()} == {(True, torch.float32), (False, torch.bfloat16)}

"""What rounding to bf16 must not cost: a young adapter, or a fast path."""

import os

import pytest
import torch

from litpolicy.lm.engine import Engine
from litpolicy.lm.hub.loading import LoadOptions, load_model
from litpolicy.lm.hub.source import find_source
from litpolicy.lm.sampling.weights import decoding_weights
from litpolicy.lm.self_check import self_check
from support.lm.engines import engine_for
from support.models import save_model


@pytest.mark.parametrize("path", ["sampler", "trainer"])
@pytest.mark.parametrize(("family", "name"), [("qwen2", "q_proj"), ("llama", "down_proj"), ("gpt2", "c_fc")])
def test_a_young_adapter_is_not_rounded_away(family, name, path):
    engine, _ = engine_for(family, lora={"r": 8}, frozen_dtype=torch.bfloat16)
    layer = next(layer for full_name, layer in engine.model.named_modules() if full_name.endswith(name))
    up, down = layer.lora_B["default"].weight.detach(), layer.lora_A["default"].weight.detach()
    generator = torch.Generator().manual_seed(0)
    if layer.base_layer.bias is not None:
        layer.base_layer.bias.normal_(std=0.5, generator=generator)
    inputs = torch.randn(20_000, down.shape[1], generator=generator).bfloat16()
    outputs = []
    for size in (0, 5e-5):
        up.normal_(std=size, generator=generator)
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            with decoding_weights(engine):
                sampled = layer(inputs)
            outputs.append((sampled if path == "sampler" else layer(inputs)).float())
    change, exact = outputs[1] - outputs[0], inputs.float() @ down.T @ up.T * layer.scaling["default"]
    assert (change * exact).sum() / exact.square().sum() == pytest.approx(1, abs=0.05)


@pytest.mark.skipif(not os.environ.get("LITPOLICY_TEST_SLOW"), reason="takes minutes on a CPU without bf16 units")
def test_gpt2_with_lora_keeps_its_fast_paths_in_bf16():
    engine = Engine(load_model(find_source("openai-community/gpt2"), LoadOptions(lora={}, frozen_dtype=torch.bfloat16)))
    assert self_check(engine) == []


def test_large_logits_that_round_coarsely_close_nothing_but_a_real_fault_still_shows():
    def coarse():
        model = load_model(find_source(save_model()), LoadOptions(lora={}, frozen_dtype=torch.bfloat16))
        model.get_output_embeddings().weight += 3  # adds one large number to all of a position's logits, as in GPT-2
        return model

    assert self_check(Engine(coarse())) == []
    leaking = coarse()
    mlp = leaking.get_base_model().model.layers[0].mlp
    mlp.register_forward_hook(lambda _, inputs, output: output + inputs[0].cumsum(1))
    assert "does not give the logits of separate rows" in self_check(Engine(leaking))[0]


@pytest.mark.parametrize("trained", [{"bias": "all"}, {"modules_to_save": ["norm", "lm_head"]}])
def test_parts_that_are_trained_in_fp32_beside_an_adapter_keep_every_fast_path(trained):
    engine, notes = engine_for("qwen2", lora={"r": 2, **trained}, frozen_dtype=torch.bfloat16)
    assert (engine.packs, engine.decodes, notes) == (True, True, [])

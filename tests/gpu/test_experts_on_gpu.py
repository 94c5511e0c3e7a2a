"""An adapter on experts, and decoding in 4 bits: each of a GPU's ways against the plain computation."""

import pytest
import torch
from torch.nn import functional

from litpolicy.lm.hub.lora import copy_on_host
from litpolicy.lm.hub.quantisation import import_bitsandbytes, is_installed
from litpolicy.lm.kernels import fused
from litpolicy.lm.kernels.experts.stacks import expert_layers
from litpolicy.lm.sampling.requests import Request
from litpolicy.lm.sampling.weights import decoding_weights
from support.lm.engines import assert_as_alone, engine_for, sampler_for
from support.lm.gpus import BF16, WIDE_HEADS, gpu_engine, gpu_job
from support.models import save_model
from support.running import cli, report, run_folder

SHAPE = WIDE_HEADS | {"num_hidden_layers": 1, "num_local_experts": 8}
needs_4_bits = pytest.mark.skipif(not is_installed(), reason="needs bitsandbytes")


def outputs_and_gradients(layer, x, choices, shares):
    x, shares = x.clone().requires_grad_(), shares.clone().requires_grad_()
    output = layer(x, choices, shares)
    trained = [weight for weight in layer.parameters() if weight.requires_grad]
    found = output, *torch.autograd.grad(output, [x, shares, *trained], x.detach())
    return [tensor.float().cpu() for tensor in found]


@pytest.mark.parametrize(
    ("dtype", "in_4_bits"),
    [(torch.float32, False), (torch.bfloat16, False), pytest.param(torch.float32, True, marks=needs_4_bits)],
)
def test_grouped_padded_and_gathered_rows_give_what_peft_does(dtype, in_4_bits):
    device = torch.device("cuda", 0) if in_4_bits else None
    options = {"lora": {"r": 3}, "frozen_dtype": dtype, "quantised_on": device}
    engine, _ = engine_for("gpt_oss", SHAPE | {"layer_types": ["full_attention"]}, "cuda", **options)
    (ours,) = expert_layers(engine.model).values()
    for bias in (weight for name, weight in ours.named_parameters() if name.endswith("bias")):
        bias.normal_(std=0.1)
    (plain,) = expert_layers(copy_on_host(engine.plain())).values()
    del plain.forward
    x, shares, choices = torch.randn(21, 64).to(dtype), torch.rand(21, 2).to(dtype), torch.rand(21, 7).topk(2).indices
    expected = outputs_and_gradients(plain, x.float(), choices, shares.float())  # the last expert has no row
    given = [tensor.cuda() for tensor in (x, choices, shares)]
    tolerance = 0.03 if dtype == torch.bfloat16 else 1e-5
    for found, wanted in zip(outputs_and_gradients(ours, *given), expected, strict=True):
        assert (found - wanted).norm() < tolerance * wanted.norm()
    for count in (2, 21):
        with torch.inference_mode():
            found = ours(*(tensor[:count] for tensor in given)).float().cpu()
        assert (found - expected[0][:count]).norm() < tolerance * expected[0][:count].norm()


def test_experts_are_decoded_in_graphs_that_follow_the_adapter(monkeypatch):
    engine = gpu_engine("granitemoe", SHAPE, lora={"r": 4})
    sampler = sampler_for(engine, new_tokens=4)
    requests = [Request([9, 8, 7, 30 + number // 2], number) for number in range(4)]
    for _ in range(2):
        with monkeypatch.context() as patch:
            patch.delattr(functional, "grouped_mm")  # in fp32, it waits for the device
            answers = sampler(requests)
        assert (engine.replays, engine.disabled) == (True, {})
        assert_as_alone(sampler, requests, answers)
        for weight in (weight for weight in engine.model.parameters() if weight.requires_grad):
            weight.data = weight.data + 0.05 * torch.randn_like(weight)


@pytest.mark.parametrize("flags", [(), pytest.param(("--model.quantization=nf4",), marks=needs_4_bits)])
def test_grpo_on_experts_samples_what_it_trains_with_every_fast_path_open(flags):
    line = *gpu_job("grpo"), BF16, "--trainer.max_steps=2", "--model.evaluate_before=false", *flags
    save_model("granitemoe", **SHAPE, intermediate_size=64)
    cli(*line, "--name=run")
    facts = report(run_folder("run"))
    assert facts["warnings"] == []
    assert facts["results"]["train"]["sampler_gap"] < 0.05
    assert facts["results"]["train"]["grad_norm"] > 0


@needs_4_bits
def test_decoding_in_4_bits_takes_the_fused_product_and_keeps_a_young_adapter(monkeypatch):
    import_bitsandbytes()
    shape = {"num_hidden_layers": 1, "intermediate_size": 128}
    options = {"lora": {"r": 4}, "frozen_dtype": torch.bfloat16, "quantised_on": torch.device("cuda", 0)}
    engine = gpu_engine("qwen2", shape, **options)
    layer = engine.base.model.layers[0].mlp.up_proj
    down, up = layer.lora_A["default"].weight.detach(), layer.lora_B["default"].weight.detach().mul_(0.005)
    x = torch.randn(256, 64).bfloat16().cuda()
    exact = x.float() @ down.T @ up.T * layer.scaling["default"]
    monkeypatch.delattr(fused, "plain_weight")
    with decoding_weights(engine), torch.inference_mode():
        change = layer(x).float() - layer.base_layer(x).float()
    assert float((change * exact).sum() / exact.square().sum()) == pytest.approx(1, abs=0.15)

"""LoRA on mixtures of experts: which layers it adapts, and the forward that never folds it, against PEFT's."""

import copy

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from litpolicy.errors import UsageError
from litpolicy.lm.hub.loading import LoadOptions, load_model
from litpolicy.lm.hub.lora import copy_on_host, merged
from litpolicy.lm.hub.source import find_source
from litpolicy.lm.kernels.experts.stacks import expert_layers
from litpolicy.lm.kernels.fused import add_unbiased
from litpolicy.lm.kernels.structure import trained_parts
from litpolicy.lm.sampling.requests import Request
from litpolicy.runtime.machine import products
from support.lm.engines import assert_as_alone, engine_for, sampler_for
from support.models import MIXTURES, save_model

IDS = torch.arange(5, 45).view(2, 20)


def adapted(family, lora=None, changes=None, **options):
    model = load_model(find_source(save_model(family, **changes or {})), LoadOptions(lora or {"r": 3}, **options))
    for name, weight in model.named_parameters():
        if "lora_B" in name:  # a new adapter is zero, and would hide a fault
            torch.nn.init.normal_(weight, std=0.05)
    return model


def loss_and_gradients(model):
    loss = model(input_ids=IDS, labels=IDS).loss
    loss.backward()
    return loss.detach(), {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def by_peft(model):
    model.save_pretrained("adapter")
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("model"), "adapter", is_trainable=True)


@pytest.fixture
def no_folding(monkeypatch):
    return lambda: monkeypatch.delattr(torch.nn.utils.parametrize, "register_parametrization")


@pytest.mark.parametrize("family", [*MIXTURES, "mixtral", "phimoe"])
def test_the_default_adapter_is_on_attention_and_experts_and_computes_what_peft_does(family, no_folding):
    model = adapted(family, changes={"router_jitter_noise": 0.0}).eval()
    reloaded = by_peft(model).eval()
    expected = loss_and_gradients(reloaded)
    logits = reloaded(IDS).logits
    no_folding()
    torch.testing.assert_close(loss_and_gradients(model), expected, rtol=0, atol=1e-5)

    plain = merged(copy_on_host(model))
    plain.save_pretrained("merged")
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("merged")(IDS).logits, logits, rtol=0, atol=2e-5)
    before = AutoModelForCausalLM.from_pretrained("model").state_dict()
    matrices = {name: weight for name, weight in plain.named_parameters() if weight.ndim > 1 and ".layers." in name}
    unchanged = {".".join(name.split(".")[-2:]) for name, weight in matrices.items() if weight.equal(before[name])}
    routing = {"gate.weight", "router.weight", "shared_expert_gate.weight"}
    biases = {"experts.gate_up_proj_bias", "experts.down_proj_bias"}
    assert unchanged - biases - {"conv1d.weight", "out_proj.weight"} <= routing
    assert all(weight.equal(before[name]) for name, weight in matrices.items() if name.endswith(tuple(routing)))
    parts = trained_parts(model)
    assert (parts["attention"], parts["experts"], parts["routers"]) == (True, True, False)
    assert {layer.r["default"] for layer in model.modules() if hasattr(layer, "lora_A")} == {3}


@pytest.mark.parametrize(
    ("family", "lora", "options"),
    [
        ("gpt_oss", {"r": 3, "use_rslora": True}, {"gradient_checkpointing": True}),
        ("qwen3_moe", {"r": 3, "target_modules": "all-linear"}, {}),  # with the router, and ranks that differ
        ("granitemoe", {"r": 3, "target_parameters": ["experts.down_proj"]}, {}),
        ("granitemoe", {"r": 3, "exclude_modules": ["experts"], "dropout": 1e-9}, {}),
    ],
)
def test_other_adapters_compute_what_peft_does(family, lora, options, monkeypatch):
    monkeypatch.setattr(products, "LARGE", 0)
    monkeypatch.setattr(products, "LIBRARY", "onednn" if products.has_onednn() else "torch")
    model = adapted(family, lora, **options)
    reloaded = by_peft(model)
    for name, weight in (*model.named_parameters(), *reloaded.named_parameters()):
        if name.endswith("proj_bias"):  # they start at zero
            weight.data = torch.arange(weight.numel()).view_as(weight).sin()
    torch.testing.assert_close(loss_and_gradients(model), loss_and_gradients(reloaded), rtol=0, atol=1e-5)


def test_the_settings_that_choose_layers_hold_for_experts_too():
    def adapted_experts(**lora):
        layers = expert_layers(by_peft(adapted("qwen3_moe", lora)))
        return [hasattr(layer, "lora_A") for layer in layers.values()]

    assert adapted_experts(layers_to_transform=[1]) == [False, True]
    assert adapted_experts(exclude_modules=["experts"]) == [False, False]
    with pytest.raises(UsageError, match=r"on experts cannot have lora_dropout.*exclude_modules to \[experts\]"):
        adapted_experts(dropout=0.1)


def test_sampling_applies_the_adapter_without_folding_it(no_folding, monkeypatch):
    no_folding()
    engine, notes = engine_for("granitemoe", lora={"r": 3})
    sampler = sampler_for(engine)
    requests = [Request([9, 8, 7, 30 + number // 2], number) for number in range(4)]
    answers = sampler(requests)
    assert notes == list(engine.disabled) == []
    monkeypatch.undo()
    assert_as_alone(sampler, requests, answers)


def test_experts_keep_far_less_for_the_backward_pass_than_their_weights():
    model = adapted("qwen3_moe", changes={"num_experts": 64, "moe_intermediate_size": 64})
    own = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = model(IDS[:1, :8]).logits
    frozen = sum(weight.nbytes for weight in model.parameters() if weight.ndim == 3)
    assert output.requires_grad
    assert sum(size for place, size in kept.items() if place not in own) < frozen / 8


def test_a_young_adapter_reaches_the_output_in_bf16():
    layer = next(iter(expert_layers(adapted("granitemoe", frozen_dtype=torch.bfloat16)).values()))
    for name, weight in layer.named_parameters():
        weight.data *= 0.005 if "lora_B" in name else 1
    x, choices = torch.randn(4000, 32).bfloat16(), torch.rand(4000, 4).topk(2).indices
    shares = torch.rand(4000, 2).bfloat16()

    def change(layer, dtype):
        with torch.no_grad():
            given = x.to(dtype), choices, shares.to(dtype)
            return layer(*given).float() - type(layer.get_base_layer()).forward(layer.get_base_layer(), *given).float()

    exact = change(copy.deepcopy(layer).float(), torch.float32)
    assert (change(layer, torch.bfloat16) * exact).sum() / exact.square().sum() == pytest.approx(1, abs=0.15)


def test_a_change_below_the_gap_of_bf16_is_added_on_average_and_none_changes_nothing():
    product = torch.randn(200_000, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert add_unbiased(product.clone(), torch.zeros_like(product)).equal(product)
    for share in (4e-4, -4e-4):
        change = product * share * (0.5 + torch.rand(len(product))).bfloat16()
        assert (product + change).equal(product)
        moved = add_unbiased(product.clone(), change).float() - product.float()
        assert (moved * change).sum() / change.float().square().sum() == pytest.approx(1, abs=0.1)

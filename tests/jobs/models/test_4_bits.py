"""LoRA on a 4-bit base, against the same adapter on the dequantised weights."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from litpolicy.lm.hub.loading import LoadOptions, load_model
from litpolicy.lm.hub.quantisation import import_bitsandbytes
from litpolicy.lm.hub.source import find_source
from support.callbacks import SAVE_STEPS, assert_same_steps
from support.jobs import job, plain_sft
from support.models import chat, chats, save_model, sft_line, tokenizer, write_rows
from support.running import cli, fit, report, weights

NF4 = "--model.quantization=nf4"
WIDE = {"hidden_size": 64, "intermediate_size": 128}  # bitsandbytes' kernels work on blocks of 64
IDS = torch.arange(5, 25)[None]


def quantised(name="model"):
    import_bitsandbytes()
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    return AutoModelForCausalLM.from_pretrained(name, quantization_config=settings, device_map="cpu")


def save_dequantised(folder="rounded"):
    """The model with the very numbers that 4 bits give it, in fp32."""
    plain = AutoModelForCausalLM.from_pretrained("model")
    for name, weight in quantised().named_parameters():
        if hasattr(weight, "quant_state"):
            rounded = import_bitsandbytes().functional.dequantize_4bit(weight.data, weight.quant_state)
            plain.get_parameter(name).data = rounded.T.contiguous() if plain.config.model_type == "gpt2" else rounded
    for weight in (weight for name, weight in plain.named_parameters() if ".experts." in name and weight.ndim == 3):
        functions = import_bitsandbytes().functional
        rounded = functions.quantize_4bit(weight.data, quant_type="nf4", compress_statistics=True)
        weight.data = functions.dequantize_4bit(*rounded)
    plain.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("algorithm", ["ppo", "dpo", "reward"])
def test_each_algorithm_takes_the_gradients_of_the_dequantised_model_with_every_fast_path_open(algorithm):
    """Between them, these three sample, score with and without the adapter, and have a critic and a head."""
    line = *job(algorithm)[1:], "--trainer.max_steps=2", "--trainer.val_check_interval=2", SAVE_STEPS
    line += ("--model.critic=separate", "--model.lora={r: 2}") if algorithm == "ppo" else ()
    save_model("qwen2", **WIDE)
    ours = fit(*line, NF4, name="nf4")
    plain = fit(*line, f"--model.model_name_or_path={save_dequantised()}", name="plain")
    assert_same_steps(ours, plain, 2e-5)
    assert report(ours)["warnings"] == report(plain)["warnings"]
    assert report(ours)["results"]["test"] == pytest.approx(report(plain)["results"]["test"], rel=1e-3, abs=1e-5)
    assert report(ours)["memory_plan"]["weights"] < report(plain)["memory_plan"]["weights"] / 2


def test_experts_are_in_4_bits_too_through_training_the_export_and_a_second_stage():
    line = *job("ppo")[1:], "--trainer.max_steps=2", "--trainer.val_check_interval=2", SAVE_STEPS
    line += "--model.critic=separate", "--model.lora={r: 2}", "--model.lr=1e-3"
    save_model("mixtral", **WIDE, num_hidden_layers=1)
    ours = fit(*line, NF4, name="nf4")
    plain = fit(*line, f"--model.model_name_or_path={save_dequantised()}", name="plain")
    assert_same_steps(ours, plain, 2e-5)
    assert report(ours)["warnings"] == report(plain)["warnings"]
    assert report(ours)["memory_plan"]["weights"] < report(plain)["memory_plan"]["weights"] / 2
    expected = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("rounded"), ours / "export")(IDS).logits
    cli("export", f"--config={ours}/config.yaml", "--export.merge_lora=true", "--output=merged")
    continued = load_model(find_source(str(ours / "export")), LoadOptions(lora={}))
    for model in (AutoModelForCausalLM.from_pretrained("merged"), continued):
        torch.testing.assert_close(model(IDS).logits, expected, rtol=0, atol=1e-4)


def test_a_stored_model_whose_experts_are_not_in_4_bits_is_refused_for_that(refused, monkeypatch):
    line = "fit", *sft_line("stored", write_rows(chats())), "--model.lora.r=2"
    quantised(save_model("mixtral", **WIDE)).save_pretrained("stored")
    tokenizer().save_pretrained("stored")
    monkeypatch.setattr("litpolicy.lm.memory.plan.free_bytes", lambda device: 500_000)
    assert "are not in 4 bits: bitsandbytes left them out" in refused(*line)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_merged_export_has_the_logits_of_the_trained_model_and_so_has_the_cards_code(family):
    save_model(family, **WIDE if family == "llama" else {"n_embd": 64})
    run = fit(*sft_line(rows=write_rows(chats())), "--model.lora.r=4", NF4)
    trained = PeftModel.from_pretrained(quantised(), run / "export").train()
    cli("export", f"--config={run}/config.yaml", "--export.merge_lora=true", "--output=merged")
    merged = AutoModelForCausalLM.from_pretrained("merged")
    assert "quantization_config" not in Path("merged/config.json").read_text()
    for layer in trained.modules():
        layer.training = type(layer).__name__ == "Linear4bit"  # in eval mode, a CPU would compute in bf16
    expected = trained(IDS).logits
    torch.testing.assert_close(merged(IDS).logits, expected, rtol=0, atol=1e-4)
    assert (quantised().train()(IDS).logits - expected).abs().max() > 0.1

    (card,) = re.findall(r"```python\n(.*?)```", (run / "export/README.md").read_text(), re.DOTALL)
    Path("card.py").write_text(card.replace('"export"', repr(str(run / "export"))))
    assert runpy.run_path("card.py", {"messages": chat("hi")})["model"].is_loaded_in_4bit


def test_a_checkpoint_in_4_bits_trains_alike_and_a_run_keeps_its_4_bits(refused):
    line = *plain_sft()[1:], "--trainer.max_steps=2"
    save_model(**WIDE)
    quantised().save_pretrained("stored")
    tokenizer().save_pretrained("stored")
    one = fit(*line, NF4, name="one")
    stored = fit(*line, "--model.model_name_or_path=stored", "--export.merge_lora=true", name="stored")
    torch.testing.assert_close(weights(stored), weights(one), rtol=0, atol=0)
    assert AutoModelForCausalLM.from_pretrained(stored / "export")(IDS).logits.isfinite().all()
    assert "Set model.lora" in refused("fit", *line, "--model.model_name_or_path=stored", "--model.lora=null")
    assert "model.quantization=nf4, which cannot change" in refused("fit", *line, "--name=one")


def test_4_bits_are_refused_without_lora_or_without_bitsandbytes(refused, monkeypatch):
    line = "fit", *sft_line(save_model(), write_rows(chats())), NF4
    assert "Set model.lora" in refused(*line)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert "pip install bitsandbytes" in refused(*line, "--model.lora.r=2")

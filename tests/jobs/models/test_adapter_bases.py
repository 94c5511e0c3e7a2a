"""An adapter is loaded on the weights that it was trained on, or not at all."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from litpolicy.lm.hub.source import find_source
from litpolicy.lm.model import LanguageModel, ModelSettings
from litpolicy.runtime.messages import Warnings
from support.models import chats, pair_line, pairs, save_model, sft_line, write_rows
from support.running import cli, fit, report

WIDE = {"hidden_size": 64, "intermediate_size": 128}  # bitsandbytes' kernels work on blocks of 64
BRIEF = "--trainer.max_steps=1", "--trainer.val_check_interval=1", "--model.max_new_tokens=1"
NF4 = "--model.quantization=nf4"


def adapter(*flags):
    return fit(*sft_line(save_model(**WIDE), write_rows(chats())), *BRIEF, "--model.lora.r=2", *flags, name="first")


def starting_from(run, lora):
    return *sft_line(run / "export"), *BRIEF, f"--model.lora={lora}"


def loss(run, name="test"):
    return report(run)["results"][name]["loss"]


def change_one_layer():
    weights = load_file("model/model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"] *= 1.5
    save_file(weights, "model/model.safetensors", {"format": "pt"})


def test_an_export_identifies_the_base_as_it_was_when_it_was_loaded(monkeypatch):
    before = find_source(save_model(**WIDE)).base_fingerprint
    monkeypatch.setattr("litpolicy.lm.hub.fingerprints.MAPPED_BYTES", 1000)
    lm = LanguageModel(ModelSettings("model", lora={"r": 2}), Warnings())
    lm.load(torch.bfloat16, seed=0)
    change_one_layer()
    assert lm.exported_source.base_fingerprint == before != find_source("model").base_fingerprint


def test_a_base_that_was_overwritten_is_refused_and_one_that_was_only_saved_anew_is_not(refused):
    first = adapter()
    shutil.copytree("model", "copy")
    change_one_layer()
    write_rows(pairs(), "pairs.jsonl")
    for line in (starting_from(first, "{}"), starting_from(first, "null"), pair_line("dpo", first / "export")):
        assert "have changed since the adapter" in refused("fit", *line, *["--model.lora.r=2"] * ("dpo" in line[0]))
    Path("model/model.safetensors").unlink()
    AutoModelForCausalLM.from_pretrained("copy").save_pretrained("model", max_shard_size="100KB")
    assert loss(fit(*starting_from(first, "{}")), "test_before") == pytest.approx(loss(first), rel=1e-5)


def test_an_adapter_of_a_4_bit_base_starts_a_run_on_the_rounded_weights_and_knows_when_those_change(refused):
    first = adapter(NF4)
    continued = fit(*starting_from(first, "{}"), name="continued")
    assert json.loads((continued / "export/litpolicy.json").read_text())["quantization"] == "nf4"
    for run in (continued, fit(*starting_from(first, "null"), name="merged")):
        assert loss(run, "test_before") == pytest.approx(loss(first), rel=1e-5)
    change_one_layer()
    assert "have changed since the adapter" in refused("fit", *starting_from(first, "{}"))
    assert "have changed since the checkpoint" in refused("test", f"--config={first}/config.yaml")


def test_a_stored_run_that_put_such_an_adapter_on_the_whole_base_scores_as_it_did(capsys):
    first = adapter(NF4)
    facts = first / "export/litpolicy.json"
    (first / "export/trained_prompts.npz").unlink()
    whole = facts.read_text()
    facts.write_text(json.dumps({key: value for key, value in json.loads(whole).items() if key != "quantization"}))
    run = fit(*starting_from(first, "{}"), "--split_version=1", name="continued")
    facts.write_text(whole)
    checkpoint = torch.load(run / "checkpoints/last.ckpt", weights_only=True)
    checkpoint["litpolicy"]["format_version"] = 1
    del checkpoint["litpolicy"]["rounds_adapters_base"]
    torch.save(checkpoint, "old.ckpt")
    capsys.readouterr()
    cli("test", f"--config={run}/config.yaml", "--ckpt_path=old.ckpt")
    assert f" {loss(run):.4g}" in capsys.readouterr().out


@pytest.mark.parametrize("changes", [{"hidden_size": 64}, {"num_hidden_layers": 3}])
def test_another_tools_adapter_is_refused_on_a_base_of_another_shape(refused, changes):
    model = AutoModelForCausalLM.from_pretrained(save_model())
    get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained("adapter")
    save_model(**changes)
    assert "does not fit its base" in refused("fit", *sft_line("adapter", write_rows(chats())))


def test_a_model_whose_files_lack_a_weight_is_refused(refused):
    weights = load_file(Path(save_model(), "model.safetensors"))
    del weights["model.layers.1.mlp.up_proj.weight"]
    torch.save(weights, "model/pytorch_model.bin")
    Path("model/model.safetensors").unlink()
    assert "lack weights" in refused("fit", *sft_line(rows=write_rows(chats())))


def test_a_reward_model_whose_adapter_cannot_be_merged_is_refused_before_its_weights_are_read(refused):
    line = *pair_line("reward", save_model("qwen2"), write_rows(pairs(), "pairs.jsonl")), "--model.lora.lora_bias=true"
    run = fit(*line, *BRIEF, "--model.lora.target_modules=[q_proj]")  # which has a bias to merge into
    assert (run / "export/model.safetensors").is_file()
    Path("model/model.safetensors").unlink()
    assert "lora_bias on layers without a bias cannot be merged" in refused("fit", *line)


def test_an_export_that_could_not_be_merged_is_refused_before_training(refused):
    line = *sft_line(save_model(), write_rows(chats())), "--model.lora.lora_bias=true", "--export.merge_lora=true"
    assert "export.merge_lora asks for that" in refused("fit", *line)
    assert not list(Path().glob("**/*.ckpt"))

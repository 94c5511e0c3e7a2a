"""A multimodal model loads whole, whatever class its adapter was made on, and an export lacks nothing of its base."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from litpolicy.errors import UsageError
from litpolicy.lm.engine import Engine
from litpolicy.lm.hub.classifiers import save_classifier
from litpolicy.lm.hub.loading import LoadOptions, load_model
from litpolicy.lm.hub.reward_format import RewardFormat
from litpolicy.lm.hub.saving import save_model as export
from litpolicy.lm.hub.source import find_source
from litpolicy.lm.kernels.structure import sharded_blocks
from litpolicy.lm.memory.blueprint import Blueprint
from litpolicy.lm.memory.estimate import empty_model
from litpolicy.lm.sampling.requests import Stops
from litpolicy.lm.self_check import self_check
from support.lm.multimodal import save_multimodal
from support.models import save_model

IDS = torch.arange(20, 40)[None]


def loaded(folder="model", **options):
    return load_model(find_source(folder), LoadOptions(**options))


def exported(model, source="model", folder="export"):
    export(model, find_source(source), Stops(4, [0], []), Path(folder), algorithm="SFT", merge_lora=False)
    return folder


def trained_parts(model):
    names = [name for name, weight in model.named_parameters() if weight.requires_grad]
    return {part for part in ("language_model", "vision_tower", "embed_vision", "audio") if part in " ".join(names)}


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "llama4"])
def test_the_whole_model_has_the_logits_and_the_fast_paths_of_its_text_class(family):
    whole = Engine(loaded(save_multimodal(family)))
    text = Engine(transformers.AutoModelForCausalLM.from_pretrained("model"))
    assert type(whole.model).__name__.endswith("ForConditionalGeneration")
    torch.testing.assert_close(whole.model(IDS).logits, text.model(IDS).logits)
    for engine in (whole, text):
        self_check(engine)
    assert whole.disabled.keys() == text.disabled.keys()
    assert len(whole.fused) >= len(text.fused)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5", {"target_modules": "all-linear", "rank_pattern": {"model.layers.1.mlp.up_proj": 3}}),
        ("qwen3_5", {"target_modules": r"model\.layers\.1\..*_proj", "modules_to_save": ["lm_head"]}),
        ("qwen3_5_moe", {"target_modules": ["q_proj"], "target_parameters": ["model.layers.0.mlp.experts.down_proj"]}),
        ("llama4", {"target_modules": ["q_proj", "lm_head"]}),  # its tower has a q_proj too
    ],
)
@pytest.mark.filterwarnings("ignore:.*save_embedding_layers")
def test_an_adapter_of_the_text_class_goes_on_and_is_exported_for_the_whole_model(family, settings):
    text = transformers.AutoModelForCausalLM.from_pretrained(Path(save_multimodal(family)).resolve())
    theirs = peft.get_peft_model(text, peft.LoraConfig(r=2, init_lora_weights=False, **settings))
    theirs.save_pretrained("adapter")
    expected = theirs(input_ids=IDS).logits
    empty_model(find_source("adapter"), {})
    model = loaded("adapter", lora={})
    whole = transformers.AutoModelForImageTextToText.from_pretrained("model")
    for one in (model, loaded("adapter"), peft.PeftModel.from_pretrained(whole, exported(model, "adapter"))):
        torch.testing.assert_close(one(input_ids=IDS).logits, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_only_the_image_tower_trains_and_only_when_asked(lora):
    save_multimodal("gemma4")
    assert trained_parts(loaded(lora=lora)) == {"language_model"}
    assert trained_parts(loaded(lora=lora, train_towers=True)) == {"language_model", "vision_tower", "embed_vision"}


def test_a_towers_dropout_is_off_in_training_and_back_in_the_export():
    config = transformers.AutoConfig.from_pretrained(save_multimodal("llava"))
    config.vision_config.attention_dropout = 0.3
    config.save_pretrained("model")
    model = loaded(train_towers=True)
    assert transformers.AutoConfig.from_pretrained(exported(model)).vision_config.attention_dropout == 0.3
    assert model.config.vision_config.attention_dropout == 0


def test_a_continued_adapter_keeps_its_tower_layers_frozen_and_cannot_gain_any():
    save_multimodal("llava")
    exported(loaded(lora={"r": 2}, train_towers=True), folder="both")
    model = loaded("both", lora={})
    assert trained_parts(model) == {"language_model"}
    files = (load_file(f"{folder}/adapter_model.safetensors") for folder in ("both", exported(model, "both")))
    torch.testing.assert_close(*files)
    with pytest.raises(UsageError, match="has no layers in the image tower"):
        loaded(exported(loaded(lora={"r": 2}), folder="text"), lora={}, train_towers=True)
    with pytest.raises(UsageError, match="chooses no layer of the image tower"):
        loaded(lora={"target_modules": ["gate_proj"]}, train_towers=True)
    with pytest.raises(UsageError, match="has no image tower"):
        loaded(save_model(folder="llama"), train_towers=True)


def test_a_reward_model_is_exported_whole_with_its_processor():
    model, head = loaded(save_multimodal("qwen3_5")), torch.randn(1, 32)
    save_classifier(model, head, find_source("model"), RewardFormat("text", {}), Path("export"), "RewardModel")
    found = transformers.AutoModelForSequenceClassification.from_pretrained("export")(IDS).logits
    torch.testing.assert_close(found, model.model(IDS).last_hidden_state[:, -1] @ head.T)
    assert Path("export/preprocessor_config.json").is_file()


@pytest.mark.parametrize("name", ["mtp.fc.weight", "model.layers.2.eh_proj.weight"])
def test_an_export_keeps_the_draft_layers_and_the_sentencepiece_model(name):
    stored = load_file(f"{save_model()}/model.safetensors") | {name: torch.randn(2, 3)}
    save_file({key: one.clone() for key, one in stored.items()}, "model/model.safetensors", {"format": "pt"})
    edit("model/config.json", num_nextn_predict_layers=1)
    Path("model/tokenizer.model").write_bytes(b"pieces")
    exported(loaded(exported(loaded(), folder="first")), "first")
    index = json.loads(Path("export/model.safetensors.index.json").read_text())["weight_map"]
    torch.testing.assert_close({key: load_file(f"export/{file}")[key] for key, file in index.items()}, stored)
    assert Path("export/tokenizer.model").read_bytes() == b"pieces"
    added = json.loads(Path("export/tokenizer_config.json").read_text())["added_tokens_decoder"]
    assert (added["2"]["content"], added["2"]["special"]) == ("<|im_end|>", True)


def test_an_exports_tokenizer_has_the_names_that_transformers_4_knows_and_is_the_same_in_5():
    edit(f"{save_model()}/tokenizer_config.json", extra_special_tokens=["<|im_start|>"])
    exported(loaded())
    settings = json.loads(Path("export/tokenizer_config.json").read_text())
    assert "extra_special_tokens" not in settings
    assert settings["additional_special_tokens"] == ["<|im_start|>"]
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    before, after = (find_source(name).tokenizer for name in ("model", "export"))
    assert (type(before), before.all_special_tokens) == (type(after), after.all_special_tokens)
    assert before.backend_tokenizer.to_str() == after.backend_tokenizer.to_str()


@pytest.mark.parametrize("lora", [None, {"r": 2}, {"r": 2, "modules_to_save": ["lm_head"]}])
@pytest.mark.parametrize(("stored_tied", "said_tied"), [(True, True), (False, True), (False, False)])
def test_a_blueprint_ties_the_weights_that_the_files_do(stored_tied, said_tied, lora):
    edit(f"{save_model(tie_word_embeddings=stored_tied)}/config.json", tie_word_embeddings=said_tied)
    model = loaded(lora=lora)
    blueprint, tensors = Blueprint.of(model), dict([*model.named_parameters(), *model.named_buffers()])
    built = blueprint.build(find_source("model"), LoadOptions(lora=lora))
    blueprint.fill(built, tensors, tensors.__getitem__)
    assert Blueprint.of(built).first_names == blueprint.first_names
    torch.testing.assert_close(built(input_ids=IDS).logits, model(input_ids=IDS).logits)


def test_towers_and_blocks_that_share_weights_are_not_sharded_by_themselves():
    model = loaded(save_multimodal("llava"), lora={"r": 2})
    first, second = (f"base_model.model.model.language_model.layers.{number}" for number in range(2))
    assert list(sharded_blocks(model)) == [first, second]
    model.get_submodule(second).input_layernorm.weight = model.get_decoder().norm.weight
    assert list(sharded_blocks(model)) == [first]

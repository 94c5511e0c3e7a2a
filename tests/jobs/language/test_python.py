"""Loaded models, a `LoraConfig` and rows in a list, from a script and as in a notebook."""

import asyncio
import copy
import dataclasses
import json
import sys
import types
from pathlib import Path

import pandas as pd
import pytest
import torch
from datasets import Dataset
from lightning.pytorch import Trainer
from peft import AutoPeftModelForCausalLM, IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from litpolicy.callbacks import Checkpoints, EarlyStopping, Export, Report
from litpolicy.datamodules import TextData
from litpolicy.errors import UsageError
from litpolicy.lightning_modules import DPO, GRPO, SFT, RewardModel
from support.hub import COMMIT
from support.lm.pictures import picture_rows, save_picture_model
from support.manual import run_page
from support.models import chat, chats, config, pairs, prompts, save_model, tokenizer, write_rows
from support.running import QUIET, ROOT, weights

SMALL = {"lr": 1e-2, "max_new_tokens": 4, "evaluate_before": False}
IDS = torch.tensor([[5, 9, 40, 7]])


def loaded(family="llama", **changes):
    folder = save_model(family, **changes)
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def train(algorithm, rows=None, *, updates=2, folder=None, ckpt_path=None, **settings):
    """Fit with a stock Trainer. With a folder, it gets checkpoints and an export."""
    callbacks = [Checkpoints(), Export(), Report()] if folder else []
    options = QUIET | {"enable_checkpointing": bool(folder), "limit_val_batches": 0, "accelerator": "cpu"} | settings
    trainer = Trainer(max_steps=updates, default_root_dir=folder, callbacks=callbacks, **options)
    data = rows if isinstance(rows, TextData) else TextData(rows or chats(), batch_size=4)
    trainer.fit(algorithm, datamodule=data, ckpt_path=ckpt_path)
    return algorithm


@torch.no_grad()
def logits(model):
    return model.eval()(IDS).logits


def change_one_number(model):
    model.model.layers[0].mlp.up_proj.weight.data[0, 1] += 2  # which no sample of the weights looks at


def test_the_page_on_python_runs():
    save_model(folder="HuggingFaceTB/SmolLM2-135M-Instruct", max_position_embeddings=2048)
    run_page(ROOT / "docs/language/python.md")
    assert list(Path().glob("**/export/adapter_config.json"))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_loaded_model_trains_as_its_folder_does_and_ends_with_the_weights(family):
    model, own = loaded(family)
    own(["a", "b c"], truncation=True, max_length=2)
    by_name = train(SFT("model", **SMALL), TextData(write_rows(chats()), batch_size=4))
    given = train(SFT(model, tokenizer=own, **SMALL))
    torch.testing.assert_close(given.state_dict(), by_name.state_dict(), atol=1e-4, rtol=0)
    torch.testing.assert_close(logits(model), logits(given.model))
    assert len(given.lm.engine.fused) == len(by_name.lm.engine.fused)
    assert given.lm.engine.packs
    assert not any("forward" in vars(layer) for layer in model.modules())
    assert given.generate(["hi", chat("hi")]) == [by_name.generate("hi")] * 2


def test_a_lora_config_leaves_the_model_alone_and_the_export_names_its_folder():
    model, own = loaded(dtype=torch.bfloat16)
    before = copy.deepcopy(model.state_dict())
    lora = LoraConfig(r=2, use_rslora=True, rank_pattern={"v_proj": 3}, modules_to_save=["norm"], task_type="CAUSAL_LM")
    algorithm = train(SFT(model, tokenizer=own, lora=lora, **SMALL), folder="run")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.requires_grad for weight in model.parameters())
    stored = json.loads(Path("run/export/adapter_config.json").read_text())
    assert stored["base_model_name_or_path"] == str(Path("model").resolve())
    assert (stored["lora_alpha"], sorted(stored["target_modules"])) == (8, ["q_proj", "v_proj"])  # PEFT's defaults
    assert (stored["r"], stored["use_rslora"], stored["rank_pattern"]) == (2, True, {"v_proj": 3})
    exported = AutoPeftModelForCausalLM.from_pretrained("run/export", dtype=torch.float32)
    torch.testing.assert_close(logits(exported), logits(algorithm.model))

    assert len(weights(Path("run"))) < len(before)  # it loads without unpickling
    assert "even" not in repr(torch.load("run/checkpoints/last.ckpt", weights_only=True))
    with pytest.raises(UsageError, match="Give it again, as model_name_or_path="):
        SFT.load_from_checkpoint("run/checkpoints/last.ckpt")
    again = SFT.load_from_checkpoint("run/checkpoints/last.ckpt", model_name_or_path="model", tokenizer=None)
    assert again.generate("hi") == algorithm.generate("hi")

    adapter = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("model"), "run/export")
    start = logits(adapter)
    following = train(SFT(adapter, tokenizer=AutoTokenizer.from_pretrained("run/export"), **SMALL), folder="next")
    assert not following.warnings
    assert not torch.equal(logits(adapter), start)
    exported = AutoPeftModelForCausalLM.from_pretrained("next/export", dtype=torch.float32)
    torch.testing.assert_close(logits(exported), logits(following.model))


def test_an_adapter_on_a_loaded_mixture_from_the_hub_names_its_commit(hub):
    hub.add("tester/experts", {file.name: file.read_bytes() for file in Path(save_model("qwen3_moe")).iterdir()})
    model = AutoModelForCausalLM.from_pretrained("tester/experts")
    model.gradient_checkpointing_enable()
    algorithm = train(SFT(model, lora={"r": 2}, **SMALL), updates=1, folder="run")
    assert algorithm.lm.settings.gradient_checkpointing
    stored = json.loads(Path("run/export/adapter_config.json").read_text())
    assert (stored["base_model_name_or_path"], stored["revision"]) == ("tester/experts", COMMIT)


def test_a_loaded_model_of_pictures_trains_and_answers_as_its_folder_does():
    folder, rows = save_picture_model(), picture_rows(8)
    parts = [{"type": "image", "image": rows[0]["images"][0]}, {"type": "text", "text": "is it even?"}]
    outcomes = []
    for model in (folder, AutoModelForImageTextToText.from_pretrained(folder)):
        algorithm = train(SFT(model, lora={"r": 2}, **SMALL), rows, updates=1)
        outcomes.append(
            (algorithm.record.results["train"]["loss"], algorithm.generate([{"role": "user", "content": parts}]))
        )
    assert outcomes[1] == (pytest.approx(outcomes[0][0]), outcomes[0][1])


def without_a_folder(model, own):
    return AutoModelForCausalLM.from_config(config("llama"))


def with_one_number_changed(model, own):
    change_one_number(model)
    return model


def with_another_config(model, own):
    return AutoModelForCausalLM.from_pretrained("model", rms_norm_eps=0.1)


def with_new_tokens(model, own):
    own.add_tokens([f"<new {number}>" for number in range(model.config.vocab_size - len(own) + 1)])
    with pytest.raises(UsageError, match="resize_token_embeddings"):
        SFT(model, tokenizer=own).generate("hi")
    model.resize_token_embeddings(len(own), mean_resizing=False)
    return model


@pytest.mark.parametrize("change", [without_a_folder, with_one_number_changed, with_another_config, with_new_tokens])
def test_an_adapter_on_weights_that_no_files_hold_is_exported_merged(change):
    model, own = loaded()
    algorithm = train(SFT(change(model, own), tokenizer=own, lora={"r": 2}, **SMALL), updates=1, folder="run")
    assert any("has the adapter merged" in warning for warning in algorithm.warnings)
    assert not Path("run/export/adapter_config.json").exists()
    exported = AutoModelForCausalLM.from_pretrained("run/export")
    torch.testing.assert_close(logits(exported), logits(algorithm.model), atol=1e-4, rtol=1e-4)
    assert len(AutoTokenizer.from_pretrained("run/export")) == len(own)


def test_a_run_resumes_on_the_same_changes_and_on_no_other_base():
    def start(model):
        return DPO(model, lora=LoraConfig(r=2), lr_decay="constant", **SMALL)

    changed = with_one_number_changed(*loaded())
    unbroken = train(start(changed), pairs(), updates=3)
    train(start(changed), pairs(), folder="run")
    resuming = {"rows": pairs(), "updates": 3, "ckpt_path": "run/checkpoints/last.ckpt"}
    resumed = train(start(with_one_number_changed(*loaded())), **resuming)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict())
    for other in ("model", with_one_number_changed(changed, None)):
        with pytest.raises(UsageError, match="has other weights"):
            train(start(other), **resuming)


def test_a_peft_model_is_trained_in_place_and_frozen_layers_stay_frozen():
    model, own = loaded()
    model.model.layers[0].requires_grad_(False)
    before = copy.deepcopy(model.state_dict())
    train(SFT(model, **SMALL))
    same = {name for name, weight in model.state_dict().items() if torch.equal(weight, before[name])}
    assert same == {name for name in before if ".layers.0." in name}

    adapter = get_peft_model(model, LoraConfig(r=2))
    algorithm = train(SFT(adapter, tokenizer=own, max_new_tokens=4, evaluate_before=False))
    assert algorithm.lr == SFT.lr_for_an_adapter
    assert all(weight.any() for name, weight in adapter.named_parameters() if "lora_B" in name)
    torch.testing.assert_close(logits(adapter), logits(algorithm.model))


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_the_next_stage_scores_no_prompt_that_a_model_in_memory_was_trained_on(lora):
    model, own = loaded()
    rows = [{"messages": chat(f"say {i}", "yes")} for i in range(60)]
    first = train(SFT(model, lora=lora, **SMALL), TextData(rows[:40], val_fraction=0, test_fraction=0), updates=1)
    data = TextData(rows, val_fraction=0.3, test_fraction=0.3, seed=5)
    train(SFT(first.model if lora else model, tokenizer=own, **SMALL), data, updates=1)
    held_out = [one for split in ("val", "test") for one in data.text_splits.examples(split, range(data.size(split)))]
    assert held_out
    assert min(int(example.prompt[0]["content"].split()[1]) for example in held_out) >= 40


def test_the_reference_is_the_starting_model_however_often_an_algorithm_is_fitted():
    def first_margin(algorithm):
        return train(algorithm, pairs(), updates=1).record.results["train"]["margin"]

    algorithm = DPO(save_model(), **SMALL)
    algorithm.generate("hi")
    train(algorithm, pairs(), folder="run")
    margin = first_margin(algorithm)
    assert margin > 0.01
    checkpoint = torch.load("run/checkpoints/last.ckpt", weights_only=True)
    assert checkpoint["litpolicy"]["reference_log_probs"]
    reloaded = DPO.load_from_checkpoint("run/checkpoints/last.ckpt")
    assert first_margin(reloaded) == pytest.approx(margin, rel=1e-3)
    fresh = train(DPO("model", **SMALL | {"lr": 0}), pairs(), updates=1)
    with reloaded.lm.reference.active():
        torch.testing.assert_close(logits(reloaded.model), logits(fresh.model))


def test_a_reward_model_takes_a_loaded_model_and_leaves_it_as_it_was():
    model, own = loaded()
    before = logits(model)
    RewardModel(model, lora=LoraConfig(task_type="SEQ_CLS"))
    algorithm = train(RewardModel(model, tokenizer=own, **SMALL), pairs(), folder="run")
    assert torch.equal(logits(model), before)
    with pytest.raises(UsageError, match="writes no text"):
        algorithm.generate("hi")


def test_every_field_of_a_lora_config_is_kept_or_refused():
    model = save_model()
    assert SFT(model, lora=LoraConfig()).lm.settings.lora == {"r": 8, "lora_alpha": 8, "target_modules": None}
    notes = {"peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision", "runtime_config"}
    for name in {field.name for field in dataclasses.fields(LoraConfig) if field.init} - notes:
        lora = LoraConfig()
        setattr(lora, name, 7)
        try:
            outcome = SFT(model, lora=lora).lm.settings.lora[name] == 7
        except UsageError as error:
            outcome = name in str(error)
        assert outcome, name


def test_a_tokenizer_may_come_from_another_folder():
    tokenizer("{{ 'other' }}").save_pretrained("words")
    assert SFT(save_model(), tokenizer=Path("words")).lm.source.tokenizer.chat_template == "{{ 'other' }}"
    with pytest.raises(UsageError, match=r"model\.tokenizer: the folder"):
        SFT("model", tokenizer="./nowhere").generate("hi")


def with_a_second_adapter(model):
    adapter = get_peft_model(model, LoraConfig())
    adapter.add_adapter("other", LoraConfig())
    return adapter


def with_another_head(model):
    model.lm_head = torch.nn.Linear(model.config.hidden_size, 7)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda model: SFT(torch.nn.Linear(1, 1)), "not Linear"),
        (lambda model: SFT(AutoModel.from_pretrained("model")), "AutoModelForCausalLM"),
        (lambda model: SFT(model.to("meta")), "device_map"),
        (lambda model: SFT(model, optimizer="adam"), "adamw or adafactor"),
        (lambda model: SFT(model, revision="main"), "no effect"),
        (lambda model: SFT(model, lora={}, quantization="nf4"), "Hub id or folder"),
        (lambda model: SFT(model, lora=IA3Config()), "not IA3Config"),
        (lambda model: SFT(model, lora=LoraConfig(init_lora_weights="eva")), "init_lora_weights=eva"),
        (lambda model: train(SFT("model", lora={"init_lora_weights": "eva"})), "init_lora_weights=eva"),
        (lambda model: train(SFT("model", lora={"use_qalora": True})), "use_qalora is not supported"),
        (lambda model: train(SFT("model", lora={"task_type": "SEQ_CLS"})), "task_type=SEQ_CLS"),
        (lambda model: SFT(get_peft_model(model, LoraConfig()), lora={"r": 3}), "adapter of its own"),
        (lambda model: SFT(get_peft_model(model, LoraConfig()).get_base_model()), "Give the PeftModel"),
        (lambda model: SFT(with_a_second_adapter(model)), "one adapter"),
        (lambda model: SFT(with_another_head(model)).generate("hi"), "does not describe lm_head"),
        (lambda model: SFT(without_a_folder(model, None)).generate("hi"), "Give it as `tokenizer`"),
        (lambda model: SFT(model, tokenizer=3).generate("hi"), "not int"),
        (lambda model: GRPO(model, vllm_url="http://127.0.0.1:1"), "Hub id or folder"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*eva_config", "ignore:lora with eva")
def test_what_cannot_be_trained_is_refused(make, message):
    with pytest.raises(UsageError, match=message):
        make(loaded()[0])


def test_rows_in_a_list_are_read_as_a_file_a_dataset_and_a_data_frame_are():
    def read(path):
        splits = TextData(path, val_fraction=0, test_fraction=0).prepare()
        examples = splits.examples("predict", range(splits.size("predict")))
        return [(example.prompt, example.completion, repr(example.columns.get("id"))) for example in examples]

    rows = [{"path": f"{i}.py", "prompt": f"say {i}", "completion": "yes", "id": i} for i in range(3)]
    expected = read(write_rows(rows))
    for given in (rows, tuple(rows), pd.DataFrame(rows), Dataset.from_list(rows), [rows[:1], {"path": rows[1:]}]):
        assert read(given) == expected
    ragged = [*rows, {"messages": chat("hi", "ho")}]
    assert read(ragged) == read(write_rows(ragged, "ragged.jsonl"))
    with pytest.raises(UsageError, match="row 2: a row is a dict, not str"):
        TextData([rows[0], "text"])


CELLS = """
import asyncio

async def short(completions, **columns):
    await asyncio.sleep(0)
    return [-len(str(completion)) for completion in completions]

def vowels(completions, **columns):
    return [str(completion).count("e") for completion in completions]
"""


def test_it_works_as_in_a_notebook(monkeypatch):
    """A kernel runs cells inside an event loop, in a `__main__` that has no file and whose code has no source."""
    main = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)
    exec(compile(CELLS, "<cell 1>", "exec"), vars(main))
    model, own = loaded()
    algorithm = GRPO(model, tokenizer=own, lora=LoraConfig(r=2), rewards=[main.short, main.vowels], **SMALL)
    data = TextData(prompts(), batch_size=2, val_fraction=0.2)
    stopping = EarlyStopping()

    async def cell(updates):
        options = QUIET | {"enable_progress_bar": True, "val_check_interval": updates, "num_sanity_val_steps": 0}
        Trainer(max_steps=updates, callbacks=[stopping], accelerator="cpu", **options).fit(algorithm, datamodule=data)
        assert algorithm.record.best_update == updates
        return copy.deepcopy(algorithm.state_dict()), algorithm.generate("hi", samples=2)

    (first, _), (second, answers) = asyncio.run(cell(2)), asyncio.run(cell(1))
    assert not any(torch.equal(first[name], second[name]) for name in first)
    assert {"reward/short", "reward/vowels"} <= algorithm.record.results["val"].keys()
    assert len(answers) == 2

"""An export loads as its base does, samples as its base does, and stops where it was taught to."""

import json
import re
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor, GenerationConfig

from litpolicy.lightning_modules import SFT
from litpolicy.lm.hub import loading, multimodal
from support.lm.multimodal import save_multimodal
from support.models import CHATML, chat, chats, grpo_line, ppo_line, prompts, save_model, sft_line, write_rows
from support.running import ROOT, cli, fit, report, weights

IDS = torch.arange(20, 50)[None]
TOWERS = re.compile("vision|visual|audio|projector")
BRIEF = ("--trainer.max_steps=2", "--model.max_new_tokens=2", "--model.evaluate_before=false")
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.05}


def python_of(page):
    return re.search(r"```python\n(.*?)```", Path(page).read_text(), re.DOTALL)[1]


def run_card(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.chdir(run)
        Path("card.py").write_text(f"messages = {chat('Hello')}\n{python_of('export/README.md')}")
        return runpy.run_path("card.py")


def generation_config(folder):
    return json.loads(Path(folder, "generation_config.json").read_text())


def test_an_adapter_on_a_base_model_stops_when_loaded_as_the_manual_and_its_card_show(monkeypatch, capsys):
    base = save_model(template=None)  # it has no template, and knows no end of a turn
    Path(base, "generation_config.json").write_text(json.dumps({"eos_token_id": 0, "do_sample": False}))
    Path("chatml.jinja").write_text(CHATML)
    rows = write_rows([{"messages": chat(f"Hello{'!' * (i % 4)}", "yes"), "split": "train"} for i in range(8)])
    flags = (
        "--model.lora.r=8",
        "--model.chat_template=chatml.jinja",
        "--data.val_fraction=0",
        "--data.test_fraction=0",
    )
    run = fit(*sft_line(base, rows), *flags, "--trainer.max_steps=60", name="sft")
    capsys.readouterr()
    Path("manual.py").write_text(python_of(ROOT / "docs/language/models.md"))
    runpy.run_path("manual.py")
    run_card(run, monkeypatch)
    assert capsys.readouterr().out.splitlines() == ["yes", "yes"]


@pytest.mark.parametrize(
    ("stated", "flags"),
    [
        (SAMPLING, ["--model.lora=null"]),
        (SAMPLING, []),
        ({**SAMPLING, "max_new_tokens": 2048}, ["--export.merge_lora=true"]),
        ({"temperature": 0.6}, ["--model.lora=null"]),  # transformers loads this, and refuses to save it
    ],
)
def test_an_export_has_its_bases_settings_with_our_stop_tokens_and_so_has_the_next(stated, flags):
    Path(save_model(), "generation_config.json").write_text(json.dumps({**stated, "eos_token_id": [0, 9]}))
    first = fit(*grpo_line("model", write_rows(prompts())), *BRIEF, "--model.temperature=1.3", *flags)
    second = fit(*sft_line(first / "export", write_rows(chats())), *BRIEF, name="next")
    for run in (first, second):
        loaded = GenerationConfig.from_pretrained(run / "export").to_diff_dict()
        loaded.pop("transformers_version", None)
        assert loaded == {**stated, "eos_token_id": [0, 9, 2], "pad_token_id": 0}


def test_the_limit_that_the_first_release_left_in_an_export_is_not_passed_on():
    shutil.copytree(ROOT / "tests/stored/v1/sft/export", "old")
    assert "max_new_tokens" in generation_config("old")
    run = fit(*sft_line("old", write_rows(chats())), *BRIEF)
    assert "max_new_tokens" not in generation_config(run / "export")


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        *((family, ["--model.lora.r=2"]) for family in ("gemma3", "gemma4", "qwen3_5", "qwen2_5_vl")),
        *((family, []) for family in ("gemma3", "mistral3", "qwen3_5")),
        ("gemma4", ["--model.lora={r: 2, target_modules: [q_proj, v_proj]}", "--export.merge_lora=true"]),
        ("llava", ["--model.lora={r: 2, target_modules: '.*_proj', exclude_modules: [o_proj]}"]),
        ("qwen3_5", ["--model.lora.r=2", "--export.merge_lora=true"]),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(value),
)
def test_a_multimodal_model_trains_its_text_part_and_exports_whole(family, flags, monkeypatch):
    run = fit(*sft_line(save_multimodal(family), write_rows(chats())), *BRIEF, *flags).resolve()
    assert not list(filter(TOWERS.search, weights(run)))
    assert not [warning for warning in report(run)["warnings"] if "model" in warning]
    base = AutoModelForImageTextToText.from_pretrained("model")
    exported = AutoModelForImageTextToText.from_pretrained(run / "export")
    trained = SFT.load_from_checkpoint(run / "checkpoints/best.ckpt").model(IDS).logits
    assert not torch.allclose(base(IDS).logits, trained, atol=1e-3)
    for model in (exported, run_card(run, monkeypatch)["model"]):
        torch.testing.assert_close(model(IDS).logits, trained, rtol=0, atol=1e-4)

    def towers(model):
        return {name: weight for name, weight in model.state_dict().items() if TOWERS.search(name)}

    assert towers(base)
    torch.testing.assert_close(towers(exported), towers(base), rtol=0, atol=0)
    processor = AutoProcessor.from_pretrained(run / "export")
    assert (processor.image_processor.size["shortest_edge"], processor.chat_template) == (8, CHATML)


def test_an_adapter_on_a_multimodal_model_goes_on_in_reinforcement_learning():
    lora = "--model.lora={r: 2, exclude_modules: [o_proj]}"
    first = fit(*sft_line(save_multimodal("mistral3"), write_rows(chats())), *BRIEF, lora)
    second = fit(*ppo_line(first / "export", write_rows(prompts())), *BRIEF, lora, name="next")
    before, after = (load_file(run / "export/adapter_model.safetensors") for run in (first, second))
    assert before.keys() == after.keys()
    assert not any("o_proj" in name for name in after)
    assert (second / "export/preprocessor_config.json").is_file()


def test_a_template_that_only_the_processor_has_is_the_one_trained(capsys):
    Path(save_multimodal("mistral3", template=None), "chat_template.json").write_text(
        json.dumps({"chat_template": CHATML})
    )
    run = fit(*sft_line("model", write_rows(chats())), *BRIEF)
    assert "<|im_start|>assistant" in capsys.readouterr().out
    assert AutoProcessor.from_pretrained(run / "export").chat_template == CHATML


def test_a_model_that_reads_its_text_both_ways_is_refused(refused):
    assert "not a causal language model" in refused("fit", *sft_line(save_multimodal("paligemma"), write_rows(chats())))


@pytest.mark.parametrize("lora", ["null", "{r: 2}"])
def test_a_checkpoint_that_holds_the_towers_as_the_first_release_did_resumes_and_predicts(lora, monkeypatch):
    line = *grpo_line(save_multimodal("gemma3"), write_rows(prompts())), f"--model.lora={lora}", "--model.kl_coef=0.1"
    line += (*BRIEF, "--trainer.val_check_interval=1", "--model.eval_generations=0")
    with monkeypatch.context() as patch:
        patch.setattr(loading, "towers", lambda model: [])
        unbroken = fit(*line, name="unbroken")
        stopped = fit(*line, "--trainer.max_steps=1")
    assert list(filter(TOWERS.search, weights(stopped)))
    resumed = fit(*line, "--ckpt_path=last")
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=0)
    cli("predict", "--config", resumed / "config.yaml", "--output=answers.jsonl")
    assert len(Path("answers.jsonl").read_text().splitlines()) == 24


def test_a_run_on_the_text_class_resumes_on_the_whole_model_and_its_export_goes_on(monkeypatch):
    line = *ppo_line(save_multimodal("qwen3_5"), write_rows(prompts(12))), "--model.lora.r=2", "--model.critic=separate"
    line += (*BRIEF, "--trainer.val_check_interval=1", "--model.eval_generations=0")
    with monkeypatch.context() as patch:
        patch.setattr(multimodal, "has_text_class", lambda config: False)
        unbroken = fit(*line, name="unbroken")
        fit(*line, "--trainer.max_steps=1")
    resumed = weights(fit(*line, "--ckpt_path=last"))
    renamed = {name.replace(".layers.", ".language_model.layers."): one for name, one in weights(unbroken).items()}
    torch.testing.assert_close(resumed, renamed, rtol=0, atol=0)
    flags = f"--model.model_name_or_path={unbroken / 'export'}", "--trainer.max_steps=1", "--model.lr=1e-9"
    later = fit(*line, *flags, name="later")
    for file in ("adapter_model.safetensors", "value_head.safetensors"):
        before, after = (load_file(run / "export" / file) for run in (unbroken, later))
        for name in filter(re.compile("lora_B").search, before):
            whole = name.replace(".layers.", ".language_model.layers.")
            torch.testing.assert_close(after[whole], before[name], rtol=0, atol=1e-3)

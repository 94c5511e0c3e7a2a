"""`export.dtype`, against the fp32 export rounded here."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSequenceClassification

from litpolicy.lm.hub.saving import save_whole
from support.lm.multimodal import save_multimodal
from support.models import chats, pair_line, pairs, ppo_line, prompts, save_model, sft_line, write_rows
from support.running import ROOT, SMALL_IQL, cli, fit, weights

BRIEF = "--trainer.max_steps=2", "--data.val_fraction=0", "--data.test_fraction=0"
LINES = {
    "sft": lambda: sft_line(save_model(tie_word_embeddings=True), write_rows(chats())),
    "experts": lambda: sft_line(save_model("mixtral"), write_rows(chats())),
    "ppo": lambda: ppo_line(save_model(), write_rows(prompts())),
    "reward": lambda: pair_line("reward", save_model(), write_rows(pairs())),
    "tower": lambda: sft_line(save_multimodal("llava"), write_rows(chats())),
}


def tensors(folder):
    return {(file.name, name): one for file in folder.glob("*.safetensors") for name, one in load_file(file).items()}


def stated_dtypes(config):
    inner = [stated_dtypes(part) for part in config.values() if isinstance(part, dict)]
    return {config.get("dtype")}.union(*inner) - {None}


@pytest.mark.parametrize(
    ("job", "flags", "name", "loader"),
    [
        ("sft", ["--model.lora.r=2"], "bfloat16", AutoPeftModelForCausalLM),
        ("sft", ["--model.lora.r=2", "--export.merge_lora=true"], "float16", AutoModelForCausalLM),
        ("experts", ["--model.lora.r=2", "--export.merge_lora=true"], "bfloat16", AutoModelForCausalLM),
        ("ppo", ["--model.lora=null", "--model.critic=separate"], "bfloat16", AutoModelForCausalLM),
        ("reward", ["--model.lora.r=2"], "bfloat16", AutoModelForSequenceClassification),
        ("tower", ["--model.lora=null"], "float16", AutoModelForImageTextToText),
    ],
)
def test_an_export_is_the_fp32_one_rounded_once_and_the_checkpoint_is_not(job, flags, name, loader):
    dtype = getattr(torch, name)
    run = fit(*LINES[job](), *BRIEF, *flags, f"--export.dtype={name}")
    cli("export", f"--config={run}/config.yaml", "--export.dtype=float32", "--output=whole")
    whole = tensors(Path("whole"))
    assert any(not torch.equal(one, one.to(dtype).float()) for one in whole.values())
    torch.testing.assert_close(
        tensors(run / "export"), {key: one.to(dtype) for key, one in whole.items()}, rtol=0, atol=0
    )
    assert {one.dtype for one in weights(run).values()} == {torch.float32}
    assert f"rounded to {name}" in (run / "export/README.md").read_text()
    assert "rounded" not in Path("whole/README.md").read_text()
    model = loader.from_pretrained(run / "export")
    if loader is not AutoPeftModelForCausalLM:
        assert model.dtype == dtype
        assert stated_dtypes(json.loads((run / "export/config.json").read_text())) == {name}
        assert stated_dtypes(json.loads(Path("whole/config.json").read_text())) == {"float32"}


def test_what_float16_cannot_hold_is_refused_by_name_and_the_run_can_still_be_exported(refused):
    model = AutoModelForCausalLM.from_pretrained(save_model())
    model.get_input_embeddings().weight.data[-1, 0] = 7e4
    model.save_pretrained("model")
    line = *sft_line(rows=write_rows(chats())), *BRIEF, "--model.lora=null"
    assert "±65,504 in model.embed_tokens.weight." in refused("fit", *line, "--export.dtype=float16")
    assert not Path("runs/sft/version_0/export").exists()
    again = "export", "--config=runs/sft/version_0/config.yaml", "--output=half"
    assert "model.embed_tokens.weight" in refused(*again)
    assert not Path("half").exists()
    cli(*again, "--export.dtype=bfloat16")
    assert {one.dtype for one in tensors(Path("half")).values()} == {torch.bfloat16}


def test_weights_that_a_family_holds_in_fp32_are_not_rounded():
    model = AutoModelForCausalLM.from_pretrained(save_model())
    model._keep_in_fp32_modules_strict = ["input_layernorm"]
    save_whole(model, Path("half"), torch.bfloat16)
    for (_, name), one in tensors(Path("half")).items():
        assert one.dtype == (torch.float32 if "input_layernorm" in name else torch.bfloat16)


def test_a_policy_is_never_rounded_and_other_dtypes_are_refused(refused):
    assert "always in float32" in refused("fit", *SMALL_IQL, "--export.dtype=bfloat16")
    assert not list(Path().rglob("*.ckpt"))
    shutil.copytree(ROOT / "tests/stored/v1/iql", "iql")
    line = "export", "--config=iql/config.yaml", "--output=half"
    assert "always in float32" in refused(*line, "--export.dtype=float16")
    assert "bfloat16" in refused(*line, "--export.dtype=int8")
    assert not Path("half").exists()

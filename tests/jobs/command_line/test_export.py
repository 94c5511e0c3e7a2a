import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from litpolicy.lightning_modules import load_policy
from support.models import chats, grpo_line, prompts, save_model, sft_line, write_rows
from support.running import ROOT, cli, fit, report, weights

KEEP_AN_EARLY_ONE = ("--early_stopping.min_delta=100",)


def export(run, output, *flags):
    cli("export", f"--config={run}/config.yaml", f"--output={output}", *flags)
    return Path(output)


def files(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def assert_holds(model, checkpoint):
    loaded = model.state_dict()
    assert checkpoint
    for name, weight in checkpoint.items():
        assert torch.equal(loaded[name.removeprefix("model.")], weight), name


@pytest.fixture
def stored():
    shutil.copytree(ROOT / "tests/stored/v1", ".", dirs_exist_ok=True)


def test_the_last_weights_load_in_transformers_and_their_card_has_only_their_scores():
    save_model(), write_rows(chats(45))
    run = fit(*sft_line(), *KEEP_AN_EARLY_ONE)
    facts, before = report(run), files(run)
    assert facts["best_update"] == 2
    last, best = export(run, "last", "--ckpt_path=last"), export(run, "best")
    assert files(run) == before
    assert_holds(AutoModelForCausalLM.from_pretrained(last), weights(run))
    assert (best / "model.safetensors").read_bytes() == (run / "export/model.safetensors").read_bytes()
    assert (best / "README.md").read_text() == (run / "export/README.md").read_text()
    card = (last / "README.md").read_text()
    assert "update 4." in card
    assert "`perplexity`" in card
    for split in ("val", "test"):
        score = f"| {facts['results'][split]['perplexity']:.4g} |"
        assert score in (best / "README.md").read_text()
        assert score not in card
    assert report(best) == facts
    assert not (last / "train_report.json").exists()


def test_a_lora_checkpoint_gives_an_adapter_or_merged_weights_and_needs_its_own_base(refused):
    save_model(), write_rows(prompts())
    run = fit(*grpo_line(), "--model.lora={r: 2}", "--export.merge_lora=false", *KEEP_AN_EARLY_ONE)
    adapted = AutoPeftModelForCausalLM.from_pretrained(export(run, "adapter", "--ckpt_path=last"))
    assert_holds(adapted, weights(run))
    merged = export(run, "merged", f"--ckpt_path={run}/checkpoints/last.ckpt", "--export.merge_lora=true")
    assert not (merged / "adapter_config.json").exists()
    ids = torch.arange(5, 15)[None]
    logits = AutoModelForCausalLM.from_pretrained(merged)(ids).logits
    torch.testing.assert_close(logits, adapted(ids).logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(logits, AutoModelForCausalLM.from_pretrained("model")(ids).logits, atol=1e-3)
    other = AutoModelForCausalLM.from_pretrained("model")
    torch.nn.init.normal_(other.get_input_embeddings().weight)
    other.save_pretrained(shutil.copytree("model", "other"))
    flags = (f"--config={run}/config.yaml", "--model.model_name_or_path=other", "--output=new")
    assert "other weights" in refused("export", *flags)


@pytest.mark.parametrize("run", ["iql", "ppo", "grpo"])
def test_a_stored_run_is_exported_as_it_was_then_on_any_hardware(stored, run):
    Path("again").mkdir()
    cluster = ("--trainer.accelerator=gpu", "--trainer.devices=8", "--trainer.num_nodes=2", "--trainer.strategy=ddp")
    export(run, "again", "--ckpt_path=last", *cluster)
    for file in Path(run, "export").glob("*.safetensors"):
        torch.testing.assert_close(load_file(Path("again", file.name)), load_file(file))
    if run == "iql":
        load_policy("again")


def test_nothing_is_uploaded_over_the_runs_own_export(stored, hub, capsys):
    export("iql", "policy", "--export.repo_id=tester/policy")
    assert "hf upload tester/policy .policy.upload . --private" in capsys.readouterr().out
    assert Path(".policy.upload/model.safetensors").read_bytes() == Path("policy/model.safetensors").read_bytes()
    assert not hub.requests


def test_mistakes_are_refused_and_leave_nothing(stored, refused):
    save_model(folder="other")
    Path("begun/version_0").mkdir(parents=True)
    shutil.copy("sft/config.yaml", "begun/version_0")
    before = files(".")
    sft = ("--config=sft/config.yaml", "--output=new")
    for flags, expected in [
        (("--config=absent/config.yaml", "--output=new"), "does not exist"),
        (("--config=begun/version_0/config.yaml", "--output=new", "--ckpt_path=last"), "no checkpoint yet"),
        (("--config=iql.yaml", "--output=new"), "needs trained weights"),
        (sft[:1], "needs a folder"),
        ((*sft, "--ckpt_path=best"), "no best.ckpt"),
        ((*sft, "--ckpt_path=ppo/checkpoints/last.ckpt"), "from PPO, not SFT"),
        ((*sft, "--ckpt_path=rows.jsonl"), "not a litpolicy checkpoint"),
        ((*sft, "--model.model_name_or_path=other"), "do not fit this model"),
        ((*sft, "--output=sft/export"), "is not empty"),
        ((*sft, "--output=rows.jsonl"), "is a file"),
    ]:
        assert expected in refused("export", *flags)
        assert not Path("new").exists()
    assert files(".") == before

"""`trainer.strategy: fsdp` on CPU processes, against one process that holds everything."""

import json
import os
import pickle
import shutil
import signal
import zlib
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from support.callbacks import terminate_after
from support.jobs import FSDP, finish, job, on_two_processes, outcome, start
from support.lm.multimodal import save_multimodal
from support.models import chats, save_model, sft_line, write_rows
from support.rollouts.agents import REWRITING, agent_line
from support.running import ROOT, cli, report, run_folder, weights

SHORT = "--trainer.max_steps=6", "--trainer.val_check_interval=3"
ALL_WEIGHTS = "--model.lora=null", "--model.gradient_checkpointing=false", "--model.lr=1e-4"
UNEVEN = "--model.max_tokens_per_pass=40"


def sharded(*line, processes=2, status=0):
    statuses = finish(start(*line, FSDP, processes=processes))
    logs = "".join(Path(f"process{rank}.log").read_text() for rank in range(processes))
    assert statuses == [status] * processes, logs
    return logs


def exported(folder):
    return {(file.name, name): one for file in folder.glob("*.safetensors") for name, one in load_file(file).items()}


def assert_same_run(first, second):
    torch.testing.assert_close(weights(run_folder(first)), weights(run_folder(second)), rtol=0, atol=3e-5)
    torch.testing.assert_close(
        exported(run_folder(first) / "export"), exported(run_folder(second) / "export"), rtol=0, atol=3e-5
    )
    facts = [report(run_folder(name)) for name in (first, second)]
    assert facts[0]["warnings"] == facts[1]["warnings"]
    assert facts[0]["results"]["test"] == pytest.approx(facts[1]["results"]["test"], rel=1e-3, abs=1e-4)
    assert facts[0]["results"]["train"]["grad_norm"] == pytest.approx(facts[1]["results"]["train"]["grad_norm"], 1e-3)
    for name in ("config.json", "adapter_config.json"):
        files = [run_folder(one) / "export" / name for one in (first, second)]
        if files[0].exists():
            unordered = {"target_modules": None, "target_parameters": None}
            configs = [json.loads(file.read_text()) | unordered for file in files]
            assert configs[0] == configs[1]


@pytest.mark.parametrize(
    ("algorithm", "flags"),
    [
        ("sft", ("--export.merge_lora=true",)),
        ("grpo", ("--model.max_resamples=1", "--model.ratio_level=sequence")),
        ("ppo", (*ALL_WEIGHTS, "--model.critic=separate", "--model.ppo_epochs=2")),
        ("dpo", ()),
        ("kto", ()),
        ("reward", ALL_WEIGHTS),
    ],
)
def test_two_shards_with_unequal_work_give_the_weights_and_the_export_of_one_process(algorithm, flags):
    """The epoch's last batch and the held-out splits leave the second process with fewer rows, or none."""
    cli(*job(algorithm), *SHORT, *flags, "--name=one")
    sharded(*job(algorithm, 2), *SHORT, *flags, UNEVEN, "--name=two")
    assert_same_run("one", "two")
    assert (
        weights(run_folder("two")).keys() == weights(run_folder("one")).keys()
    )  # so under LoRA, no frozen weight is stored


@pytest.mark.parametrize("flags", [(), ALL_WEIGHTS], ids=["lora", "all"])
def test_a_model_that_is_wide_enough_for_the_c_kernels_is_sharded_alike(flags):
    line = job("sft"), job("sft", 2)
    save_model("llama", hidden_size=256, intermediate_size=256)
    cli(*line[0], *SHORT, *flags, "--model.lr=1e-5", "--name=one")
    sharded(*line[1], *SHORT, *flags, "--model.lr=1e-5", UNEVEN, "--name=two")
    assert_same_run("one", "two")


def test_shards_are_merged_and_rounded_as_the_export_command_does_it():
    flags = "--trainer.max_steps=2", "--trainer.val_check_interval=2", "--export.merge_lora=true"
    sharded(*job("sft", 2), *flags, "--export.dtype=bfloat16", "--name=two")
    cli("export", f"--config={run_folder('two')}/config.yaml", "--export.dtype=float32", "--output=whole")
    rounded = {key: one.bfloat16() for key, one in exported(Path("whole")).items()}
    torch.testing.assert_close(exported(run_folder("two") / "export"), rounded, rtol=0, atol=0)


def test_an_adapters_frozen_layers_in_a_tower_and_a_head_that_the_files_untie_are_sharded_too():
    config = AutoConfig.from_pretrained(save_multimodal("llava"))
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = True
    config.save_pretrained("model")
    base = AutoModelForImageTextToText.from_pretrained(Path("model").resolve())
    assert base.lm_head.weight is not base.get_input_embeddings().weight
    get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)).save_pretrained("adapter")
    flags = "--model.model_name_or_path=adapter", "--trainer.max_steps=2", "--trainer.val_check_interval=2"
    sharded("fit", *sft_line(rows=write_rows(chats())), "--model.lora={}", "--model.max_new_tokens=1", *flags)
    before, after = exported(Path("adapter")), exported(run_folder("sft") / "export")
    assert before.keys() == after.keys()
    assert all(torch.equal(before[key], after[key]) == ("vision" in key[1]) for key in before)


def test_an_adapter_on_experts_trains_alike_on_two_processes_and_resumes_exactly_after_a_kill():
    def line(processes):
        return *job("grpo", processes), "--model.model_name_or_path=mixture", "--trainer.max_steps=5"

    save_model("qwen3_moe", "mixture", num_hidden_layers=1)
    cli(*line(1), "--name=one")
    sharded(*line(2), UNEVEN, "--name=two")
    assert_same_run("one", "two")
    on_two_processes(*line(2), UNEVEN, "--name=ddp")
    assert_same_run("one", "ddp")
    assert finish(start(*line(1), *terminate_after(5, "SIGKILL"), "--name=killed")) == [-signal.SIGKILL]
    cli(*line(1), "--name=killed")
    assert outcome(run_folder("killed")) == outcome(run_folder("one"))


def test_a_users_own_loss_trains_sharded_on_episodes_that_fork():
    shutil.copy(ROOT / "examples/rloo.py", ".")
    line = "fit", *agent_line(template=REWRITING), "--model=rloo.RLOO", "--model.kl_coef=0.1", "--model.lr=1e-4"
    cli(*line, "--trainer.max_steps=2", "--name=one")
    sharded(*line, "--trainer.max_steps=2", "--data.batch_size=2", UNEVEN, "--name=two")
    assert_same_run("one", "two")


def test_a_sharded_run_resumes_exactly_and_on_any_number_of_processes_and_is_used_on_one(refused):
    save_model("qwen2", folder="tied")

    def line(processes):
        own = "--model.model_name_or_path=tied", f"--data.batch_size={6 // processes}"
        return *job("sft"), "--model.val_answers=0", "--model.max_new_tokens=2", *SHORT, *ALL_WEIGHTS, *own

    sharded(*line(2), "--trainer.callbacks+=support.callbacks.WholeWeights", "--name=whole")
    total = sum(weight.numel() for weight in weights(run_folder("whole")).values())
    assert [Path(f"held{rank}").read_text() for rank in (0, 1)] == [f"{total // 2} {total // 2}"] * 2
    assert [Path(f"read{rank}").exists() for rank in (0, 1)] == [True, False]
    assert (
        len(list(run_folder("whole").glob("checkpoints/shards/*"))) == 2
    )  # the last, which is the best, and the one before

    assert finish(start(*line(2), FSDP, *terminate_after(5, "SIGKILL"), "--name=two", processes=2)) == [
        1,
        -signal.SIGKILL,
    ]
    for name in ("one", "three", "damaged"):
        shutil.copytree(run_folder("two"), run_folder(name))
    sharded(*line(2), "--name=two")
    assert outcome(run_folder("two")) == outcome(run_folder("whole"))
    cli(*line(1), FSDP, "--trainer.devices=1", "--name=one")
    sharded(*line(3), "--name=three", processes=3)
    for name in ("one", "three"):
        torch.testing.assert_close(weights(run_folder(name)), weights(run_folder("whole")), rtol=0, atol=3e-5)
    sharded(*line(2), f"--ckpt_path={run_folder('one')}/checkpoints/last.ckpt", "--trainer.max_steps=7", "--name=one")

    stored = f"--config={run_folder('whole')}/config.yaml", "--trainer.devices=1", "--trainer.callbacks=null"
    cli("test", *stored, "--output=scored.jsonl")
    cli("predict", *stored, "--output=one.jsonl")
    sharded("predict", *stored, "--output=two.jsonl")
    assert Path("one.jsonl").read_text() == Path("two.jsonl").read_text() != ""
    cli("export", stored[0], "--output=again")
    torch.testing.assert_close(exported(Path("again")), exported(run_folder("whole") / "export"), rtol=0, atol=0)

    (shard,) = run_folder("damaged").glob("checkpoints/shards/*/__1_0.distcp")
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    assert f"is damaged in its shard {shard}" in refused(*line(1), "--name=damaged")
    shard.unlink()
    assert f"lacks a shard: {shard} is missing" in refused(*line(1), "--name=damaged")
    assert "lacks a shard" in sharded(*line(2), "--name=damaged", status=2)


def test_the_best_weights_come_back_from_their_shards_whose_index_runs_no_code(refused):
    worst = "--early_stopping.monitor=val/loss", "--early_stopping.mode=max"
    cli(*job("sft"), *SHORT, *ALL_WEIGHTS, *worst, "--name=one")
    sharded(*job("sft", 2), *SHORT, *ALL_WEIGHTS, *worst, UNEVEN, "--name=run")
    assert_same_run("one", "run")
    assert report(run_folder("run"))["best_update"] == 3
    best = {
        ("model.safetensors", name.removeprefix("model.")): one
        for name, one in weights(run_folder("run"), "best").items()
    }
    torch.testing.assert_close(exported(run_folder("run") / "export"), best, rtol=0, atol=0)

    class Trap:
        def __reduce__(self):
            return os.mkdir, ("trapped",)

    file = run_folder("run") / "checkpoints/best.ckpt"
    checkpoint = torch.load(file, weights_only=True)
    facts, index = checkpoint["litpolicy"]["shards"], pickle.dumps(Trap())
    (file.parent / "shards" / facts["folder"] / ".metadata").write_bytes(index)
    facts["files"][".metadata"] = [len(index), zlib.crc32(index)]
    torch.save(checkpoint, file)
    assert "index names posix.mkdir" in refused(
        "test", f"--config={run_folder('run')}/config.yaml", "--trainer.devices=1"
    )
    assert not Path("trapped").exists()


def test_a_gradient_that_is_not_finite_in_one_shard_skips_the_step_on_all():
    spoiling = "--trainer.callbacks+=support.callbacks.SpoilOneShard"
    sharded(*job("sft", 2), *ALL_WEIGHTS, spoiling, "--trainer.max_steps=3", "--name=run")
    assert report(run_folder("run"))["skipped_updates"] == 1
    assert all(weight.isfinite().all() for weight in weights(run_folder("run")).values())


@pytest.mark.parametrize(
    ("algorithm", "flags", "cause"),
    [
        ("iql", (), "not supported for IQL"),
        ("sft", ("--model.optimizer=adafactor",), "Set model.optimizer to adamw"),
        ("sft", ("--model.quantization=nf4",), "cannot be sharded"),
    ],
)
def test_what_cannot_be_sharded_is_refused(refused, algorithm, flags, cause):
    assert cause in refused(*job(algorithm), FSDP, "--trainer.devices=2", *flags)

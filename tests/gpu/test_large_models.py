"""Sharding and 4 bits on GPUs, each against the plain run."""

import json
from pathlib import Path

import pytest
import torch

from litpolicy.lm.hub.quantisation import is_installed
from support.jobs import FSDP, finish, start
from support.lm.gpus import BF16, gpu_job
from support.models import save_model
from support.running import cli, report, run_folder, weights


@pytest.mark.parametrize(
    ("algorithm", "flags"), [("sft", (BF16, "--model.lora=null")), ("grpo", ("--trainer.precision=32-true",))]
)
def test_a_sharded_job_trains_resumes_and_exports_with_every_fast_path_open(algorithm, flags):
    flags = *flags, "--model.evaluate_before=false"
    line = *gpu_job(algorithm, 2, layers=2), *flags, "--model.lr=1e-4", FSDP, "--name=two"
    for checkpoint in ((), (f"--ckpt_path={run_folder('two')}/checkpoints/previous.ckpt", "--name=again")):
        assert finish(start(*line, *checkpoint, processes=2), 400) == [0, 0], Path("process0.log").read_text()
    cli(*gpu_job(algorithm), *flags, "--model.lr=1e-4", "--name=one")
    assert report(run_folder("two"))["warnings"] == report(run_folder("one"))["warnings"] == []
    for name in ("two", "again"):
        torch.testing.assert_close(
            weights(run_folder(name)), weights(run_folder("one")), rtol=0, atol=1e-3 if BF16 in flags else 1e-4
        )
    norms = [report(run_folder(name))["results"]["train"]["grad_norm"] for name in ("one", "two")]
    assert norms[0] == pytest.approx(norms[1], rel=0.05)
    assert list(run_folder("two").glob("export/*.safetensors"))


def test_flex_attention_may_fail_on_one_shard_whose_checkpoints_are_planned_on_the_host():
    line = *gpu_job("sft", 2), FSDP, "--trainer.max_steps=2", "--trainer.callbacks+=support.lm.gpus.SpoilFlex"
    line += ("--trainer.callbacks+=support.lm.gpus.NoteCollectives",)
    assert finish(start(*line, "--name=run", processes=2), 400) == [0, 0], Path("process0.log").read_text()
    (warning,) = report(run_folder("run"))["warnings"]
    assert warning.startswith("FlexAttention is not used")
    assert json.loads(Path("collectives1.json").read_text()) == {"hours": 24, "in_default_group": [False]}


def test_grpo_on_4_bits_samples_what_it_trains_with_every_fast_path_open():
    if not is_installed():
        pytest.skip("needs bitsandbytes")
    line = *gpu_job("grpo"), BF16, "--model.quantization=nf4", "--export.merge_lora=true"
    save_model(hidden_size=64, head_dim=16, intermediate_size=128)
    cli(*line, "--name=run")
    facts = report(run_folder("run"))
    assert facts["warnings"] == []
    assert facts["results"]["train"]["sampler_gap"] < 0.05
    assert facts["results"]["train"]["grad_norm"] > 0
    assert (run_folder("run") / "export/model.safetensors").exists()

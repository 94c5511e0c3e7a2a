"""Sharding and 4 bits on GPUs, each against the plain run."""

from pathlib import Path

import pytest
import torch

from litpolicy.lm.hub.quantisation import is_installed
from support.gpus import BF16, gpu_job
from support.jobs import FSDP, finish, start
from support.models import save_model
from support.running import cli, report, weights

SHORT = "--trainer.max_steps=3", "--trainer.val_check_interval=2"


def run(name):
    return Path("runs", name, "version_0")


@pytest.mark.parametrize(
    ("algorithm", "flags"), [("sft", (BF16, "--model.lora=null")), ("grpo", ("--trainer.precision=32-true",))]
)
def test_a_sharded_job_trains_resumes_and_exports_with_every_fast_path_open(algorithm, flags):
    line = *gpu_job(algorithm, 2), *SHORT, *flags, "--model.lr=1e-4", FSDP, "--name=two"
    for checkpoint in ((), (f"--ckpt_path={run('two')}/checkpoints/previous.ckpt", "--name=again")):
        assert finish(start(*line, *checkpoint, processes=2), 400) == [0, 0], Path("process0.log").read_text()
    cli(*gpu_job(algorithm), *SHORT, *flags, "--model.lr=1e-4", "--name=one")
    assert report(run("two"))["warnings"] == report(run("one"))["warnings"] == []
    for name in ("two", "again"):
        torch.testing.assert_close(
            weights(run(name)), weights(run("one")), rtol=0, atol=1e-3 if BF16 in flags else 1e-4
        )
    norms = [report(run(name))["results"]["train"]["grad_norm"] for name in ("one", "two")]
    assert norms[0] == pytest.approx(norms[1], rel=0.05)
    assert list(run("two").glob("export/*.safetensors"))


def test_flex_attention_may_fail_on_one_shard():
    line = *gpu_job("sft", 2), FSDP, "--trainer.max_steps=2", "--trainer.callbacks+=support.gpus.SpoilFlex"
    assert finish(start(*line, "--name=run", processes=2), 400) == [0, 0], Path("process0.log").read_text()
    (warning,) = report(run("run"))["warnings"]
    assert warning.startswith("FlexAttention is not used")


def test_grpo_on_4_bits_samples_what_it_trains_with_every_fast_path_open():
    if not is_installed():
        pytest.skip("needs bitsandbytes")
    line = *gpu_job("grpo"), *SHORT, BF16, "--model.quantization=nf4", "--export.merge_lora=true"
    save_model(hidden_size=64, head_dim=16, intermediate_size=128)
    cli(*line, "--name=run")
    facts = report(run("run"))
    assert facts["warnings"] == []
    assert facts["results"]["train"]["sampler_gap"] < 0.05
    assert facts["results"]["train"]["grad_norm"] > 0
    assert (run("run") / "export/model.safetensors").exists()

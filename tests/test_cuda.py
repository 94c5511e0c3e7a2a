import pytest
import torch

from support.models import chats, grpo_line, prompts, save_model, sft_line, write_rows
from support.running import SMALL_IQL, fit, report

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
GPU = ("--trainer.accelerator=cuda", "--trainer.devices=1")


def test_iql_learns_on_a_gpu_what_it_learns_on_a_cpu():
    line = (*SMALL_IQL, "--model.dropout=0")
    on_cpu, on_gpu = report(fit(*line, name="cpu")), report(fit(*line, *GPU, name="gpu"))
    assert on_gpu["warnings"] == on_cpu["warnings"]  # so its updates were replayed as graphs
    assert on_gpu["results"]["train"] == pytest.approx(on_cpu["results"]["train"], rel=1e-2, abs=1e-3)


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-3), ("bf16-mixed", 5e-2)])
@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_sft_with_flex_attention_learns_what_it_learns_on_a_cpu(family, precision, tolerance):
    line = (*sft_line(save_model(family, hidden_size=64, head_dim=16), write_rows(chats())), "--model.lora.r=4")
    on_cpu = report(fit(*line, name="cpu"))
    on_gpu = report(fit(*line, *GPU, f"--trainer.precision={precision}", name="gpu"))
    assert on_gpu["warnings"] == []  # so no fast path stayed closed
    assert on_gpu["results"]["test"]["loss"] == pytest.approx(on_cpu["results"]["test"]["loss"], rel=tolerance)


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_grpo_with_captured_decoding_draws_what_it_draws_on_a_cpu(family):
    line = grpo_line(save_model(family, hidden_size=64, head_dim=16), write_rows(prompts()))
    on_cpu = report(fit(*line, name="cpu"))
    on_gpu = report(fit(*line, *GPU, "--trainer.precision=32-true", name="gpu"))
    assert on_gpu["warnings"] == []
    assert on_gpu["results"]["test_before"] == pytest.approx(on_cpu["results"]["test_before"])
    assert on_gpu["results"]["train"]["sampler_gap"] < 1e-4
    mixed = report(fit(*line, *GPU, "--trainer.precision=bf16-mixed", name="mixed"))
    assert mixed["warnings"] == []

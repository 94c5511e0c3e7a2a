"""Models with recurrent layers, through the command line."""

from support.models import grpo_line, prompts, save_model, write_rows
from support.running import fit, report

SHORT = "--model.kl_coef=0.1", "--trainer.max_steps=2", "--model.evaluate_before=false"


def test_a_scan_that_cannot_be_handed_a_state_takes_the_plain_path_and_the_run_says_so_once():
    changes = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False}
    line = grpo_line(save_model("jamba", **changes), write_rows(prompts()))
    (warning,) = report(fit(*line, "--trainer.max_steps=1"))["warnings"]
    assert warning.endswith("without sharing prefixes: it has recurrent layers of an unknown kind.")


def test_grpo_trains_a_hybrid_with_every_fast_path_open():
    facts = report(fit(*grpo_line(save_model("qwen3_5_text"), write_rows(prompts())), *SHORT))
    assert facts["warnings"] == []
    assert facts["results"]["train"]["sampler_gap"] < 1e-4

"""The memory plan: against what a run then takes, and on cards that are too small."""

import re
from dataclasses import replace

import pytest
import torch
import yaml
from lightning.pytorch import Trainer

from litpolicy.datamodules import TextData
from litpolicy.lightning_modules import GRPO, SFT
from litpolicy.lm.hub.source import find_source
from litpolicy.lm.memory.estimate import MemoryDemand, Workload
from litpolicy.lm.memory.plan import MemoryPlanner
from litpolicy.runtime.messages import Warnings
from support.lm.gpus import GPU
from support.models import config, prompts, save_model, tokenizer, write_rows
from support.rewards import even_share
from support.running import QUIET, ROOT, cli

QWEN_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28}
QWEN_7B |= {"num_key_value_heads": 4, "vocab_size": 152_064, "tie_word_embeddings": False}
SMALL = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 8, "num_attention_heads": 2}
SMALL |= {"num_key_value_heads": 1}


def recipe_7b(*flags):
    """Without weights, so a job that is let through ends when they are looked for."""
    config("qwen2", **QWEN_7B).save_pretrained("7b")
    tokenizer().save_pretrained("7b")
    data = "--data=TextData", f"--data.path={write_rows([{'prompt': f'{i}' + 'x' * 400} for i in range(30)])}"
    model = "--model.model_name_or_path=7b", "--model.rewards=support.rewards.even_share"
    return "fit", "--config=grpo_qwen.yaml", *data, *model, *GPU, "--trainer.strategy=auto", *flags


def test_the_7b_recipe_is_refused_on_a_23_gb_card_with_its_figures(simulated, refused):
    simulated.memory = 23e9
    message = refused(*recipe_7b())
    assert "weights 16.5, gradients and optimiser 3.9" in message  # 15.2 GB of base, and 5.2 for the adapter
    assert "These would fit, fastest first: trainer.strategy fsdp on" in message
    assert "model.quantization nf4 (" in message


@pytest.mark.parametrize(("config", "memory"), [("grpo_qwen_24gb.yaml", 24e9), ("sft_qwen_fsdp.yaml", 42e9)])
def test_the_large_recipes_fit_their_cards_by_the_plan(simulated, config, memory):
    simulated.memory = memory
    recipe_7b()
    settings = yaml.safe_load((ROOT / "configs" / config).read_text())
    model = settings["model"]["init_args"]
    is_sharded = settings["trainer"].get("strategy") == "fsdp"
    workload = Workload(torch.device("cuda"), torch.bfloat16, 16, 1, 4096 if is_sharded else 656)
    workload = replace(workload, shards=settings["trainer"]["devices"], samples_in_updates=not is_sharded)
    job = MemoryDemand(workload, model.get("lora"), model["gradient_checkpointing"], None, "quantization" in model)
    plan = MemoryPlanner(find_source("7b"), job, 1).choose(Warnings())
    assert plan.fits
    assert plan.budget == 4096


@pytest.mark.parametrize(("memory", "taken", "tokens"), [(85e9, 0, 4096), (42e9, 0, 2048), (85e9, 50e9, 1024)])
def test_the_pass_follows_the_free_memory(simulated, capsys, memory, taken, tokens):
    simulated.memory, simulated.taken_by_others = memory, taken
    with pytest.raises(SystemExit):
        cli(*recipe_7b())
    output = capsys.readouterr()
    assert "cannot be found or loaded" in output.err
    assert tokens == int(re.search(r"passes of ([\d,]+) tokens", output.out)[1].replace(",", ""))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("lora", [None, {"r": 8}], ids=["all", "lora"])
def test_the_estimate_is_near_the_peak_and_a_job_that_it_lets_through_fits(simulated, lora, checkpointing):
    rows = write_rows([{"prompt": f"{i}", "completion": "x" * 250} for i in range(40)])
    options = {"lora": lora, "gradient_checkpointing": checkpointing}
    model = SFT(save_model("qwen2", **SMALL), max_tokens_per_pass=512, max_new_tokens=4, **options)
    before = simulated.allocated
    trainer = Trainer(max_steps=2, accelerator="cuda", devices=1, precision="bf16-mixed", **QUIET)
    trainer.fit(model, datamodule=TextData(rows, batch_size=4, val_fraction=0.025, test_fraction=0))
    assert 0.6 < (simulated.peak - before) / model.lm.memory_plan.total < 1.05


def test_a_row_that_would_overflow_the_card_has_some_blocks_recomputed_which_saves_what_is_planned(
    simulated, monkeypatch
):
    rows = write_rows([{"prompt": f"{i}", "completion": "x" * 1000} for i in range(2)])

    def planned_and_peak(free, tokens_per_pass):
        # Only the plan sees the smaller card, since the simulated FlexAttention holds all its scores at once.
        monkeypatch.setattr("litpolicy.lm.memory.plan.free_bytes", lambda device: free)
        before = simulated.peak = simulated.allocated
        options = {"val_answers": 0, "test_answers": 0, "max_tokens_per_pass": tokens_per_pass}
        model = SFT(save_model("qwen2", **SMALL), lora={"r": 8}, **options)
        trainer = Trainer(max_steps=1, accelerator="cuda", devices=1, precision="bf16-mixed", **QUIET)
        trainer.fit(model, datamodule=TextData(rows, batch_size=1, val_fraction=0, test_fraction=0))
        return model, model.lm.memory_plan, simulated.peak - before

    _kept_alive, whole, whole_peak = planned_and_peak(10**9, 1003)
    _, short, short_peak = planned_and_peak(45_000_000, None)
    assert whole.recomputed_blocks == 0 < short.recomputed_blocks < 8
    assert whole_peak - short_peak == pytest.approx(whole.total - short.total, rel=0.15)


def test_the_estimate_holds_for_an_adapter_on_experts(simulated):
    rows = write_rows([{"prompt": f"{i}", "completion": "x" * 250} for i in range(40)])
    shape = SMALL | {"intermediate_size": 64, "num_local_experts": 16, "num_experts_per_tok": 4}
    model = SFT(save_model("granitemoe", **shape), lora={"r": 8}, max_tokens_per_pass=512, max_new_tokens=2)
    before = simulated.allocated
    trainer = Trainer(max_steps=2, accelerator="cuda", devices=1, precision="bf16-mixed", **QUIET)
    trainer.fit(model, datamodule=TextData(rows, batch_size=2, val_fraction=0.025, test_fraction=0))
    assert 0.6 < (simulated.peak - before) / model.lm.memory_plan.total < 1.05


def test_a_30b_mixture_of_experts_fits_a_card_in_bf16_and_a_smaller_one_in_4_bits(simulated):
    shape = {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
    shape |= {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    config("qwen3_moe", **shape, vocab_size=151_936).save_pretrained("30b")
    tokenizer().save_pretrained("30b")
    workload = Workload(torch.device("cuda"), torch.bfloat16, 16, 1, 1024, samples=False)
    for in_4_bits, memory in ((False, 85e9), (True, 42e9)):
        simulated.memory = memory
        job = MemoryDemand(workload, {}, True, None, in_4_bits)
        assert MemoryPlanner(find_source("30b"), job, 1).choose(Warnings()).fits


def test_a_card_that_the_default_pass_would_overflow_trains_in_smaller_ones(simulated):
    simulated.memory = simulated.allocated + 110e6
    model = GRPO(save_model("qwen2", **SMALL), lora={"r": 8}, rewards=even_share, max_new_tokens=24, stop_token_ids=[])
    trainer = Trainer(max_steps=1, accelerator="cuda", devices=1, precision="bf16-mixed", **QUIET)
    trainer.fit(model, datamodule=TextData(write_rows(prompts()), batch_size=16, val_fraction=0, test_fraction=0))
    assert model.lm.budget < 4096
    assert model.warnings == []

"""Decode with the Triton kernels beside the stock model: on a GPU, or on a CPU in Triton's interpreter."""

import os
import random
import sys

import pytest
import torch

from litpolicy.lm.engine import Engine
from litpolicy.lm.sampling.requests import Request
from litpolicy.lm.sampling.weights import whole_step
from support.lm.engines import engine_for, sampler_for, stock
from support.models import VOCABULARY
from support.running import ROOT

INTERPRETER = ROOT / ".venv/triton"
WIDE = {"hidden_size": 256, "intermediate_size": 80, "head_dim": 32, "initializer_range": 0.05}
NO_WINDOW = {"sliding_window": None, "use_sliding_window": False, "layer_types": None}
SCALED = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}}
CASES = {
    "biases and a scaled rotation": ("llama", {"attention_bias": True, "mlp_bias": True, **SCALED}, {"r": 3}),
    "seven queries for one key": ("qwen2", {"num_attention_heads": 7, "num_key_value_heads": 1}, None),
    "norms in the heads": ("qwen3", NO_WINDOW, {"r": 20, "target_modules": ["v_proj", "up_proj", "lm_head"]}),
    "attention alone, with a window and a cap": ("gemma2", {"head_dim": 24}, {"r": 4}),
}


def case_engine(case, device, **options):
    family, changes, lora = CASES[case]
    engine, notes = engine_for(family, WIDE | changes, device=device, lora=lora, **options)
    assert notes == []
    for name, bias in engine.model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(bias, std=0.3)
    return engine


def requests(prompts, answers, longest):
    rng = random.Random(0)
    rows = [[9, 8, 7, *rng.choices(range(VOCABULARY), k=rng.randrange(longest))] for _ in range(prompts)]
    return [Request(row, seed) for row in rows for seed in range(answers)]


def largest_error(engine, asked, new_tokens):
    """Of any sampled token's log-probability, against the stock model in fp32."""
    answers = sampler_for(engine, new_tokens, stop_ids=range(0, VOCABULARY, 19))(asked)
    assert (engine.uses_triton, engine.disabled) == (True, {}), engine.disabled
    plain, errors = stock(engine).float().eval(), []
    for request, answer in zip(asked, answers, strict=True):
        ids = torch.tensor([request.prompt + answer.ids], device=engine.device)
        with torch.no_grad(), torch.autocast(engine.device.type, enabled=False):
            log_probs = plain(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        errors.append(log_probs[len(request.prompt) - 1 :, 0].cpu() - torch.tensor(answer.log_probs))
    return float(torch.cat(errors).abs().max())


def interpreted_error(case):
    """It imports Triton and alters `Engine`, so it needs a process of its own."""
    engine = case_engine(case, "cpu")
    os.environ["TRITON_INTERPRET"] = "1"
    sys.path.append(str(INTERPRETER))
    patch = pytest.MonkeyPatch()
    patch.setattr(Engine, "uses_triton", property(lambda engine: engine.compiles))
    patch.setattr("litpolicy.lm.sampling.decoders.static.FEWEST_ROWS", 4)  # each program takes milliseconds
    patch.setattr("litpolicy.lm.kernels.decoding.gpu_attention.MOST_SHARES", 2)
    patch.setattr("litpolicy.lm.kernels.decoding.gpu_attention.KEYS_AT_ONCE", 16)
    patch.setattr("litpolicy.lm.kernels.decoding.gpu_products.MOST_SPLITS", 2)
    engine.static_decoding = engine.compiles = True
    engine.compiles_whole_steps = "alone" not in case
    assert not engine.compiles_whole_steps or type(whole_step(engine)).__name__ == "GpuStep"
    return largest_error(engine, requests(2, 2, 60), new_tokens=3)

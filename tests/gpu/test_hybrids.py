"""Recurrent layers on a GPU, where flash-linear-attention's kernels multiply in TF32."""

import copy
import sys
from types import ModuleType

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from litpolicy.lm.engine import Engine
from litpolicy.lm.hub.loading import LoadOptions, load_model
from litpolicy.lm.hub.source import find_source
from litpolicy.lm.self_check import check_passes, self_check
from support.lm.engines import engine_for
from support.models import save_model

SCAN = "torch_chunk_gated_delta_rule"
WIDE = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "num_hidden_layers": 2}
WIDE |= {"layer_types": ["linear_attention", "full_attention"]}


def test_the_installed_kernels_leave_the_fast_paths_open_in_fp32():
    engine, _ = engine_for("qwen3_5_text", WIDE, device="cuda")
    assert (engine.packs, engine.decodes) == (True, True)


@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize("forgets", [False, True])
def test_the_rounding_of_tf32_is_let_through_and_a_lost_state_is_not(monkeypatch, forgets):
    scan = getattr(modeling_qwen3_5, SCAN)

    def rounding(*arguments, **options):
        output, state = scan(*arguments, **options | ({"initial_state": None} if forgets else {}))
        return output * (1 + 2**-9 * torch.randn_like(output)), state

    monkeypatch.setattr(modeling_qwen3_5, SCAN, rounding)
    model = load_model(find_source(save_model("qwen3_5_text", **WIDE)), LoadOptions()).cuda()
    model.model.layers[0].linear_attn.A_log.data.fill_(-4)  # a random layer forgets within a few tokens
    strict, engine = Engine(copy.deepcopy(model)), Engine(model)
    check_passes(strict)
    assert not strict.packs
    monkeypatch.setitem(sys.modules, "fla", ModuleType("fla"))
    self_check(engine)
    assert engine.packs == engine.decodes != forgets

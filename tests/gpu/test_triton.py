"""The decoding kernels as Triton compiles them, replayed as graphs. The simulation cannot run them."""

import pytest
import torch

from support.lm.engines import sampler_for
from support.lm.triton_kernels import CASES, case_engine, largest_error, requests

pytest.importorskip("triton")


@pytest.mark.parametrize("case", CASES)
def test_the_kernels_give_the_models_own_log_probabilities(case):
    engine = case_engine(case, "cuda")
    assert engine.compiles_whole_steps == ("alone" not in case)
    assert largest_error(engine, requests(3, 3, 300), new_tokens=20) < 2e-4


@pytest.mark.parametrize("case", ["biases and a scaled rotation", "seven queries for one key"])
def test_in_bf16_they_follow_the_weights_from_one_rollout_to_the_next(case):
    engine = case_engine(case, "cuda", frozen_dtype=torch.bfloat16)
    for _ in range(2):
        with torch.autocast("cuda", torch.bfloat16):
            assert largest_error(engine, requests(10, 7, 40), new_tokens=3) < 0.1
        for weight in engine.model.parameters():
            weight.data += 0.02 * weight.requires_grad * torch.randn_like(weight)


def test_a_kernel_that_fails_during_a_run_gives_way_to_the_plain_step(monkeypatch):
    engine = case_engine("norms in the heads", "cuda")
    asked = requests(2, 2, 9)
    expected = sampler_for(engine)(asked)

    def fails(*arguments):
        raise RuntimeError("out of resource: shared memory")

    engine.static_cache.graphs.clear()
    monkeypatch.setattr("litpolicy.lm.kernels.decoding.gpu_step.attend", fails)
    assert [answer.ids for answer in sampler_for(engine)(asked)] == [answer.ids for answer in expected]
    assert (list(engine.disabled), engine.replays) == (["compiles"], True)

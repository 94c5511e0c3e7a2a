"""The simulation must refuse what CUDA refuses, or the other tests here could not fail."""

import pytest
import torch

from litpolicy.runtime.machine.graphs import Graphs


def test_devices_do_not_mix(simulated):
    on_gpu = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        on_gpu + torch.ones(2)
    with pytest.raises(RuntimeError, match="indices should be"):
        torch.ones(2)[on_gpu.long()]
    with pytest.raises(RuntimeError, match="owns cuda:0"):
        on_gpu.to("cuda:1")


def test_a_graph_replays_on_the_memory_that_it_captured_and_cannot_wait():
    graphs, weight, x = Graphs(), torch.ones(2, device="cuda"), torch.full((2,), 3.0, device="cuda")
    graphs.capture("product", lambda x: x * weight, x)
    weight.mul_(2)
    kept, weight.data = weight.data, torch.zeros(2, device="cuda")
    assert graphs.replay("product", x + 1).tolist() == (kept * 4).tolist() == [8, 8]
    with pytest.raises(RuntimeError, match="synchronizing"):
        graphs.capture("waits", lambda x: x * x.sum().item(), x)

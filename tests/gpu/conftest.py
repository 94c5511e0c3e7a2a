"""These tests run on real GPUs where there are any, and otherwise under tests/simulated_cuda/run.py."""

import gc
import os

import pytest
import torch
from simulated_cuda.state import STATE


@pytest.fixture(autouse=True)
def offline_gpu(monkeypatch):
    from huggingface_hub import constants

    assert STATE.installed == ("SIMULATED_CUDA_SHIM" in os.environ), "the simulation failed to start"
    if not torch.cuda.is_available():
        pytest.skip(os.environ.get("SIMULATED_CUDA_MISSING", "needs a GPU, or `make test` to simulate one"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def simulated(monkeypatch):
    """The simulated device, with its counters at 0. A real one cannot be counted or resized, so there this skips."""
    if not STATE.installed:
        pytest.skip("needs simulated CUDA")
    gc.collect()
    for counter in ("waits", "captures", "replays", "streams", "bytes_to_host"):
        setattr(STATE, counter, 0)
    STATE.peak = STATE.allocated
    for setting in ("memory", "taken_by_others"):
        monkeypatch.setattr(STATE, setting, getattr(STATE, setting))  # so that it is put back
    return STATE

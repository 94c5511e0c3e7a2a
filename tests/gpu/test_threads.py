"""Rewards and tools run on the GPU of their process, in whichever thread they are called."""

import asyncio
import threading

import pytest
import torch
from simulated_cuda.state import STATE

from litpolicy.runtime.time_limits import Worker, in_a_thread, on_the_loop


@pytest.fixture
def second_gpu(monkeypatch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    if STATE.installed:  # which has one current device for all threads
        own = threading.local()
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(own, "device", 0))
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(own, "device", device))
    torch.cuda.set_device(1)
    yield
    torch.cuda.set_device(0)


@pytest.mark.usefixtures("second_gpu")
def test_every_kind_of_call_has_its_callers_gpu():
    async def awaited():
        return torch.cuda.current_device(), await asyncio.to_thread(torch.cuda.current_device)

    assert in_a_thread(torch.cuda.current_device, 30).result() == 1
    assert Worker(30, own_thread=True).run(torch.cuda.current_device) == 1
    assert on_the_loop(awaited, 30).result() == in_a_thread(awaited, 30).result() == (1, 1)

"""Put the simulated device behind `torch.cuda`."""

import importlib
import itertools
import sys
from contextlib import nullcontext
from importlib.machinery import PathFinder
from types import SimpleNamespace
from unittest import mock

from . import operations  # loads the shim, which must come before torch

# isort: split
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._pytree import tree_map_only

from . import flex, graphs, nccl, threads
from .state import STATE


def install():
    for name in ("lightning.pytorch", "transformers.modeling_utils", "peft"):
        importlib.import_module(name)  # on finding a GPU, their imports would look for Triton and the driver
    sys.meta_path.insert(0, _BitsandbytesOnTheCpu)
    vars(torch.cuda).update(_devices() | _memory() | _streams() | _random_state())
    _patch_torch()
    _add_products_into_fp32()
    nccl.install()
    threads.install()
    STATE.installed = True


class _BitsandbytesOnTheCpu:
    """Its import must see no GPU. Its operations then pass through the simulation like any other."""

    @staticmethod
    def find_spec(name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name == "bitsandbytes" else None
        if spec is not None:
            no_gpu = mock.patch("torch.cuda.is_available", mock.Mock(return_value=False))
            spec.loader.exec_module = no_gpu(spec.loader.exec_module)
        return spec


def _nothing(*args, **kwargs):
    pass


def _devices():
    def set_device(device):
        STATE.device = device if isinstance(device, int) else torch.device(device).index
        operations.shim.set_current(STATE.device)

    return {
        "_lazy_init": _nothing,
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: STATE.device,
        "set_device": set_device,
        "device": threads.on_the_device,
        "get_device_name": lambda device=None: "simulated GPU",
        "get_device_capability": lambda device=None: (8, 0),
        "get_device_properties": lambda device=None: SimpleNamespace(
            total_memory=STATE.memory, major=8, minor=0, memory_clock_rate=1_215_000, memory_bus_width=5120
        ),
        "is_bf16_supported": lambda *args, **kwargs: True,
    }


def _memory():
    def reset_peak(device=None):
        STATE.peak = STATE.allocated

    return {
        "mem_get_info": lambda device=None: (STATE.memory - STATE.taken_by_others - STATE.allocated, STATE.memory),
        "memory_allocated": lambda device=None: STATE.allocated,
        "memory_reserved": lambda device=None: STATE.allocated,
        "max_memory_allocated": lambda device=None: STATE.peak,
        "max_memory_reserved": lambda device=None: STATE.peak,
        "reset_peak_memory_stats": reset_peak,
        "empty_cache": _nothing,
    }


class _Ordering:
    """A stream or an event. Everything has happened by the time that it returns."""

    def __init__(self, *args, **kwargs):
        pass

    def record_event(self, *args):
        return self

    record = wait = wait_event = wait_stream = synchronize = record_event


def _streams():
    def new_stream(*args, **kwargs):
        STATE.streams += 1
        return _Ordering()

    def set_sync_debug_mode(mode):
        STATE.waits_are_errors = mode in ("error", 2)

    return {
        "Stream": new_stream,
        "current_stream": _Ordering,
        "Event": _Ordering,
        "stream": lambda stream: nullcontext(),
        "synchronize": _nothing,
        "get_sync_debug_mode": lambda: 2 * STATE.waits_are_errors,
        "set_sync_debug_mode": set_sync_debug_mode,
        "CUDAGraph": graphs.Graph,
        "graph": graphs.capture,
        "graph_pool_handle": itertools.count().__next__,
        "is_current_stream_capturing": lambda: STATE.recording is not None,
    }


def _random_state():
    """The device draws from the CPU's generator."""
    return {
        "get_rng_state": lambda *args: torch.get_rng_state(),
        "set_rng_state": lambda state, *args: torch.set_rng_state(state),
        "get_rng_state_all": list,
        "set_rng_state_all": _nothing,
    }


def _patch_torch():
    """The parts of torch that reach for a device without going through the dispatcher."""
    deepcopy, save, resize = torch.Tensor.__deepcopy__, torch.save, torch.UntypedStorage.resize_

    def copy_tensor(tensor, memo):
        return tensor.detach().clone() if tensor.is_cuda else deepcopy(tensor, memo)

    def save_from_host(content, *args, **kwargs):
        save(tree_map_only(torch.Tensor, torch.Tensor.cpu, content), *args, **kwargs)

    def resize_storage(storage, size):
        index = storage.device.index if storage.device.type == "cuda" else operations.HOST
        operations.shim.relabel_storage(storage._cdata, operations.HOST)
        resize(storage, size)
        operations.shim.relabel_storage(storage._cdata, index)
        return storage

    def read_number(tensor):
        """`torch.tensor` reads a list of single numbers on the device in this way, past any dispatch mode."""
        return operations.compute(torch.ops.aten._local_scalar_dense.default, (tensor,), {}, None)

    torch.library.impl("aten::_local_scalar_dense", "CUDA", read_number)
    torch.UntypedStorage.resize_ = resize_storage
    torch.Tensor.__deepcopy__ = copy_tensor
    torch.Tensor.pin_memory = lambda tensor, *args: tensor
    torch.save = save_from_host
    torch._subclasses.fake_tensor.init_gpu_context = _nothing
    torch.compile = lambda function, **options: flex.flex_attention if function is flex_attention else function
    torch.optim.Optimizer._accelerator_graph_capture_health_check = _nothing
    torch.optim.Optimizer._cuda_graph_capture_health_check = _nothing


def _add_products_into_fp32():
    """Only CUDA has these, and TRL uses them."""

    def addmm(total, left, right, dtype, *, beta=1, alpha=1, out):
        return out.copy_(torch.addmm(total.to(dtype), left.to(dtype), right.to(dtype), beta=beta, alpha=alpha))

    torch.library.impl("aten::addmm.dtype_out", "CPU", addmm)
    torch.library.impl("aten::mm.dtype", "CPU", lambda left, right, dtype: left.to(dtype) @ right.to(dtype))

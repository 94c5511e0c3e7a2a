"""CUDA graphs: a replay runs the recorded operations on the recorded memory, and none of the captured Python."""

from contextlib import contextmanager
from functools import cached_property

import torch
from torch.utils._python_dispatch import _disable_current_modes

from . import nccl
from .operations import HOST, aten, compute, relabel, tensors
from .state import STATE


class Graph:
    def __init__(self):
        self.steps = []
        self.overwritten = []
        STATE.graphs.add(self)

    def record(self, function, args, kwargs):
        for parameter, value in zip(function._schema.arguments, args, strict=False):
            if parameter.alias_info and parameter.alias_info.is_write:
                self.overwritten += [(tensor, _run(aten.clone.default, tensor)) for tensor in tensors(value)]
        result = compute(function, args, kwargs, STATE.device)
        if not function.is_view and function.overloadpacket is not aten._unsafe_view:
            pinned = {name: _pinned(value) for name, value in kwargs.items()}
            outputs = [] if function._schema.is_mutable else tensors(_pinned(result))
            self.steps.append((function, _pinned(args), pinned, outputs))
        return result

    def replay(self):
        STATE.replays += 1
        with _below_torch(), _on_the_host(self._memory):
            for function, args, kwargs, outputs in self.steps:
                result = function(*args, **kwargs)
                if function.namespace == "c10d":
                    nccl.finish(result)
                if outputs:
                    for place, value in zip(outputs, tensors(result), strict=True):
                        place.copy_(value)

    @cached_property
    def _memory(self):
        """The device's tensors in all the steps, which are relabelled once for a whole replay."""
        every = tensors([(outputs, *args, *kwargs.values()) for _, args, kwargs, outputs in self.steps])
        return [(tensor._cdata, tensor.get_device()) for tensor in every if tensor.is_cuda]


@contextmanager
def capture(graph, **options):
    """A real capture computes nothing, so whatever this one wrote is put back."""
    STATE.captures += 1
    STATE.recording = graph
    random_state = torch.get_rng_state()
    try:
        yield
    finally:
        STATE.recording = None
        with _below_torch():
            while graph.overwritten:
                _run(aten.copy_.default, *graph.overwritten.pop())
        torch.set_rng_state(random_state)


def _run(function, *args):
    return compute(function, args, {}, STATE.device)


def _pinned(value):
    """The same memory under a new name: a graph does not follow a tensor that is later given other memory."""
    if isinstance(value, torch.Tensor):
        return compute(aten.alias.default, (value,), {}, STATE.device if value.is_cuda else None)
    if isinstance(value, list | tuple):
        return [_pinned(item) for item in value]
    return value


@contextmanager
def _on_the_host(labels):
    for pointer, _ in labels:
        relabel(pointer, HOST)
    try:
        yield
    finally:
        for pointer, index in labels:
            relabel(pointer, index)


@contextmanager
def _below_torch():
    autograd = torch._C._AutoDispatchBelowADInplaceOrView
    with _disable_current_modes(), autograd(), torch._C._DisableAutocast(), torch.inference_mode():
        yield

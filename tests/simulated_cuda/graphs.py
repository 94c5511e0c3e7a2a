"""CUDA graphs: a replay runs the recorded operations on the recorded memory, and none of the captured Python."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .operations import aten, compute, tensors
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
            self.steps.append((function, _pinned(args), pinned, _pinned(result)))
        return result

    def replay(self):
        STATE.replays += 1
        with _below_torch():
            for function, args, kwargs, recorded in self.steps:
                result = compute(function, args, kwargs, STATE.device)
                if not function._schema.is_mutable:
                    for place, value in zip(tensors(recorded), tensors(result), strict=True):
                        _run(aten.copy_.default, place, value)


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
def _below_torch():
    autograd = torch._C._AutoDispatchBelowADInplaceOrView
    with _disable_current_modes(), autograd(), torch._C._DisableAutocast(), torch.inference_mode():
        yield

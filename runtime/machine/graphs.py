"""Replay functions of CUDA tensors as graphs, which saves launching their kernels one by one."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class Graphs:
    """A set of graphs that share one stream and one memory pool, and are freed together.

    It keeps no reference to the captured functions. So it is in no reference cycle, and the garbage collector never
    frees a graph at a moment of its own choosing, while another is being captured or replayed.

    Attributes:
        exclusive: Makes the context of a capture. Another thread that waited for the device meanwhile would fail.
    """

    def __init__(self) -> None:
        self.exclusive: Callable[[], AbstractContextManager[object]] = nullcontext
        self._captured: dict[Hashable, _Captured] = {}
        self._stream: torch.cuda.Stream | None = None
        self._pool: Any = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._captured

    def capture(self, key: Hashable, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Run a function once as it is, then record it. Returns the result of that plain run."""
        with self.exclusive():
            return self._capture(key, function, inputs)

    def _capture(self, key: Hashable, function: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> Tensor:
        if self._stream is None:
            self._stream = torch.cuda.Stream()
            with suppress(RuntimeError):  # where there are no shared pools, each graph gets its own
                self._pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        static_inputs = [tensor.clone() for tensor in inputs]
        main_stream = torch.cuda.current_stream()
        self._stream.wait_stream(main_stream)
        try:
            with torch.cuda.stream(self._stream):
                plain = _without_waiting(function, static_inputs).clone()
                output = self._record(graph, function, static_inputs)
        finally:
            main_stream.wait_stream(self._stream)
        self._captured[key] = _Captured(graph, static_inputs, output)
        return plain

    def _record(self, graph: torch.cuda.CUDAGraph, function: Callable[..., Tensor], inputs: list[Tensor]) -> Tensor:
        own_mode = torch.inference_mode(torch.is_inference_mode_enabled())
        # Thread-local, so that NCCL's watchdog thread may go on calling CUDA meanwhile.
        recording = torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local")
        # A capture makes random state that every later graph writes to, in inference mode or not.
        with torch.inference_mode(False), recording, own_mode:
            return function(*inputs)

    def replay(self, key: Hashable, *inputs: Tensor) -> Tensor:
        """Run a captured function on new inputs. The next replay of any graph may overwrite the result."""
        captured = self._captured[key]
        for place, tensor in zip(captured.inputs, inputs, strict=True):
            place.copy_(tensor)
        captured.graph.replay()
        return captured.output

    def clear(self) -> None:
        """Free all the graphs, and their memory."""
        self._captured.clear()
        self._stream = None
        self._pool = None


def _without_waiting(function: Callable[..., Tensor], inputs: list[Tensor]) -> Tensor:
    """Run a function, and raise if it waits for the GPU, as a router does. A capture would fail halfway."""
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        return function(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode(mode)

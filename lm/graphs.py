"""Replay a function of CUDA tensors as a graph, which saves launching its kernels one by one."""

from collections.abc import Callable

import torch
from torch import Tensor


class Replay:
    """Captures the function at the first call. That call runs it twice: once to warm up, and once as a graph."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        """The result, which the next call overwrites."""
        if self._graph is None:
            self._inputs, self._graph = [tensor.clone() for tensor in inputs], torch.cuda.CUDAGraph()
            self._warm_up()
            # Thread-local, so that NCCL's watchdog thread may go on calling CUDA meanwhile.
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._outputs = self.function(*self._inputs)
        torch._foreach_copy_(self._inputs, inputs)
        self._graph.replay()
        return self._outputs

    def _warm_up(self) -> None:
        """A model that waits for the GPU, as a router does, raises here and not halfway through a capture."""
        stream, mode = torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
        stream.wait_stream(torch.cuda.current_stream())
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(stream):
                self.function(*self._inputs)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.current_stream().wait_stream(stream)

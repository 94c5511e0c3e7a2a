"""Replay a whole training step as one CUDA graph. On a GPU, small networks cost their launches and little else."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from litpolicy.data.decisions import Batch, Transitions
from litpolicy.errors import brief
from litpolicy.runtime.internals.lightning_internals import callbacks_of
from litpolicy.runtime.machine.graphs import Graphs
from litpolicy.runtime.messages import Warnings


class StepMetrics(NamedTuple):
    """What a training step leaves to be logged."""

    metrics: Sequence[tuple[Mapping[str, Tensor | float], int]]  # the means over each batch, and its size
    norm: Tensor | float  # of the gradient


Step = Callable[[list[Batch]], StepMetrics]


class CapturedSteps:
    """Replays the steps that have one full batch on one GPU, once a replay has proved itself. Others run as they are.

    Args:
        targets: The weights that a step changes beside the optimiser's.

    Attributes:
        is_enabled: Whether steps may be replayed.
    """

    def __init__(self, trainer: Trainer, batch_size: int, targets: list[Tensor], warnings: Warnings) -> None:
        device = trainer.strategy.root_device
        hook = Callback.on_before_optimizer_step
        is_watched = any(type(callback).on_before_optimizer_step is not hook for callback in callbacks_of(trainer))
        is_plain = trainer.world_size == 1 and trainer.precision == "32-true" and not is_watched
        self._optimizer = trainer.optimizers[0]
        self.is_enabled = device.type == "cuda" and is_plain and bool(self._optimizer.defaults.get("fused"))
        self._batch_size = batch_size
        self._batch_type: type[Batch] = Transitions
        self._targets = targets
        self._warnings = warnings
        self._graphs = Graphs()
        self._names: dict[Hashable, list[str]] = {}  # of each graph's metrics
        self._rates = [torch.zeros((), device=device) for _ in self._optimizer.param_groups]

    def release(self) -> None:
        """Free the graphs now, before a later fold or run captures its own."""
        self._graphs.clear()

    def run(self, key: Hashable, step: Step, weights: Sequence[Tensor], batches: list[Batch]) -> StepMetrics:
        """Take a step that changes some weights: by replaying the graph of this key, or else by calling it."""
        if not self.is_enabled or len(batches) > 1 or len(batches[0].action) < self._batch_size:
            return step(batches)
        self._batch_type = type(batches[0])
        inputs = [part for part in batches[0] if part is not None]
        for rate, group in zip(self._rates, self._optimizer.param_groups, strict=True):
            rate.fill_(group["lr"])
        if key not in self._graphs:
            has_state = all(weight in self._optimizer.state for weight in weights)  # Adam makes it in a first step
            if not has_state or not self._capture(key, step, weights, inputs):
                return step(batches)
        *values, norm = self._graphs.replay(key, *inputs).tolist()
        metrics = dict(zip(self._names[key], values, strict=True))
        return StepMetrics([(metrics, self._batch_size)], norm)

    def _capture(self, key: Hashable, step: Step, weights: Sequence[Tensor], inputs: list[Tensor]) -> bool:
        """Capture a step, and check that a replay ends as the step itself does. Nothing is learned meanwhile."""
        state = [*weights, *self._targets]
        state += [value for weight in weights for value in self._optimizer.state[weight].values()]
        on_device = partial(self._on_device, key, step)
        try:
            self._try_out(state, lambda: self._graphs.capture(key, on_device, *inputs))
            replayed = self._try_out(state, lambda: self._graphs.replay(key, *inputs))
            expected = self._try_out(state, lambda: on_device(*inputs))
            if all(map(partial(torch.allclose, rtol=1e-3, atol=1e-6), replayed, expected)):
                return True
            problem = "a replay gives other weights"
        except Exception as error:  # whatever the driver makes of it
            problem = brief(error, 100)
        self._warnings.add(f"Updates are not replayed as a CUDA graph: {problem}.")
        self.is_enabled = False
        self.release()
        return False

    def _try_out(self, state: list[Tensor], run: Callable[[], Tensor]) -> list[Tensor]:
        """Run a step, and undo it. Returns its result, and the state as the step left it."""
        before = [tensor.detach().clone() for tensor in state]
        try:
            with torch.random.fork_rng([state[0].device]):
                return [run().clone(), *(tensor.detach().clone() for tensor in state)]
        finally:
            self._optimizer.zero_grad()
            with torch.no_grad():
                for tensor, earlier in zip(state, before, strict=True):
                    tensor.copy_(earlier)

    def _on_device(self, key: Hashable, step: Step, *inputs: Tensor) -> Tensor:
        """Run a step from tensors to one tensor, as a graph needs it: its metrics, and then the norm."""
        with self._rates_on_device():
            result = step([self._batch_type(*inputs)])
        metrics, _ = result.metrics[0]
        self._names[key] = list(metrics)
        return torch.stack([torch.as_tensor(value) for value in (*metrics.values(), result.norm)]).detach()

    @contextmanager
    def _rates_on_device(self) -> Iterator[None]:
        """Have the optimiser read its learning rates from tensors, which can change between replays."""
        groups = self._optimizer.param_groups
        before = [{"lr": group["lr"], "capturable": group["capturable"]} for group in groups]
        for group, rate in zip(groups, self._rates, strict=True):
            group.update(lr=rate, capturable=True)
        try:
            yield
        finally:
            for group, settings in zip(groups, before, strict=True):
                group.update(settings)

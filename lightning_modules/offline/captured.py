"""IQL's whole update without a wait for the device, so that CUDA can replay it as one graph.

On a GPU, small networks cost their launches and little else. On a CPU the same code can run uncaptured.
"""

from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor

from litpolicy.datamodules.offline import Transitions
from litpolicy.errors import brief
from litpolicy.runtime.graphs import Graphs

DEVICES = ("cuda",)


class CapturedUpdates:
    """Takes over the updates that have one full batch on one process, once a replay has proved itself."""

    def __init__(self, iql: Any) -> None:
        trainer = iql.trainer
        hook = Callback.on_before_optimizer_step
        watched = any(type(callback).on_before_optimizer_step is not hook for callback in trainer.callbacks)
        self.open = iql.device.type in DEVICES and trainer.world_size == 1 and trainer.precision == "32-true"
        self.open = self.open and not watched
        self.iql = iql
        self._steps = dict[bool, _Step]()
        self._graphs = Graphs()

    def release(self) -> None:
        """Free the graphs now, before a later fold or run captures its own."""
        self._graphs.clear()

    def update(self, batches: list[Transitions], *, with_policy: bool) -> bool:
        """Returns whether it made the update."""
        iql = self.iql
        if not self.open or len(batches) > 1 or len(batches[0].action) < iql.data.batch_size:
            return False
        batch = [part for part in batches[0] if part is not None]
        if with_policy not in self._steps:
            if not all(weight in iql.trainer.optimizers[0].state for weight in iql.trained[with_policy]):
                return False  # Adam makes its state in a weight's first step
            self._steps[with_policy] = _Step(iql, with_policy, self._graphs)
            try:
                problem = None if self._steps[with_policy].agrees(batch) else "a replay gives other weights"
            except Exception as error:  # whatever the driver makes of it
                problem = brief(error, 100)
            if problem:
                iql.warnings.add(f"Updates are not replayed as a CUDA graph: {problem}.")
                self.open = False
                self.release()
                return False
        metrics = self._steps[with_policy](batch)
        iql.count_step(metrics.pop("grad_norm"))
        iql.train_means.update(metrics, len(batch[0]))
        return True


class _Step:
    """Forward, backward, clipping, Adam and the targets."""

    def __init__(self, iql: Any, with_policy: bool, graphs: Graphs) -> None:
        self.iql = iql
        self.with_policy = with_policy
        self._names = list[str]()
        self.optimizer = iql.trainer.optimizers[0]
        self.weights = iql.trained[with_policy]
        self._lr = torch.zeros((), device=iql.device)
        self._graphs = graphs

    def __call__(self, batch: list[Tensor]) -> dict[str, float]:
        """Update at the optimiser's current rate. Returns the metrics, with `grad_norm`."""
        self._lr.fill_(self.optimizer.param_groups[0]["lr"])
        values = self._run(*batch).tolist()
        return dict(zip(self._names, values, strict=True))

    def agrees(self, batch: list[Tensor]) -> bool:
        """Whether a replay ends as the uncaptured step does. It leaves the weights and the optimiser as they were."""
        state = [*self.weights, *self.iql.followers[0]]
        state += [value for weight in self.weights for value in self.optimizer.state[weight].values()]
        before = [tensor.detach().clone() for tensor in state]
        results = []
        self._lr.fill_(self.optimizer.param_groups[0]["lr"])
        for run in (self._run, self._run, self._step):  # the first call captures
            try:
                with torch.random.fork_rng([self._lr.device] if self._lr.is_cuda else []):
                    results.append([run(*batch).clone(), *(tensor.detach().clone() for tensor in state)])
            finally:
                self.optimizer.zero_grad()
                with torch.no_grad():
                    torch._foreach_copy_(state, before)
        return all(torch.allclose(a, b, rtol=1e-3, atol=1e-6) for a, b in zip(*results[1:], strict=True))

    def _run(self, *batch: Tensor) -> Tensor:
        if not self._lr.is_cuda:
            return self._step(*batch)
        if self.with_policy not in self._graphs:
            return self._graphs.capture(self.with_policy, self._step, *batch)
        return self._graphs.replay(self.with_policy, *batch)

    def _step(self, *batch: Tensor) -> Tensor:
        metrics = self.iql.gradients(Transitions(*batch), 1.0, with_policy=self.with_policy)
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in self.weights if weight.grad is not None])
        if self.iql.clip_norm:
            torch.nn.utils.clip_grads_with_norm_(self.weights, self.iql.clip_norm, norm)
        optimizer = self.optimizer
        (group,) = optimizer.param_groups
        finite = norm.isfinite().float()
        own = {key: group[key] for key in ("lr", "capturable")}
        group.update(lr=self._lr, capturable=norm.is_cuda)
        optimizer.found_inf = 1 - finite  # the fused step's own way to skip without asking the host
        try:
            optimizer.step()
        finally:
            group.update(own)
            del optimizer.found_inf
        optimizer.zero_grad()
        with torch.no_grad():
            for target, weight in zip(*self.iql.followers, strict=True):
                target.lerp_(weight, self.iql.hparams["tau"] * finite)
        self._names = [*metrics, "grad_norm"]
        return torch.stack([*metrics.values(), norm]).detach()
